"""Finds where a response meets a stop string. vLLM cannot, as it runs without a tokenizer."""

from collections.abc import Callable, Sequence


def length_at_stop(
    ids: Sequence[int], checked: int, stops: Sequence[str], decode: Callable[[Sequence[int]], str]
) -> int | None:
    """Return the fewest tokens whose text has one of the `stops`, or None if `ids` has none.

    The first `checked` tokens are known to have none.
    """
    start = max(
        0, checked - max(len(stop.encode()) for stop in stops)
    )  # A token has a byte or more.

    def has_stop(end: int) -> bool:
        text = decode(ids[start:end])
        return any(stop in text for stop in stops)

    if checked == len(ids) or not has_stop(len(ids)):
        return None
    return next(filter(has_stop, range(checked + 1, len(ids) + 1)))
