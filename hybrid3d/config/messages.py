"""Error messages that name keys as the user wrote them, and suggest the key that was meant."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from hybrid3d.config.keys import KEYS, full
from hybrid3d.config.limits import MAX_MESSAGE_LENGTH, MAX_UNKNOWN_KEYS, shorten
from hybrid3d.config.verl.aliases import ALIASES, canonical
from hybrid3d.errors import InputError

LIKELY_TYPO = 1.6  # a similarity, out of 2


@contextmanager
def as_written(spelt: Mapping[str, str]) -> Iterator[None]:
    """Re-raise an `InputError`, shortened and with its keys spelled as the user wrote them."""
    try:
        yield
    except InputError as error:
        message = shorten(error, MAX_MESSAGE_LENGTH)
        message = re.sub(r"\w+(\.\w+)+", lambda key: spelt.get(key[0], key[0]), message)
        raise InputError(message) from None


def unknown_keys_error(keys: Sequence[str], spelt: Mapping[str, str]) -> InputError:
    """Return the error that lists the first unknown keys, each with the nearest known one."""
    lines = [
        f"unknown key {shorten(spelt[key])}; {_suggestion(key)}" for key in keys[:MAX_UNKNOWN_KEYS]
    ]
    if len(keys) > len(lines):
        lines.append(f"and {len(keys) - len(lines)} more unknown keys")
    return InputError("\n".join(lines))


def _suggestion(key: str) -> str:
    aliases = (full(name) for name in ALIASES if canonical(full(name)) in KEYS)
    nearest = max([*KEYS, *aliases], key=lambda known: _similarity(key, known))
    is_typo = _similarity(key, nearest) > LIKELY_TYPO
    return f"did you mean {nearest}?" if is_typo else f"the nearest is {nearest}"


def _similarity(unknown: str, known: str) -> float:
    """Return the similarity of two dotted keys, from 0 to 2.

    It is the sum of the similarities of the whole keys and of their last components, which get this
    extra weight because many keys share a long prefix.
    """
    keys = [each.removeprefix(full("@")) for each in (shorten(unknown), known)]
    last_components = [each.rpartition(".")[2] for each in keys]
    return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in (last_components, keys))
