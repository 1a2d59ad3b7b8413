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
MAX_REFUSALS = 30


@contextmanager
def as_written(spelt: Mapping[str, str]) -> Iterator[None]:
    """Re-raise an `InputError`, shortened and with its keys spelled as the user wrote them."""
    try:
        yield
    except InputError as error:
        raise InputError(_as_written(str(error), spelt)) from None


def _as_written(message: str, spelt: Mapping[str, str]) -> str:
    message = shorten(message, MAX_MESSAGE_LENGTH)
    return re.sub(r"\w+(\.\w+)+", lambda key: spelt.get(key[0], key[0]), message)


class Refusals(list[str]):
    """Gathers all that is wrong with a config, so that one message can list it."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Add the message of an `InputError` that the block raises, and go on after the block."""
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def add_unknown(self, keys: Sequence[str], spelt: Mapping[str, str]) -> None:
        """Add the first unknown keys, each with the known one that it may be a typo of."""
        shown = keys[:MAX_UNKNOWN_KEYS]
        self += [f"unknown key {shorten(spelt[key])}{_suggestion(key)}" for key in shown]
        self += [f"and {len(keys) - len(shown)} more unknown keys"] * (len(keys) > len(shown))

    def check(self, spelt: Mapping[str, str]) -> None:
        """Raise an `InputError` with a line for each refusal, if there are any."""
        if self:
            lines = [_as_written(line, spelt) for line in self[:MAX_REFUSALS]]
            more = [f"and {len(self) - len(lines)} more"] * (len(self) > len(lines))
            raise InputError("\n".join(lines + more))


def _suggestion(key: str) -> str:
    aliases = [full(name) for name in ALIASES if canonical(full(name)) in KEYS]
    if "." in key:  # An alias without a section stands for another section's key.
        aliases = [alias for alias in aliases if "." in alias]
    near = [known for known in (*KEYS, *aliases) if _differs_by_a_typo(key, known)]
    nearest = max(near, key=lambda known: _similarity(key, known), default="")
    return f"; did you mean {nearest}?" if _similarity(key, nearest) > LIKELY_TYPO else ""


def _differs_by_a_typo(unknown: str, known: str) -> bool:
    """Tell whether the last components of two keys differ in only a few letters."""
    first, second = (shorten(each).rpartition(".")[2] for each in (unknown, known))
    unmatched = len(first + second) * (1 - difflib.SequenceMatcher(None, first, second).ratio())
    return round(unmatched) <= 2 + len(second) // 12


def _similarity(unknown: str, known: str) -> float:
    """Return the similarity of two dotted keys, from 0 to 2.

    It is the sum of the similarities of the whole keys and of their last components, which get this
    extra weight because many keys share a long prefix.
    """
    keys = [each.removeprefix(full("@")) for each in (shorten(unknown), known)]
    last_components = [each.rpartition(".")[2] for each in keys]
    return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in (last_components, keys))
