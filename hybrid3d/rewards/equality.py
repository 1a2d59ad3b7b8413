"""Deciding whether two maths answers have exactly the same value.

Math-Verify does the algebra. By default it rounds numbers, and its parser drops or misreads some
notation. So this module turns decimals into exact fractions, rewrites or rejects that notation, and
chooses the precision from the size of the numbers.
"""

import logging
import re
import threading
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify.errors import TimeoutException
from math_verify.grader import should_treat_as_complex, sympy_expr_eq
from math_verify.utils import timeout

from hybrid3d.rewards.notation import (
    TEXT,
    quantity,
    right_side,
    without_formatting,
    without_sentence,
)

log = logging.getLogger(__name__)

TIMEOUT_S = 10  # for parsing and comparing two answers
MAX_DIGITS = 5000  # of the precision at which two numbers are compared
NORMALIZATION = NormalizationConfig(malformed_operators=True, boxed="none")


def _as_symbol(found: re.Match[str]) -> str:
    """Replace matched notation, such as a date, by a LaTeX symbol that only it maps to."""
    return rf"\text{{s{re.sub(r'[{}() ]', '', found[0]).upper().encode().hex()}}}"


def _as_fraction(found: re.Match[str]) -> str:
    whole, fraction, repeating = found[1], found[2], found[3].strip("{}")
    value = Fraction(f"{whole}.{fraction}0")
    if repeating:
        value += Fraction(int(repeating), 10 ** len(fraction) * (10 ** len(repeating) - 1))
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


# Rewrites, applied in order, of what the parser would round or misread.
EXACT_FORMS = (
    (r"(?<![\w^])\(?\d[\dA-Fa-f.]*\)?_\s*(?:\{[^{}]*\}|\d+)", _as_symbol),  # a number in a base
    (r"\b\d{4}-\d\d-\d\d\b|\b\d\d?/\d\d?/\d{4}\b|\d+(?:\.\d+){2,}", _as_symbol),  # a date
    (r"(?:^|=)\s*-?\d{1,3}(?:,\d{3})+(?!\d)", lambda found: found[0].replace(",", "")),
    # 2e-1 and 3e+2 are more often sums with Euler's number.
    (r"(?<![\w.^])(?![2-9]e[-+][12]\b)(\d+(?:\.\d+)?)[eE]\+?(-?\d+)\b", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\d_^.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\d+)\.(\d*)\\(?:overline|bar|dot)\s*(\{\d+\}|\d)", _as_fraction),
    (r"(\d+)\.(\d+)()", _as_fraction),
    (r"\s*\\%", r"\\cdot\\frac{1}{100}"),
    # The parser adds a whole number to a rational one that follows it, as in a mixed number.
    (r"(?<![\w^])(\d+)\s*(?=[({]|\\(?:binom|sqrt|lfloor|lceil))", r"\1\\cdot "),
    (r"(?<=\))\s*(?=[(\d]|\\frac)", r"\\cdot "),
)
# Notation that the parser would drop or misread: primes, dots, residues, and numbers side by side.
UNREADABLE = re.compile(r"[a-zA-Z]'|\\prime|\\[lc]?dots|\.\.\.|mod\b|(?<![\d_^])\d+ +\d")
# A truth of these kinds is compared as text with an answer of its kind. As maths, the word "east"
# would equal "seat", and the time 4:30 would equal 2:15.
TEXT_KINDS = r"[a-zA-Z]{4,}|[A-Z]{3,}", r"[012]?\d:[0-5]\d"


def same_answer(answer: str, truth: str) -> bool:
    """Return whether an answer has the same mathematical value as the ground truth.

    If both have units, the units must match too.
    """
    if answer.strip() == truth.strip():
        return True
    answer, truth = without_sentence(answer), without_sentence(truth)
    if "=" not in truth:
        answer = without_sentence(right_side(answer))
    whole = without_formatting(answer), without_formatting(truth)
    if _spelling(whole[0]) == _spelling(whole[1]) != "":
        return True
    (answer, answer_units), (truth, truth_units) = quantity(answer), quantity(truth)
    if answer_units and truth_units and answer_units != truth_units:
        return False
    if ("\\%" in answer) != ("\\%" in truth):  # 50% answers both "what share" and "what percent"
        without_sign = (re.sub(r"\\%(?=\s*(?:$|,))", "", text) for text in (answer, truth))
        if _same_value(*without_sign):
            return True
    # What looks like a unit may be a variable, as in 0.5 mg for mg/2.
    return _same_value(answer, truth) or (whole != (answer, truth) and _same_value(*whole))


