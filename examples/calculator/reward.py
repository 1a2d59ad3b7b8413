"""Scores the model's last turn alone, so that a tool's reply cannot count as its answer."""

import re
from typing import Any


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    last_turn = solution_str.rpartition("assistant\n")[2]
    return float(re.findall(r"[0-9]+", last_turn.replace(",", ""))[-1:] == [ground_truth])
