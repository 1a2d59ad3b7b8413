"""The built-in scorers, chosen by a row's data_source."""

import re
import reprlib
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from hybrid3d.data.reasoning_gym import SOURCE_PREFIX
from hybrid3d.rewards.notation import last_boxed
from hybrid3d.rewards.reasoning_gym import gym_score
from hybrid3d.rewards.truths import accepted_answers

Score = float | dict[str, Any]

TAIL = 300  # characters in which the final answer is looked for, as in verl
NUMBER = r"-?[0-9.,]+"


def _last_is_right(numbers: list[str], truth: Any) -> float:
    accepted = [text.replace(",", "") for text in accepted_answers(truth)]
    return float(bool(numbers) and numbers[-1].replace(",", "") in accepted)


def gsm8k(response: str, truth: Any) -> float:
    """Return 1 if the number after the last `#### ` equals the ground truth, else 0.

    The two are compared as text, ignoring commas. As in verl, only the response's last 300
    characters are searched.
    """
    return _last_is_right(re.findall(f"#### ({NUMBER})", response[-TAIL:]), truth)


def last_number(response: str, truth: Any) -> float:
    """Return 1 if the response's last number equals the ground truth as text, else 0."""
    return _last_is_right(re.findall(r"-?\d+(?:\.\d+)?", response), truth)


@cache
def _math_verify_problem() -> str | None:
    """Return an error message if Math-Verify fails on known answers, else None.

    Without this check, a broken installation would score every answer as wrong.
    """
    try:
        from hybrid3d.rewards.equality import same_answer  # slow to import

        if same_answer("(x+1)^2", "x^2+2x+1") and not same_answer("(x+1)^2", "x^2+1"):
            return None
        cause = "it misjudges (x+1)^2 = x^2+2x+1"
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    return f"the maths scorers need math_verify, which does not work ({cause}); reinstall it"


def _is_right(answer: str | None, truth: Any) -> bool:
    from hybrid3d.rewards.equality import same_answer  # slow to import

    return any(same_answer(answer, each) for each in accepted_answers(truth)) if answer else False


def boxed(response: str, truth: Any) -> float:
    """Return 1 if the last `\\boxed{...}` is mathematically equal to the ground truth, else 0."""
    return float(_is_right(last_boxed(response), truth))


def answer_line(response: str, truth: Any) -> dict[str, Any]:
    """Score the last `Answer: ...` line, or else the last `\\boxed{...}`, as DAPO does.

    Return a dict with `score` (1 if the answer is mathematically equal to the ground truth, else
    -1), `acc` and the extracted answer `pred`.
    """
    lines = re.findall(r"(?i)Answer\s*:\s*([^\n]+)", response[-TAIL:])
    answer = lines[-1].strip().removesuffix(".") if lines else last_boxed(response[-TAIL:])
    right = _is_right(answer, truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer or "[INVALID]"}


def geometry3k(response: str, truth: Any) -> dict[str, Any]:
    """Give 0.9 for a right answer in the last `\\boxed{...}`, and 0.1 for the format, as verl does.

    The format is `<think>...</think>` at the very start, and a `\\boxed{...}` after it.
    """
    right = boxed(response, truth)
    answer = response.partition("</think>")[2]
    has_box = "}" in answer.partition("\\boxed{")[2]
    formatted = float(response.startswith("<think>") and has_box)
    return {"score": 0.9 * right + 0.1 * formatted, "acc": right, "format": formatted}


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
    "hiyouga/geometry3k": geometry3k,
}


def _scorer(data_source: str) -> Callable[[str, Any], Score] | None:
    return next((f for name, f in SCORERS.items() if fnmatchcase(data_source, name)), None)


def why_unscorable(data_source: str, ground_truth: Any) -> str | None:
    """Return an error message if the built-in scorers cannot score this row, else None."""
    if data_source.startswith(SOURCE_PREFIX):
        return None
    if (scorer := _scorer(data_source)) is None:
        return (
            f"data_source {data_source!r} has no built-in scorer ({', '.join(SCORERS)} have); "
            "set custom_reward_function.path"
        )
    if ground_truth is None:
        return "reward_model.ground_truth is missing"
    answers, is_maths = accepted_answers(ground_truth), scorer in (boxed, answer_line, geometry3k)
    if is_maths and any(text.strip("$ ") for text in answers):
        return _math_verify_problem()
    if any(re.fullmatch(NUMBER, text) and text.strip("-.,") for text in answers):
        return None
    wanted = "a finite number or an answer as text" if is_maths else "a number such as 72 or -0.5"
    return (
        f"reward_model.ground_truth is {reprlib.repr(ground_truth)}, but the scorer for "
        f"{data_source!r} needs {wanted}, or a list of them"
    )


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> Score:
    """Score a response with the built-in scorer for `data_source`.

    Return a float, or a dict with the float under "score".
    """
    if data_source.startswith(SOURCE_PREFIX):
        return gym_score(data_source, solution_str, extra_info or {})
    problem, scorer = why_unscorable(data_source, ground_truth), _scorer(data_source)
    if problem or scorer is None:
        raise ValueError(problem)
    return scorer(solution_str, ground_truth)
