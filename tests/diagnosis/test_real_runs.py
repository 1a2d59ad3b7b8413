"""The findings of runs of a tiny model that are broken on purpose."""

import pytest

from hybrid3d.cli import main
from tests import ranks, tiny

REWARD = """
import zlib
def short(solution_str, **_): return -len(solution_str) / 40
def constant(**_): return 1
def noise(solution_str, **_): return zlib.crc32(solution_str.encode()) / 2**32
"""
RUNS = {
    "Nothing looks wrong in": ("short", {"actor__optim__lr": 1e-3}),
    "There is no signal in the groups": ("constant", {"steps": 3}),
    "Responses are cut off": ("noise", {"steps": 3, "data__max_response_length": 3}),
    "Entropy has collapsed": ("noise", {"actor__optim__lr": 0.3}),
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
    _, *lines, _ = capsys.readouterr().out.splitlines()
    titles = [line for line in lines if not line.startswith("    ")]
    assert any(cause in title for title in titles) and (len(titles) == 1 or "Entropy" in cause)
