"""Running a test's function on real ranks."""

import faulthandler
import io
import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch

from hybrid3d.config import load_config
from hybrid3d.config.copies import with_resolved
from hybrid3d.config.keys import full
from hybrid3d.parallel_state.devices import choose_device
from hybrid3d.parallel_state.environment import RENDEZVOUS, Place, prepare_environment
from hybrid3d.parallel_state.store import connect
from hybrid3d.parallel_state.world import World, join
from tests import ROOT

multiprocessing.set_forkserver_preload(["tests.preload"])
# Python 3.11's fork server does not inherit sys.path.
paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(paths)


ALONE = World(0, 1, 1, torch.device("cpu"), 1, timedelta(0), None)  # needs no process group

RANK_TIME_LIMIT_S = 600
TIMEOUT = {"actor_rollout_ref__nccl_timeout": 8}

# What a checkpoint says of its run, for a test that saves an engine alone.
A_RUN = {
    "step": 1,
    "dtype": "float32",
    "data": {"epoch": 0, "drawn": 0, "rows": 40},
    "kl_coefficient": 0,
    "schedule_steps": {"actor": 1},
}


def _main(rank, size, folder, gpu, function, arguments):
    from hybrid3d.monitor.console import send_logs_to_console
    from hybrid3d.startup.libraries import prepare_libraries

    status = 1
    faulthandler.dump_traceback_later(RANK_TIME_LIMIT_S, exit=True)
    try:
        place = Place(rank, size, rank, size)
        os.environ[RENDEZVOUS] = f"file://{folder}/meeting"
        prepare_environment(place)
        if gpu:
            prepare_libraries(on_gpu=True)
            torch.set_num_threads(1)  # Else each rank has one for every core, and they spin.
        send_logs_to_console(rank)
        world = join(place, choose_device(None, rank), connect(place, 300), 300)
        result = pickle.dumps(function(world, *arguments))
        world.barrier()
        status = 0
    except BaseException:
        result = pickle.dumps(traceback.format_exc())
    Path(folder, str(rank)).write_bytes(result)
    os._exit(status)


def run(size, function, *arguments, gpu=False):
    """function(world, *arguments) on each rank; returns their results."""
    context = multiprocessing.get_context("spawn" if gpu else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(rank, size, folder, gpu, function, arguments))
            for rank in range(size)
        ]
        files = [Path(folder, str(rank)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: rank for rank, process in enumerate(processes)}
            while running:
                for rank in map(running.pop, wait(list(running))):
                    processes[rank].join()
                    if status := processes[rank].exitcode:
                        cause = (
                            pickle.loads(files[rank].read_bytes())
                            if files[rank].exists()
                            else status
                        )
                        raise AssertionError(f"rank {rank} failed: {cause}")
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(file.read_bytes()) for file in files]


def _as_launched(rank, size, folder, overrides, fault, env):
    from hybrid3d.main_ppo import main

    output = os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    os.environ.update(env, RANK=str(rank), WORLD_SIZE=str(size))
    os.environ[RENDEZVOUS] = f"file://{folder}/meeting"
    if fault:
        fault(rank)
    main(overrides)


class Launched:
    """Ranks of the real entry point, with no launcher to end them. `fault(rank)` runs first."""

    def __init__(self, size, overrides, fault=None, **env):
        self._folder = tempfile.TemporaryDirectory()
        start = multiprocessing.get_context("forkserver").Process
        self.processes = [
            start(target=_as_launched, args=(r, size, self._folder.name, overrides, fault, env))
            for r in range(size)
        ]
        for process in self.processes:
            process.start()

    def until(self, happened):
        while not happened() and any(process.is_alive() for process in self.processes):
            time.sleep(0.001)
        return self

    def until_rank_0_ends(self):
        """Then end the others, as a launcher would."""
        self.processes[0].join()
        return self.signal(signal.SIGKILL)

    def signal(self, number, rank=slice(None)):
        for process in self.processes[rank]:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
        return self

    def statuses(self):
        for process in self.processes:
            process.join(200)
            process.kill()
        return [process.exitcode for process in self.processes]

    def output(self, rank=0):
        return Path(self._folder.name, str(rank)).read_text()

    def succeeds(self):
        assert not any(self.statuses()), self.output()
        return self.output()


@contextmanager
def trainer_for(world, overrides):
    """The ordinary trainer, as `hybrid3d train` builds it."""
    from hybrid3d.job.job import resolve
    from hybrid3d.job.lora import with_resumed_targets
    from hybrid3d.job.roles import read_model
    from hybrid3d.job.tower_choice import with_tower_for_data
    from hybrid3d.main_ppo import open_trainer

    config = with_tower_for_data(load_config(overrides), read_model)
    with open_trainer(resolve(with_resumed_targets(config), world.size), world) as trainer:
        yield trainer


def loop(trainer):
    from hybrid3d.fit import TrainingLoop

    return TrainingLoop(trainer.session, trainer.step)


# Tests reach the inside of a session only through these functions.


def engines(session):
    return session.parts.engines


def model(session, name="actor"):
    """The training engine of one of the session's models."""
    return (engines(session).trained | engines(session).frozen)[name]


