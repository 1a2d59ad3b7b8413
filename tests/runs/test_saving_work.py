"""Finished steps survive failures, validation and changes of the data."""

import json
import os
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from hybrid3d.config import load_config
from hybrid3d.data.order import Order, Position
from hybrid3d.errors import InputError, RunError
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.runs.folder import checkpoints
from tests import ranks, tiny
from tests.checkpoints import assert_same_end, contents
from tests.ranks import TIMEOUT, before

slow = pytest.mark.ranks


@slow
def test_validating_an_older_checkpoint_changes_nothing_of_the_run(models, job, tmp_path):
    settings = {"data__val_files": tmp_path / "prompts.jsonl", "data__val_max_samples": 2}
    settings |= {"trainer__validation_data_dir": tmp_path / "held-out"}
    overrides = job(models("llama"), trainer="{save_freq:1,test_freq:1}", **settings)
    ranks.Launched(2, [*overrides, "trainer.logger=[tensorboard]"]).succeeds()
    written, older = contents(tmp_path), tmp_path / "run/global_step_1"
    only = f"trainer={{val_only:true,resume_mode:resume_path,resume_from_path:{older}}}"
    ranks.Launched(2, [*overrides, only]).succeeds()
    assert contents(tmp_path).items() >= written.items()
    (row,) = tiny.read_lines(tmp_path / "run/validation.1/metrics.jsonl")
    assert row.items() <= tiny.read_lines(tmp_path / "run/metrics.jsonl")[1].items()
    assert written[tmp_path / "held-out/1.jsonl"] == (tmp_path / "held-out/1.1.jsonl").read_bytes()


