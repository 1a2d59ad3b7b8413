"""The built-in scorers, chosen by a row's data_source."""

import re
import threading
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

Score = float | dict[str, Any]

TAIL = 300  # characters in which the final answer is looked for, as in verl


def _as_texts(truth: Any) -> list[str]:
    """The accepted answers. A spreadsheet or JSON writer may have turned "72" into 72 or 72.0."""
    return [
        str(int(each) if isinstance(each, float) and each.is_integer() else each).strip()
        for each in (truth if isinstance(truth, list) else [truth])
    ]


def _last_is_right(numbers: list[str], truth: Any) -> float:
    accepted = [text.replace(",", "") for text in _as_texts(truth)]
    return float(bool(numbers) and numbers[-1].replace(",", "") in accepted)


def gsm8k(response: str, truth: Any) -> float:
    """The last number right after `#### ` must equal the truth as text, commas aside."""
    return _last_is_right(re.findall(r"#### (-?[0-9.,]+)", response[-TAIL:]), truth)


def last_number(response: str, truth: Any) -> float:
    return _last_is_right(re.findall(r"-?\d+(?:\.\d+)?", response), truth)


def _last_boxed(text: str) -> str | None:
    if not (starts := [found.end() for found in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)]):
        return None
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[starts[-1] :]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[starts[-1] : starts[-1] + brace.start()]
    return None


def _same_maths(answer: str | None, truth: Any) -> bool:
    if not answer:
        return False
    from math_verify import parse, verify  # slow to import

    # math-verify limits its time by a signal, which only the main thread can take.
    seconds: Any = 5 if threading.current_thread() is threading.main_thread() else None

    def read(text: str) -> Any:
        inner = (_last_boxed(text) or text).strip().strip("$")
        return parse(f"\\boxed{{{inner}}}", parsing_timeout=seconds)

    return any(
        answer.strip() == each or verify(read(each), read(answer), timeout_seconds=seconds)
        for each in _as_texts(truth)
    )


def boxed(response: str, truth: Any) -> float:
    """The last `\\boxed{...}` must equal the truth as mathematics."""
    return float(_same_maths(_last_boxed(response), truth))


def answer_line(response: str, truth: Any) -> dict[str, Any]:
    """DAPO's form: the last `Answer: ...` line scores 1 or -1."""
    lines = re.findall(r"(?i)Answer\s*:\s*([^\n]+)", response[-TAIL:])
    answer = lines[-1].strip().removesuffix(".") if lines else None
    right = _same_maths(answer, truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer or "[INVALID]"}


SCORERS: dict[str, Callable[[str, Any], Score]] = {
    "openai/gsm8k": gsm8k,
    "hybrid3d/sums": last_number,
    "boxed": boxed,
    "lighteval/MATH": boxed,
    "DigitalLearningGmbH/MATH-lighteval": boxed,
    "HuggingFaceH4/MATH-500": boxed,
    "numina_*": boxed,
    "math": answer_line,
    "math_dapo": answer_line,
    "math_dapo_reasoning": answer_line,
    "aime*": answer_line,
}


def _scorer(data_source: str) -> Callable[[str, Any], Score] | None:
    return next((f for name, f in SCORERS.items() if fnmatchcase(data_source, name)), None)


def why_unscorable(data_source: str, ground_truth: Any) -> str | None:
    if _scorer(data_source) is None:
        return (
            f"data_source {data_source!r} has no built-in scorer ({', '.join(SCORERS)} have); "
            "set custom_reward_function.path"
        )
    return "reward_model.ground_truth is missing" if ground_truth is None else None


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> Score:
    """Score a response with the built-in scorer for `data_source`: a number, or a dict with one."""
    if (scorer := _scorer(data_source)) is None:
        raise ValueError(why_unscorable(data_source, ground_truth))
    return scorer(solution_str, ground_truth)
