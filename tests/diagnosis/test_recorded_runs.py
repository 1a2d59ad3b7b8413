"""The findings of real runs, whose main metrics are in recorded.jsonl.

They ran on one H100. `gsm8k` is configs/smollm2-gsm8k.yaml for 40 steps. The others trained
SmolLM2-135M-Instruct, with the quickstart or examples/post_training/sft.yaml and the named change.
"""

from pathlib import Path

import pytest

from hybrid3d.config import load_config
from hybrid3d.config.programs import SFT
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.verdict import diagnose
from tests import tiny

ROOT = Path(__file__).parents[2]
RUNS = {run["run"]: run for run in tiny.read_lines(Path(__file__).with_name("recorded.jsonl"))}
BROKEN = {
    "rate warmed up to 9e-4": "collapse",
    "rate of 1e-8": "not_improving",
    "reward that needs a box": "no_signal",
    "reward for many numbers": "held_out_worse",
    "random reward": "not_improving",
    "four tokens": "cut_off",
    "sft on eight rows": "held_out_worse",
    "sft with a rate warmed up to 0.02": "collapse",
    "sft with a rate of 1e-9": "not_improving",
}


def kinds_at_each_step(name, folder):
    columns, validations = RUNS[name]["steps"], RUNS[name]["validations"]
    rows = [{"step": 0}]
    for step, values in enumerate(zip(*columns.values(), strict=True), 1):
        rows.append({"step": step, **dict(zip(columns, values, strict=True))})
    for metric, values in validations.items():
        for step, value in values.items():
            rows[int(step)][metric] = value
    if name.startswith("sft"):
        config = load_config([str(ROOT / "examples/post_training/sft.yaml")], program=SFT)
    else:
        file = "smollm2-gsm8k" if name == "gsm8k" else "quickstart"
        config = load_config([str(ROOT / f"configs/{file}.yaml")])
    for count in range(1, len(rows) + 1):
        verdict = diagnose(History(folder, config, rows[:count], total_steps=len(rows) - 1))
        yield [finding.kind for finding in verdict.findings]


@pytest.mark.parametrize("name", sorted(RUNS.keys() - BROKEN.keys()))
def test_a_healthy_run_has_no_finding_at_any_length(name, tmp_path):
    assert not any(kinds_at_each_step(name, tmp_path))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_run_gets_the_finding_of_its_fault(name, tmp_path):
    *_, at_the_end = kinds_at_each_step(name, tmp_path)
    assert BROKEN[name] in at_the_end
