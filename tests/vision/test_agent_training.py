"""Whole runs of agents that see images, against transformers."""

import json
import re

import numpy as np
import pytest
import transformers

from hybrid3d.config import load_config
from tests import oracle, ranks, tiny
from tests.agents.runs import for_the_oracle
from tests.agents.scripted import ROLLOUT
from tests.vision import oracle as vision_oracle
from tests.vision.episodes import LOOK, LOOPS, USER, row_with
from tests.vision.tiny_vlm import IMAGE_TOKEN
from tests.vision.user.screens import name, screen

pytestmark = pytest.mark.ranks

BROWSING = f"{ROLLOUT}.agent.function={USER / 'seeing_agents.py'}:browsing"


def rows_of(count, **columns):
    """Every third row has no image."""
    return [
        row_with(n, name(n), **columns) if n % 3 else tiny.row(f"r{n}", **columns)
        for n in range(1, count + 1)
    ]


def train_and_compare(size, model, rows, folder, *more, **settings):
    """The oracle draws each sequence's pictures anew, from their names in its text."""
    lengths = {"data__max_prompt_length": 200, "data__max_response_length": 200}
    settings = {"data__shuffle": False, "rollout__agent__on_failure": "stop"} | lengths | settings
    path = tiny.write_rows(folder / "rows.jsonl", rows)
    overrides = tiny.overrides(model, path, folder, model__load_vision_tower=True, **settings)
    overrides += more
    results = ranks.run(size, ranks.fit, overrides)

    processor = transformers.AutoProcessor.from_pretrained(model)
    plain = vision_oracle.Run(load_config(overrides))
    everything = []
    for step in range(settings["steps"]):
        lines = tiny.read_lines(folder / f"samples/{step + 1}.jsonl")
        for line in lines:
            text = processor.tokenizer.decode(line["prompt_ids"] + line["response_ids"])
            score = line.get("reward_inputs", {}).get("score") or {}
            line["shown"] = json.loads(score.get("unnamed", "[]"))
            line["shown"] += map(int, re.findall(r"#(\d{4})#", text))
            pictures = list(map(screen, line["shown"]))
            pixels = processor(
                text=[str(processor.image_token) * len(pictures) or "a"],
                images=[pictures] if pictures else None,
                return_tensors="pt",
            )
            line["pixels"] = {k: x for k, x in pixels.items() if k.startswith(("pixel", "image"))}
        plain.step(for_the_oracle(lines))
        everything += lines
    expected = plain.gradients["actor"]
    oracle.assert_same_gradients([each["gradients"]["actor"] for each in results], expected)
    assert any(oracle.TOWER.search(key) and x.any() for key, x in expected[-1].items())
    metrics = tiny.read_lines(folder / "run/metrics.jsonl")
    assert max(row.get("rollout/logprob_diff_max", 0) for row in metrics) < 1e-4
    return everything


def sampled(line, column):
    return np.array(line[column])[np.array(line["response_mask"], bool)]


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [("qwen2_5_vl", 1, {}), ("gemma3", 2, {"pp": 2, "gen_tp": 2})],
)
def test_a_tools_images_train_as_in_transformers(family, size, layout, vlms, tmp_path):
    rows = rows_of(6, agent_name="curious")
    settings = {"steps": 2, "data__train_batch_size": 3, "actor__optim__eps": 1e-2} | layout
    lines = train_and_compare(size, vlms(family), rows, tmp_path, LOOK, LOOPS, **settings)
    assert max(len(line["shown"]) for line in lines) > 3
    assert any(IMAGE_TOKEN in sampled(x, "response_ids") and len(x["shown"]) > 1 for x in lines)


def test_an_agent_that_drops_old_screenshots_trains_across_steps_as_in_transformers(vlms, tmp_path):
    rows = [
        row | {"turns": 1 if n % 3 else 5, "own_start": n % 2} for n, row in enumerate(rows_of(12))
    ]
    settings = {"trainer__v1__trainer_mode": "colocate_async", "steps": 3, "gen_tp": 2}
    settings |= {"data__train_batch_size": 2, "actor__optim__eps": 1e-2}
    lines = train_and_compare(2, vlms("qwen3_vl"), rows, tmp_path, BROWSING, **settings)
    assert any(line["segment"] and len(line["shown"]) == 2 for line in lines)
    episodes = for_the_oracle(lines)
    versions = ({v for x in each["segments"] for v in sampled(x, "versions")} for each in episodes)
    assert any(len(each) > 1 for each in versions)
