"""Without `trainer.save_freq`, a run saves by the clock and at its end, where there is room."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid3d.checkpoint import schedule
from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.schedule import Save, SaveSchedule, state_bytes
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.runs.folder import checkpoints
from tests import ranks
from tests.checkpoints import stored
from tests.ranks import before


def slow_steps_and_a_model_that_goes_away(rank):
    """A step takes 20 minutes by rank 0's clock, and no time by rank 1's."""
    from hybrid3d.training.engine import TrainableEngine

    clock = SimpleNamespace(now=0)
    schedule.time = SimpleNamespace(monotonic=lambda: clock.now)

    def after_a_while(*_):
        if rank == 0:
            clock.now += 20 * 60
            shutil.rmtree(os.environ["MODEL"], ignore_errors=True)

    before(TrainableEngine, "step", after_a_while)


@pytest.mark.ranks
def test_a_run_keeps_two_timed_saves_and_its_last_without_its_models_folder(models, job, tmp_path):
    model = shutil.copytree(models("glm4_moe"), tmp_path / "model")
    untrained = {"model.layers.3.eh_proj.weight": torch.randn(4, 2)}
    save_file(untrained, model / "prediction.safetensors")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/other.jinja").write_text("other")
    overrides = job(model, steps=7, trainer__save_freq="null", data__max_response_length=4)
    size = state_bytes([resolve(load_config(overrides), 2).actor])

    run = ranks.Launched(2, overrides, slow_steps_and_a_model_that_goes_away, MODEL=str(model))
    said = run.succeeds()

    saves = [line.rpartition("_")[2] for line in said.splitlines() if line.startswith("saved ")]
    assert saves == ["2", "4", "6", "7"]
    assert [*checkpoints(tmp_path / "run")] == [4, 6, 7]
    last = tmp_path / "run/global_step_7"
    assert said.endswith(f"the latest checkpoint is {last}\n")
    assert size == sum(tensor.nbytes for tensor in stored(last).values())
    assert not (tmp_path / "run/.untrained").exists()
    export(last, out := tmp_path / "out")
    assert (out / "additional_chat_templates/other.jinja").read_text() == "other"
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(load_file(out / index[name])[name].equal(untrained[name]) for name in untrained)


def with_free_bytes(free, *_):
    usage = shutil.disk_usage("/")._replace(free=free)
    schedule.shutil = SimpleNamespace(disk_usage=lambda _: usage)


@pytest.mark.ranks
def test_a_run_without_room_is_refused_before_its_first_step_unless_it_never_saves(
    models, job, tmp_path
):
    overrides = job(models("llama"), steps=1, trainer__save_freq="null")
    fault = partial(with_free_bytes, 1000)
    run = ranks.Launched(1, overrides, fault)
    assert run.statuses() == [2] and "GiB free, and a checkpoint takes" in run.output()
    assert not (tmp_path / "run/metrics.jsonl").exists()
    ranks.Launched(1, [*overrides, "trainer.save_freq=-1"], fault).succeeds()
    assert not checkpoints(tmp_path / "run")


@pytest.fixture
def saves(tmp_path, monkeypatch):
    """saves(free, *settings) is the schedule of checkpoints of 10 bytes, half an hour later."""
    monkeypatch.setattr(schedule, "INTERVAL_S", 0)
    monkeypatch.setattr(schedule, "shutil", shutil)  # so that it is restored

    def make(free, *settings):
        with_free_bytes(free)
        config = load_config([f"trainer.default_local_dir={tmp_path}", *settings])
        return SaveSchedule(config.trainer, 10)

    return make


def test_a_timed_save_never_takes_the_room_of_the_last_one(saves, tmp_path):
    assert saves(25).due(1, last=False) == Save(timed=True, keep_timed=2)
    assert saves(15).due(1, last=False) is None
    (tmp_path / "global_step_1").mkdir()
    (tmp_path / "global_step_1/checkpoint.json").write_text('{"timed": true}')
    assert saves(15).due(2, last=False) == Save(timed=True, keep_timed=1)
    assert saves(15).due(2, last=True) == Save()
    assert saves(25, "trainer.max_actor_ckpt_to_keep=5").due(2, last=False) == Save(timed=True)


def test_a_frequency_replaces_the_clock_and_is_compared_with_the_room(saves, caplog):
    every_third = saves(35, "trainer.save_freq=3")
    assert [step for step in range(1, 8) if every_third.due(step, last=step == 7)] == [3, 6, 7]
    assert saves(99, "trainer.save_freq=-1").due(7, last=True) is None
    every_third.check_room(0, 9)
    saves(35, "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1").check_room(0, 99)
    assert not caplog.text
    every_third.check_room(0, 10)
    assert "the 4 that this run may hold at once will not fit" in caplog.text
    saves(9).check_room(9, 9)
    with pytest.raises(InputError, match=r"trainer\.default_local_dir: "):
        saves(9, "trainer.save_freq=3").check_room(0, 9)


def test_a_benchmark_does_not_save():
    overrides = WORKLOADS["tiny"].overrides(Path("model"), Path("folder"), 2)
    assert load_config(overrides).trainer.save_freq == -1
