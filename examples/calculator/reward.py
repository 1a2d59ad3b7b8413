"""Scores the model's last turn alone, so that a tool's reply cannot count as its answer."""

import re
from typing import Any


def compute_score(ground_truth: str, extra_info: dict[str, Any], **_: Any) -> float:
    last_turn = extra_info["response_messages"][-1]["content"]
    return float(re.findall(r"[0-9]+", last_turn.replace(",", ""))[-1:] == [ground_truth])
