"""Turning a row's ground truth, however it was stored, into the texts of the accepted answers."""

import math
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

FLOAT32_DIGITS = 9  # the most that it takes to write a float32


def accepted_answers(truth: Any) -> list[str]:
    """Return the correct answers, as strings, for a ground truth of any stored type.

    A list accepts each of its items. NaN, a dict or an empty string gives an empty list.
    """
    if hasattr(truth, "tolist"):  # numpy's arrays and scalars
        truth = truth.tolist()
    if isinstance(truth, list):
        return [text for each in truth for text in accepted_answers(each)]
    return [text.strip() for text in dict.fromkeys(_texts(truth)) if text.strip()]


def _texts(truth: Any) -> list[str]:
    if isinstance(truth, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return [truth.decode("utf-8-sig")]
    if isinstance(truth, str | bool | Fraction | date) and not isinstance(truth, datetime):
        return [str(truth)]
    if isinstance(truth, int | Decimal) and (number := Decimal(truth)).is_finite():
        return [_positional(number), f"{number:f}"]
    if isinstance(truth, Real) and math.isfinite(truth):
        return [_positional(Decimal(text)) for text in _float_texts(float(truth))]
    return []


def _float_texts(number: float) -> list[str]:
    """List the decimals that may have been written before they were stored as this float."""
    if number.is_integer():  # these two differ only above 2**53
        return [repr(number), str(int(number))]
    if len(Decimal(repr(number)).as_tuple().digits) > FLOAT32_DIGITS:
        import numpy as np  # most reward processes never need it

        if float(single := np.float32(number)) == number:
            return [repr(number), str(single)]  # a float32 column gives 0.1 as 0.10000000149011612
    return [repr(number)]


def _positional(number: Decimal) -> str:
    """Write a number with neither an exponent nor zeros at the end of its fraction."""
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text
