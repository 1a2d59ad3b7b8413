"""A run scores with the code that it started with, or stops."""

import pytest

from hybrid3d.errors import RunError
from hybrid3d.rewards.pool import RewardError
from tests.rewards.pools import pool, score_all

REWARD = """
    import importlib, pathlib, sys, time
    here = pathlib.Path(__file__).parent
    sys.path.insert(0, str(here / "common"))
    import sibling, shared
    VERSION = 1

    def compute_score(solution_str, **_):
        if solution_str == "hang":
            time.sleep(999)
        if solution_str == "generate":
            (here / "generated.py").write_text("VERSION = 7")
            importlib.invalidate_caches()
            return importlib.import_module("generated").VERSION
        if solution_str == "by name":
            try:
                return importlib.import_module("plug" + "in").VERSION
            except Exception:
                return 0
        if solution_str == "all":
            from package import late
            versions = VERSION, sibling.VERSION, shared.VERSION, late.VERSION, late.inner.VERSION
            return {"score": 1, "versions": versions}
"""
MODULES = "sibling.py", "plugin.py", "common/shared.py", "package/inner.py"


def write_modules(folder):
    for name in MODULES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("VERSION = 1")
    (folder / "package/late.py").write_text("from . import inner\nVERSION = 1")


def edit_all(folder):
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text().replace("VERSION = 1", "VERSION = 22"))


@pytest.mark.parametrize("path", ["reward.py", "pkg://reward"])
def test_a_restarted_worker_and_a_late_import_get_the_first_code(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_modules(tmp_path)
    settings = f"custom_reward_function.path={path}", "reward.num_workers=1", "reward.timeout=0.5"
    with pool(tmp_path, REWARD, *settings) as rewards:
        rewards.wait_until_ready()
        edit_all(tmp_path)
        first, _, restarted = score_all(rewards, ["all", "hang", "all"])
        (tmp_path / "reward.py").unlink()
        (tmp_path / "sibling.py").unlink()
        _, without_files, generated = score_all(rewards, ["hang", "all", "generate"])
    assert first["versions"] == restarted["versions"] == without_files["versions"] == [1] * 5
    assert generated["score"] == 7


def test_an_edited_module_that_no_import_statement_names_stops_the_run(tmp_path):
    write_modules(tmp_path)
    with pool(tmp_path, REWARD, "reward.num_workers=1", "reward.timeout=0.5") as rewards:
        assert score_all(rewards, ["by name"])[0]["score"] == 1
        edit_all(tmp_path)
        with pytest.raises(RunError, match=r"plugin\.py has changed since the run began") as caught:
            score_all(rewards, ["hang", "by name"])
    assert not isinstance(caught.value, RewardError), "reward.on_error must not apply"