def _spelling(text: str) -> str:
    text = re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", r"\1", text)
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", re.sub(r"([_^])\{(\w)\}", r"\1\2", text))


def _same_value(answer: str, truth: str) -> bool:
    spellings = _spelling(answer), _spelling(truth)
    if spellings[0] == spellings[1]:
        return bool(spellings[0])
    if any(all(re.fullmatch(kind, text) for text in spellings) for kind in TEXT_KINDS):
        return spellings[0].lower().lstrip("0") == spellings[1].lower().lstrip("0")
    # The time limit is a signal, which only the main thread can take.
    limited = timeout(TIMEOUT_S if threading.current_thread() is threading.main_thread() else None)
    try:
        return bool(limited(_same_maths)(answer, truth))
    except TimeoutException:
        log.warning(f"{answer!r:.100} counts as wrong: comparing it took over {TIMEOUT_S} s")
    except (ImportError, MemoryError):
        raise
    except Exception:  # the parser and sympy raise all kinds on text that is no formula
        pass
    return False


def _parse(text: str, keep_case: bool) -> Any:
    for pattern, replacement in EXACT_FORMS:
        text = re.sub(pattern, replacement, text)
    if UNREADABLE.search(text):
        raise ValueError(f"the parser would misread {text}")
    return latex2sympy(
        text,
        is_real=not should_treat_as_complex(text),
        convert_degrees=True,
        normalization_config=NORMALIZATION,
        conversion_config=ConversionConfig(lowercase_symbols=not keep_case),
    )


def _has_both_cases(text: str) -> bool:
    letters = set(re.sub(rf"{TEXT}\{{[^{{}}]*\}}|\\[a-zA-Z]+", "", text))
    return any(letter.isupper() and letter.lower() in letters for letter in letters)


def _same_maths(answer_text: str, truth_text: str) -> bool:
    keep_case = _has_both_cases(answer_text) or _has_both_cases(truth_text)  # as in R + r
    answer, truth = _parse(answer_text, keep_case), _parse(truth_text, keep_case)
    if _is_rounded_float(truth_text) and getattr(answer, "is_number", False):
        # A stored 0.3333333333333333 stands for 1/3, but not for another decimal.
        return bool(answer == truth or ("." not in answer_text and abs(answer / truth - 1) < 1e-15))
    ends = {text[:2] if text[:2] == "\\{" else text[0] for text in (answer_text, truth_text)}
    if ends == {"\\{", "("} and not any(isinstance(v, sympy.Union) for v in (answer, truth)):
        return False  # a set is neither a point nor an interval
    if "\\{" not in truth_text and len(_items(truth)) > len(set(_items(truth))):  # repeated roots
        answer, truth = (sympy.Tuple(*sympy.ordered(_items(each))) for each in (answer, truth))
    if all(isinstance(each, sympy.Eq) for each in (answer, truth)) and not sympy.solve(truth):
        # Math-Verify calls all equations without a real solution equal.
        return bool(sympy.simplify((answer.lhs - answer.rhs) / (truth.lhs - truth.rhs)).is_number)
    exponents = [0, *_exponents(answer), *_exponents(truth)]
    digits = min(50 + 2 * max(map(abs, exponents)), MAX_DIGITS)
    if 50 - 2 * min(exponents) > MAX_DIGITS:  # at any precision in reach, this would equal 0
        return bool(answer.doit() == truth.doit())
    return sympy_expr_eq(truth, answer, digits, numeric_precision=digits)


def _is_rounded_float(text: str) -> bool:
    is_decimal = re.fullmatch(r"-?\d+\.\d{6,}", text)
    return bool(is_decimal) and 15 <= len(text.replace(".", "").strip("-0")) <= 17


def _items(value: Any) -> list[Any]:
    """List the items of a finite set as they were written, with any that are repeated."""
    is_set = isinstance(value, sympy.FiniteSet)
    return list(getattr(value, "_unsorted_args", value.args)) if is_set else []


def _exponents(value: Any) -> list[int]:
    """Return the base-10 exponent of each nonzero numeric subexpression of a sympy value."""
    if isinstance(value, sympy.MatrixBase):
        value = sympy.Tuple(*value)
    parts = (part for part in sympy.preorder_traversal(value) if isinstance(part, sympy.Expr))
    sizes = (abs(part.evalf(5)) for part in parts if part.is_number)
    return [int(sympy.log(size) / sympy.log(10.0)) for size in sizes if size.is_Float and size]
