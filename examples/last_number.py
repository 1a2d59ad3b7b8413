"""A GSM8K reward that needs no `####`: the last number in the response is its answer."""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    found = NUMBER.findall(solution_str.replace(",", ""))
    return float(Decimal(found[-1]) == Decimal(ground_truth)) if found else 0.0