FAILS_LATER = """
import os, pathlib, zlib
def compute_score(solution_str, **_):
    here = pathlib.Path(__file__).parent
    if os.environ["RANK"] == os.environ.get("FAILS_ON") and (here / "samples/2.jsonl").exists():
        raise ValueError("no \x1b[2Jjudge")
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@slow
def test_a_reward_that_raises_loses_no_step_and_no_prompt(models, job, tmp_path):
    (tmp_path / "reward.py").write_text(FAILS_LATER)
    settings = {"steps": 3, "custom_reward_function__path": tmp_path / "reward.py", "pp": 2}
    overrides = job(models("llama"), trainer__save_freq=9, reward__retries=0, **settings)
    run = ranks.Launched(2, overrides, FAILS_ON="1").until_rank_0_ends()
    assert run.statuses()[0] == 1 and [*checkpoints(tmp_path / "run")] == [2]
    assert run.output().count("error:") == 1 and "Traceback" not in run.output()
    assert "ValueError: no \\x1b[2Jjudge" in run.output() and "steps are saved" in run.output()
    ranks.Launched(2, overrides).succeeds()
    ranks.Launched(2, [*overrides, f"trainer.default_local_dir={tmp_path}/whole"]).succeeds()
    assert_same_end(tmp_path / "run", tmp_path / "whole", step=3)


def filling_the_disk(name, rank):
    """From the second step on, the file of that name is on a full disk."""
    from hybrid3d.training.engine import TrainableEngine

    def fill(engine, _):
        if rank == 0 and engine.optimizer.updates == 1:
            if name == "the console":
                return os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
            path = Path(os.environ["OUT"], name)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            path.symlink_to("/dev/full")

    before(TrainableEngine, "step", fill)


@slow
@pytest.mark.parametrize("name", ["samples", "run/metrics.jsonl", "run/timeline.json"])
def test_output_that_cannot_be_written_saves_and_then_stops(name, models, job, tmp_path):
    fault = partial(filling_the_disk, name)
    run = ranks.Launched(2, job(models("llama"), steps=9), fault, OUT=str(tmp_path))
    assert run.until_rank_0_ends().statuses()[0] == 1
    assert [*checkpoints(tmp_path / "run")] == [2]
    assert "error: cannot write" in run.output() and "Traceback" not in run.output()


@slow
def test_a_full_console_does_not_stop_training(models, job, tmp_path):
    fault = partial(filling_the_disk, "the console")
    ranks.Launched(1, job(models("llama"), steps=3), fault).succeeds()
    assert len(tiny.read_lines(tmp_path / "run/metrics.jsonl")) == 3


def order(rows, crc32=0, **settings):
    return Order(
        load_config([f"{k.replace('__', '.')}={v}" for k, v in settings.items()]), rows, crc32
    )


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.integers(1, 2), st.booleans())
def test_another_batch_size_or_seed_repeats_no_prompt_and_counts_its_steps(
    old, new, steps, seed, shuffle
):
    first = order(24, data__train_batch_size=old, trainer__total_epochs=2)
    seen = [index for _ in range(steps) for index in first.draw()]
    settings = {"data__train_batch_size": new, "data__seed": seed, "data__shuffle": shuffle}
    second = order(24, trainer__total_epochs=2, **settings)
    second.resume(Position(**first.position.model_dump()), steps)
    batches = []
    while len(batch := second.draw()):
        batches.append((second.position.epoch, batch))
    assert second.total_steps == steps + len(batches)
    seen += [index for epoch, batch in batches if epoch == 0 for index in batch]
    assert len(seen) == len(set(seen)) > 24 - new


@pytest.mark.parametrize("filtering", [False, True])
@pytest.mark.parametrize(("rows", "crc32"), [(8, 0), (40, 1)])
def test_new_data_is_started_at_its_beginning_or_refused_by_name(rows, crc32, filtering, caplog):
    settings = {"data__train_batch_size": 4, "trainer__total_epochs": 1}
    settings["algorithm__filter_groups__enable"] = filtering
    saved, drawing = Position(epoch=0, drawn=36, rows=40, crc32=0), order(rows, crc32, **settings)
    drawing.resume(saved, 9)
    assert "starts at their beginning" in caplog.text and drawing.total_steps == 9 + rows // 4
    first, again = drawing.draw(), order(rows, crc32, **settings)
    again.resume(drawing.position, 10)
    assert again.total_steps == drawing.total_steps
    drawn = [*first, *(index for _ in range(rows // 4) for index in again.draw())]
    assert sorted(drawn) == [*range(rows)]
    with pytest.raises(InputError, match=r"train_files.*total_training_steps=9"):
        order(rows, crc32, trainer__total_training_steps=9, **settings).resume(saved, 9)


@slow
def test_a_run_resumes_on_a_smaller_file_with_more_positions(models, job, tmp_path):
    model = shutil.copytree(models("llama"), tmp_path / "model")
    overrides = job(model, steps="null", trainer="{total_epochs:1,save_freq:9}")
    ranks.Launched(1, [*overrides, "data.train_max_samples=12"]).succeeds()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    tiny.write_rows(tmp_path / "prompts.jsonl", [tiny.row(f"new {n}") for n in range(8)])
    assert "starts at their beginning" in ranks.Launched(1, overrides).succeeds()
    dumps = (tiny.read_lines(tmp_path / f"samples/{step}.jsonl") for step in (4, 5))
    assert len({s["input"] for dump in dumps for s in dump if "new" in s["input"]}) == 8
    assert "nothing is left to train" in ranks.Launched(1, overrides).succeeds()


@slow
def test_tensorboard_has_each_step_once_after_a_resume(models, job, tmp_path):
    settings = {"data__val_files": tmp_path / "prompts.jsonl", "data__val_max_samples": 2}
    overrides = job(models("llama"), trainer="{save_freq:2,test_freq:1}", steps=3, **settings)
    for _ in range(2):
        ranks.Launched(1, [*overrides, "trainer.logger=[tensorboard]"]).succeeds()
        shutil.rmtree(tmp_path / "run/global_step_3")
    files = sorted((tmp_path / "run/tensorboard").iterdir())
    events = [Event.FromString(raw) for f in files for raw in RawEventFileLoader(str(f)).Load()]
    for tag, steps in ("actor/grad_norm", [1, 2, 3]), ("val-core/tiny/acc/mean@1", [0, 1, 2, 3]):
        assert [e.step for e in events for value in e.summary.value if value.tag == tag] == steps


def freezing(phase, how, rank):
    from vllm import LLMEngine

    from hybrid3d.checkpoint import format as checkpoint
    from hybrid3d.rollout.vllm.engine import Engine

    places = {
        "start": (Engine, "start"),
        "save_checkpoint": (checkpoint, "flush"),
        "testing": (LLMEngine, "step"),
    }

    def stop():
        time.sleep(1.5)  # Rank 0 is left waiting before the last heartbeat.
        signal.raise_signal(signal.SIGSTOP)

    ways = {"sleep": lambda: time.sleep(999), "stop": stop}
    if rank == 1:
        before(*places[phase], lambda *_: ways[how]())


@slow
@pytest.mark.parametrize(
    ("phase", "how", "background"),
    [
        ("start", "sleep", False),
        ("start", "stop", False),
        ("save_checkpoint", "sleep", False),
        ("save_checkpoint", "sleep", True),
        ("testing", "sleep", False),
    ],
)
def test_a_rank_that_freezes_outside_a_step_is_named(phase, how, background, models, job, tmp_path):
    settings = {"data__val_files": tmp_path / "prompts.jsonl", "trainer__save_freq": 1}
    settings |= {"actor__checkpoint__async_save": background, "steps": 1}
    overrides = job(models("llama"), **settings, **TIMEOUT)
    run = ranks.Launched(2, overrides, partial(freezing, phase, how))
    reporter = 0 if how == "stop" else 1
    run.processes[reporter].join(100)
    assert run.signal(signal.SIGKILL).statuses()[reporter] == 75
    said = "has not heard from rank 1" if how == "stop" else f"rank 1, in phase {phase}, made no"
    assert said in run.output(reporter)


def fallbacks(folder, *more):
    return Fallbacks(load_config([f"trainer.default_local_dir={folder}", *more]))


def test_cuts_for_memory_lapse_when_the_user_changes_the_settings(tmp_path):
    fallbacks(tmp_path).record("out_of_memory", "a fault")
    assert fallbacks(tmp_path, "trainer.total_epochs=9").counts["out_of_memory"] == 1
    smaller = "ppo_max_token_len_per_gpu=512"
    (changed := fallbacks(tmp_path, smaller)).tidy()
    assert changed.budget_scale == 1
    changed.record("out_of_memory", "another")
    assert fallbacks(tmp_path, smaller).counts["out_of_memory"] == 1


def test_a_new_job_may_try_again_after_one_has_given_up(tmp_path):
    for _ in range(3):
        fallbacks(tmp_path).record("failed_collective", "a fault")
    with pytest.raises(RunError, match="have not helped"):
        fallbacks(tmp_path).record("failed_collective", "a fault")
    assert fallbacks(tmp_path).counts["failed_collective"] == 0


@slow
def test_failed_collectives_lapse_once_a_checkpoint_is_saved(models, job, tmp_path):
    overrides = job(models("llama"), steps=1, trainer__save_freq=1)
    for _ in range(3):
        Fallbacks(load_config(overrides)).record("failed_collective", "a fault")
    assert "3 x failed_collective" in ranks.Launched(2, overrides).succeeds()
    assert not any(Fallbacks(load_config(overrides)).counts.values())
    assert len([*tmp_path.glob("run/fallbacks/lapsed/*")]) == 3
