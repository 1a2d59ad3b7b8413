"""The quickstart's task: sums of two digits. No pair of digits is in both splits."""

from collections.abc import Iterator
from itertools import product
from typing import Any

SOURCE = "hybrid3d/sums"
SPLITS = "builtin:sums/train", "builtin:sums/test"
QUESTIONS = "What is {} + {}?", "Add {} and {}."


def rows(split: str) -> Iterator[dict[str, Any]]:
    for a, b, question in product(range(10), range(10), QUESTIONS):
        if ((a * b + 2 * (a + b)) % 5 == 4) == split.endswith("test"):
            yield {
                "data_source": SOURCE,
                "prompt": [{"role": "user", "content": f"{question.format(a, b)} Be brief."}],
                "reward_model": {"style": "rule", "ground_truth": str(a + b)},
            }