def generation_engine(session):
    return engines(session).replicas.engine


def manager(session):
    return engines(session).manager


def set_loss_agg_mode(session, mode):
    learner = session.parts.learners["actor"]
    learner.settings = learner.settings.model_copy(update={"loss_agg_mode": mode})


def repeat_the_seeds(session):
    """Let the next generation draw the seeds that this step's first one drew."""
    session.parts.collector._draws = 0


def save_again(session):
    session.checkpoints.saved_step = None
    session.save()


def session_for(world, overrides, command="train"):
    """A session as a user's own program opens it."""
    from hybrid3d import Session
    from hybrid3d.config.programs import own_loop
    from hybrid3d.job.job import resolve

    config = load_config(overrides, program=own_loop(command))
    return Session.for_training(resolve(config, world.size), world)


def generate(engine, turns, temperature=1.0):
    """Run them to their ends on an engine that is awake, and return them."""
    with engine.generating(temperature, 0):
        for turn in turns:
            engine.submit(turn)
        while engine.unfinished:
            engine.step()
    return turns


def whole(batch, values):
    """A per-token tensor, as [..., tokens], from all ranks' parts of it."""
    runs = values.split(batch.responses.lengths.tolist(), -1)
    everyone = batch.world.gather({index: runs[index] for index in batch.own})
    found = {index: run for share in everyone for index, run in share.items()}
    return torch.cat([found[index] for index in range(len(batch))], -1)


def whole_routing(batch):
    """Each trajectory's routing, from the rank that owns it."""
    owned = batch.world.gather({index: batch.trajectories[index].routing for index in batch.own})
    return [owned[each.owner][index] for index, each in enumerate(batch.trajectories)]


def engine_for(world, overrides, name="actor"):
    """One model's engine, without vLLM; and the config."""
    from hybrid3d.job.job import resolve
    from hybrid3d.training.engine import MegatronEngine, TrainableEngine

    job = resolve(load_config(overrides), world.size)
    role, dtype = job.roles[name], world.dtype(job.config.model.dtype)
    config = with_resolved(job.config, {full("@model.dtype"): str(dtype).removeprefix("torch.")})
    kind = TrainableEngine if role.training else MegatronEngine
    return kind(role, dtype, world, job.fallbacks), config


def weight_pieces(engine):
    return [
        (region, parameter.data.view(-1)[at : at + region.size].cpu().clone())
        for parameter, param_shard in engine.param_shards.items()
        for region, at in param_shard.pieces
    ]


def record_gradients(engine):
    """A list that gets this rank's pieces of the reduced gradient before each optimizer step."""
    recorded, step = [], engine.step

    def recording_step(lr):
        recorded.append(
            [
                (region, parameter.main_grad.view(-1)[at : at + region.size].cpu().clone())
                for parameter, part, _ in engine.optimizer.state()
                for piece in engine.param_shards[parameter].pieces
                for region, at in piece.clip(part.start, part.stop)
            ]
        )
        return step(lr)

    engine.step = recording_step
    return recorded


def assemble(pieces_by_rank, like):
    """Whole tensors from all ranks' pieces. Copies of a piece must be equal, bit for bit."""
    whole = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    for region, values in (piece for pieces in pieces_by_rank for piece in pieces):
        matrix = whole[region.name].view(len(whole[region.name]), -1)
        part = matrix[region.top : region.bottom, region.left : region.right]
        values = values.view(part.shape).to(part.dtype)
        assert ((part == values) | part.isnan()).all(), f"copies of {region} differ"
        part.copy_(values)
    return whole


def just_fit(world, overrides):
    """Train. Returns what was logged."""
    logged = io.StringIO()
    logging.getLogger("hybrid3d").addHandler(logging.StreamHandler(logged))
    with trainer_for(world, overrides) as trainer:
        loop(trainer).fit()
    return logged.getvalue()


def fit(world, overrides):
    """Train. Returns each model's gradients and final weights, and the bytes that arrived."""
    import torch.distributed as dist

    from hybrid3d.ppo import trainer as step

    advantages, add_advantages = [], step.add_advantages

    def recording(batch, *arguments):
        add_advantages(batch, *arguments)
        advantages.append(whole(batch, batch.tokens.advantages))

    step.add_advantages = recording
    with trainer_for(world, overrides) as trainer:
        trained = engines(trainer.session).trained
        gradients = {name: record_gradients(engine) for name, engine in trained.items()}
        loop(trainer).fit()

        arrived, receive = [], dist.ProcessGroup.recv

        def counting_receive(group, tensors, *rest):
            arrived.extend(tensor.nbytes for tensor in tensors)
            return receive(group, tensors, *rest)

        dist.ProcessGroup.recv = counting_receive
        with manager(trainer.session):
            pass
        with trained["actor"]._weights_on_device(changed=False):
            weights = weight_pieces(trained["actor"])
        return {
            "gradients": gradients,
            "weights": weights,
            "advantages": advantages,
            "bytes_received": sum(arrived),
        }


def before(owner, name, action):
    """From now on, `action` gets the arguments of `owner.name` first."""
    original = getattr(owner, name)

    def patched(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, patched)
