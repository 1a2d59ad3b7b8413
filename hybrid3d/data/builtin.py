"""The generated tasks of the quickstart and the examples. No question is in both of its splits."""

import json
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

Rows = Iterator[dict[str, Any]]


def _row(source: str, messages: list[tuple[str, str]], answer: int) -> dict[str, Any]:
    return {
        "data_source": f"hybrid3d/{source}",
        "prompt": [{"role": role, "content": content} for role, content in messages],
        "reward_model": {"style": "rule", "ground_truth": str(answer)},
    }


def sums(test: bool) -> Rows:
    """Yield questions about the sum of two digits, which also have their answers for SFT."""
    for a, b, question in product(range(10), range(10), ("What is {} + {}?", "Add {} and {}.")):
        if ((a * b + 2 * (a + b)) % 5 == 4) == test:
            row = _row("sums", [("user", f"{question.format(a, b)} Be brief.")], a + b)
            answer = {"role": "assistant", "content": f"{a} + {b} = {a + b}"}
            yield row | {"messages": [*row["prompt"], answer]}


def sum_preferences(test: bool) -> Rows:
    """Yield those questions with a right answer as chosen, and a wrong one as rejected."""
    rng = random.Random(0)
    for row in sums(test):
        right = row["messages"][-1]["content"]
        terms, _, total = right.partition(" = ")
        other = rng.choice([n for n in range(19) if n != int(total)])
        wrong = rng.choice([f"{terms} = {other}", terms, str(other), "I do not know."])
        yield {"prompt": row["prompt"], "chosen": right, "rejected": wrong}


def products(test: bool) -> Rows:
    """Yield questions about the product of two three-digit numbers, after one solved by a tool."""
    call = json.dumps({"name": "multiply", "arguments": {"a": 21, "b": 43}})
    solved = [
        ("system", "Use the tool."),
        ("user", "What is 21 * 43?"),
        ("assistant", f"<tool_call>{call}</tool_call>"),
        ("tool", "903"),
        ("assistant", "903"),
    ]
    pairs = random.Random(0).sample(list(product(range(100, 1000), repeat=2)), 1064)
    for a, b in pairs[:64] if test else pairs[64:]:
        yield _row("products", [*solved, ("user", f"What is {a} * {b}?")], a * b)


SPLITS: dict[str, Callable[[], Rows]] = {
    f"builtin:{task.__name__}/{split}": partial(task, split == "test")
    for task in (sums, sum_preferences, products)
    for split in ("train", "test")
}
