"""Turning whatever a reward function returns into a score and plain data."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from hybrid3d.masking import mask

Details = dict[str, Any]  # always has a float under "score"

# A value that is past either limit is recorded as a short description.
MAX_DEPTH = 32
MAX_SIZE = 1_000_000  # items and characters
MAX_INT_BITS = 1000  # a larger number becomes text, since no float could hold it


class IncompleteBatch(Exception):
    """A batch function has returned no number for some responses, which are None in `scored`."""

    def __init__(self, cause: str, scored: list[Details | None]) -> None:
        super().__init__(cause)
        self.scored = scored


class _ShortRepr(reprlib.Repr):
    """Masks a text before it cuts it, since a part of a secret would not be recognised."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(mask(x), level)

    def repr_instance(self, x: Any, level: int) -> str:
        text = mask(repr(x))
        return text if len(text) <= self.maxother else f"{text[: self.maxother]}..."


def valid_text(text: str) -> str:
    """Mask secrets, and escape lone surrogates, which cannot be written to a UTF-8 file."""
    return mask(str.encode(text, errors="backslashreplace").decode())


def _description(value: Any) -> str:
    try:
        return valid_text(_ShortRepr().repr(value))
    except Exception:
        return f"<{type(value).__name__}>"


def _scalar(value: Any) -> Any:
    if value is None or type(value) in (bool, float):
        return value
    if type(value) is int:
        return value if value.bit_length() <= MAX_INT_BITS else str(value)
    if hasattr(value, "__float__"):
        with suppress(Exception):  # a sympy expression has the method, and may not be a number
            return float(value)
    try:
        return valid_text(str(value))
    except Exception:
        return _description(value)


def _plain(whole: Any) -> Any:
    """Convert a value to data that JSON can hold, and that needs none of the user's classes."""
    size = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal size
        is_array = hasattr(value, "tolist")
        if depth > MAX_DEPTH or (is_array and math.prod(getattr(value, "shape", ())) > MAX_SIZE):
            raise OverflowError
        value = value.tolist() if is_array else value
        if isinstance(value, Mapping):
            value = {_key(k): convert(inner, depth + 1) for k, inner in value.items()}
        elif isinstance(value, list | tuple | set | frozenset):
            value = [convert(inner, depth + 1) for inner in value]
        else:
            value = _scalar(value)
        size += 1 + (len(value) if isinstance(value, str) else 0)
        if size > MAX_SIZE:
            raise OverflowError
        return value

    try:
        return convert(whole, 0)
    except Exception:
        return _description(whole)


def _key(key: Any) -> str:
    try:
        return valid_text(str(key))
    except Exception:
        return _description(key)


def to_details(result: Any, first_item: bool = False, number_is_acc: bool = True) -> Details:
    """Convert the reward function's result for one response to a dict with a float "score".

    With `first_item`, a result that is a sequence is replaced by its first item.
    """
    if first_item and getattr(result, "ndim", isinstance(result, list | tuple)) and len(result):
        result = result[0]
    given = result
    if not isinstance(result, Mapping):
        given = {"score": result, "acc": result} if number_is_acc else {"score": result}
    details = {_key(key): _plain(value) for key, value in given.items()}
    if not isinstance(details.get("score"), int | float):
        raise TypeError(
            f"it must return a number, or a dict with one under 'score': {_description(result)}"
        )
    return details | {"score": float(details["score"])}


def to_batch_details(results: Any, count: int, number_is_acc: bool = True) -> list[Details]:
    """Convert a batch reward function's result to `count` dicts, each with a float "score"."""
    if isinstance(results, Mapping | set | str | bytes) or not isinstance(results, Iterable):
        raise TypeError(f"it must return a list of scores: {_description(results)}")
    if len(results := list(results)) != count:
        raise ValueError(f"it returned {len(results)} scores for {count}")
    scored: list[Details | None] = []
    causes = []
    for index, result in enumerate(results):
        try:
            scored.append(to_details(result, number_is_acc=number_is_acc))
        except TypeError as error:
            scored.append(None)
            causes.append(f"for response {index}, {error}")
    if causes:
        raise IncompleteBatch(causes[0], scored)
    return [details for details in scored if details]
