"""The samples that a real run keeps by default, and where they go when it starts again."""

import pytest

from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.commands.report.run import Run
from hybrid3d.commands.report.samples import pick_samples
from hybrid3d.config import load_config
from hybrid3d.monitor.kept_samples import kept_files
from hybrid3d.runs.folder import make_way
from tests import ranks
from tests.agents.runs import LONG, mixed_rows
from tests.agents.scripted import LOOPS, TOOLS


def shown_groups(run):
    return {
        (step["kind"], step["step"], group["input"]): group["responses"]
        for step in pick_samples(run, 10**7).steps
        for group in step["groups"]
    }


@pytest.mark.ranks
def test_two_ranks_keep_what_their_dumps_hold(models, job, tmp_path):
    settings = mixed_rows(tmp_path)
    settings |= {"data__val_files": settings["data__train_files"], "data__val_max_samples": 2}
    settings |= {"trainer__validation_data_dir": tmp_path / "answers", "steps": 1}
    overrides = job(models("llama", **LONG), **settings)
    ranks.run(2, ranks.just_fit, [*overrides, TOOLS[0], LOOPS])
    run = Run.read(tmp_path / "run")
    dumped = shown_groups(run)
    kept = shown_groups(run._replace(config=load_config([])))
    assert sorted(key[:2] for key in kept) == [("training", 1)] * 4 + [("validation", 0)] * 2
    assert kept == dumped


@pytest.mark.parametrize(
    ("step", "rescores", "training", "validation"),
    [(0, False, set(), set()), (2, False, {1, 2}, {1, 2}), (2, True, {1, 2}, {1})],
)
def test_samples_that_do_not_lead_up_to_a_start_are_moved_aside(
    step, rescores, training, validation, tmp_path
):
    staying = {"training": training, "validation": validation}
    (tmp_path / "kept_samples").mkdir()
    for kind in staying:
        for number in 1, 2, 10:
            (tmp_path / f"kept_samples/{number}.{kind}.json").write_text("{}")
    trainer = load_config([f"trainer.default_local_dir={tmp_path}"]).trainer
    start = tmp_path / f"global_step_{step}" if step else None
    aside = make_way(trainer, start, step, rescores)
    for kind, steps in staying.items():
        assert set(kept_files(tmp_path, kind)) == steps
        assert set(kept_files(aside, kind)) == {1, 2, 10} - steps


def test_a_benchmark_keeps_no_samples(tmp_path):
    overrides = WORKLOADS["tiny"].overrides(tmp_path, tmp_path, 1)
    assert not load_config(overrides).trainer.keep_samples
