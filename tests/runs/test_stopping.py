"""A stop signal loses no finished step, whenever it comes."""

import os
import random
import signal
import time
from functools import partial
from itertools import count, cycle, product

import pytest

from hybrid3d import launch
from hybrid3d.processes import STOP_SIGNALS
from hybrid3d.runs.folder import checkpoints
from hybrid3d.runs.stopping import StopRequest
from tests import tiny
from tests.forked_launcher import hybrid3d
from tests.ranks import before

STEPS = 3
SEED = int(os.environ.get("SIGNAL_SEED", 0))
MOMENTS = {
    "train": [
        "generating",
        "scoring",
        "filtering",
        "updating",
        "last step",
        "saving",
        "validating",
    ],
    "sft": ["drawing", "updating", "last step", "saving", "validating"],
}

# Once the first step has been dumped, it does what AFTER_ONE_STEP stands for.
REWARD = """
import pathlib, zlib
def compute_score(solution_str, **_):
    if pathlib.Path(__file__).with_name("samples").joinpath("1.jsonl").exists():
        AFTER_ONE_STEP
    return zlib.crc32(solution_str.encode()) / 2**32
"""


def signalling(moment, call, number, pauses, rank):
    """In that call of the moment's function, signal the launcher once after each pause."""
    from hybrid3d.checkpoint import format as checkpoint
    from hybrid3d.data.feed import PromptFeed
    from hybrid3d.rewards.scoring import Scorer
    from hybrid3d.rollout.collector import Collector
    from hybrid3d.rollout.replicas import Replicas
    from hybrid3d.training.engine import TrainableEngine

    places = {
        "drawing": (PromptFeed, "draw"),
        "generating": (Replicas, "run"),
        "scoring": (Scorer, "finish"),
        "filtering": (Collector, "_filter"),
        "updating": (TrainableEngine, "step"),
        "last step": (TrainableEngine, "step"),
        "saving": (checkpoint, "write_pieces"),
        "validating": (PromptFeed, "validation_batches"),
    }
    calls = count(1)

    def send(*_):
        if next(calls) != call:
            return
        for pause in pauses:
            time.sleep(pause)
            os.kill(os.getppid(), number)
        while not StopRequest.heard:
            time.sleep(0.01)

    if rank == 0:
        before(*places[moment], send)


def cases():
    """Each signal goes once and twice to each command, and every moment gets its turn."""
    rng = random.Random(SEED)
    for command, moments in MOMENTS.items():
        shuffled = cycle(rng.sample(moments, len(moments)))
        for index, (number, times) in enumerate(product(STOP_SIGNALS, [1, 2])):
            moment = next(shuffled)
            calls = {"last step": [STEPS], "filtering": range(2, 6), "saving": range(1, 7)}
            call = rng.choice(calls.get(moment, range(1, STEPS + 1)))
            pauses = [rng.uniform(0.0002, 0.02) for _ in range(times)]
            size = 2 if index % 4 == 3 else 1
            name = f"{command}-{number.name}-x{times}-{moment}-{call}"
            yield pytest.param(command, size, number, pauses, moment, call, id=name)


def with_reward(tmp_path, after_one_step):
    (tmp_path / "reward.py").write_text(REWARD.replace("AFTER_ONE_STEP", after_one_step))
    return f"custom_reward_function.path={tmp_path / 'reward.py'}"


@pytest.mark.ranks
@pytest.mark.parametrize(("command", "size", "number", "pauses", "moment", "call"), [*cases()])
def test_a_signal_at_any_moment_saves_every_finished_step_and_leaves_no_process(
    command, size, number, pauses, moment, call, models, job, tmp_path
):
    """SIGNAL_SEED chooses other moments."""
    if command == "sft":
        settings = tiny.sft_overrides(models("llama"), tmp_path, rows=4 * STEPS)
    else:
        settings = job(models("llama"), steps=STEPS)
    settings += [f"trainer.n_gpus_per_node={size}", "trainer.val_before_train=false"]
    if moment == "filtering":
        settings += ["algorithm.filter_groups.enable=true", with_reward(tmp_path, "return 0")]
    if moment == "saving":
        settings += ["trainer.save_freq=2"]
    if moment == "validating":
        settings += [f"data.val_files={tmp_path / f'{command}.jsonl'}", "trainer.test_freq=1"]
        tiny.write_prompts(tmp_path / "train.jsonl", 2)

    ended = hybrid3d(command, *settings, fault=partial(signalling, moment, call, number, pauses))

    assert (ended.status, ended.left_behind) == (128 + number, 0), ended.output
    assert "Traceback" not in ended.output
    finished = {"filtering": 1, "saving": 2 if call <= 3 else 3}.get(moment, call)
    assert tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == finished
    assert max(checkpoints(tmp_path / "run")) == finished
    assert not [*tmp_path.glob("run/.global_step_*")]


@pytest.mark.ranks
def test_a_signal_does_not_cut_off_the_save_after_a_reward_has_raised(models, job, tmp_path):
    settings = [*job(models("llama")), with_reward(tmp_path, "raise ValueError('no judge')")]
    fault = partial(signalling, "saving", 1, signal.SIGTERM, [0])
    ended = hybrid3d("train", *settings, fault=fault)
    assert ended.status == 1 and "no judge" in ended.output
    assert [*checkpoints(tmp_path / "run")] == [1]


@pytest.mark.parametrize(
    ("second", "later_s", "at_once"),
    [
        (signal.SIGINT, 0.0002, False),
        (signal.SIGINT, 2, True),
        (signal.SIGTERM, 2, True),
        (signal.SIGHUP, 60, False),
    ],
)
def test_only_a_deliberate_second_signal_stops_at_once(second, later_s, at_once, monkeypatch):
    signals = launch.StopSignals()
    for now, number in (100, signal.SIGHUP), (100 + later_s, second):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        signals.hear(number, None)
    assert (signals.first, signals.insisted) == (signal.SIGHUP, at_once)
