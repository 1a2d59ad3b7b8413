"""`hybrid3d report`'s findings, on runs that are broken on purpose."""

import pytest

from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.report.findings import findings
from hybrid3d.report.run import Run
from tests import ranks, tiny
from tests.report.runs import write_run

REWARD = """
import zlib
def short(solution_str, **_): return -len(solution_str) / 40
def constant(**_): return 1
def noise(solution_str, **_): return zlib.crc32(solution_str.encode()) / 2**32
"""
RUNS = {
    "Nothing looks wrong.": ("short", {"actor__optim__lr": 1e-3}),
    "There is no signal in the groups": ("constant", {"steps": 3}),
    "Responses are cut off": ("noise", {"steps": 3, "data__max_response_length": 3}),
    "Entropy is collapsing": ("noise", {"actor__optim__lr": 0.3}),
    "Generation has a long tail": ("noise", {"steps": 3, "rollout__ignore_eos": True}),
}


@pytest.mark.ranks
@pytest.mark.parametrize("cause", RUNS)
def test_the_report_names_the_cause(cause, models, job, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(REWARD)
    reward, settings = RUNS[cause]
    common = {"steps": 12, "rollout__n": 8, "data__max_response_length": 40}
    common["custom_reward_function"] = f"{{path:{tmp_path}/reward.py,name:{reward}}}"
    if "tail" in cause:
        rows = [tiny.row("a", max_response_length=[4] * 7 + [4 if i else 100]) for i in range(4)]
        common["data__train_files"] = tiny.write_rows(tmp_path / "tail.jsonl", rows)
        common["data__max_response_length"] = 100
    ranks.run(1, ranks.just_fit, job(models("llama"), **common | settings))
    assert main(["report", str(tmp_path / "run")]) == 0
    first, *others, _ = capsys.readouterr().out.splitlines()
    assert cause in first and (not others or "Entropy" in cause)


def rl_step(score, entropy, grad_norm=1):
    scores = {f"critic/score/{k}": v for k, v in {"mean": score, "min": 0, "max": 1}.items()}
    return scores | {"actor/entropy": entropy, "actor/grad_norm": grad_norm}


@pytest.mark.parametrize(
    ("at", "said"),
    [
        (lambda x: rl_step(0.1 + 0.35 * x, 0.1 + 0.63 * (1 - x) ** 4), ""),
        (lambda x: rl_step(0.1, 0.1 + 0.63 * (1 - x) ** 4), "Entropy is collapsing"),
        (lambda x: rl_step(0.7 - 0.6 * x, 0.5 + 8 * x), "the reward fell"),
        (lambda x: rl_step(0.5, 0.5, 1 if x < 0.7 else None), "Updates are being skipped"),
        (lambda x: rl_step(x / 2, 0.5) | {"val-core/a/acc/mean@1": x}, ""),
        (lambda x: rl_step(x / 2, 0.5) | {"val-core/a/acc/mean@1": 0}, "has not risen"),
        (lambda x: {"train/loss": 2 - x, "train/grad_norm": 1}, ""),
        (lambda x: {"train/loss": 1 + 4 * x, "train/grad_norm": 1}, "the loss rose"),
    ],
)
def test_a_curve_is_named_only_if_it_is_unhealthy(at, said, tmp_path):
    rows = [{"step": step} | at(step / 100) for step in range(1, 101)]
    found = findings(Run(tmp_path, load_config([f"{ROLLOUT}.n=8"]), rows))
    assert [said in text for text in found] == [True] * bool(said)


@pytest.mark.parametrize(("steps", "said"), [(3, "step 3 is too early"), (12, "looks wrong.")])
def test_a_short_run_is_not_called_healthy(steps, said, tmp_path, capsys):
    assert main(["report", str(write_run(tmp_path / "run", steps))]) == 0
    assert said in capsys.readouterr().out
