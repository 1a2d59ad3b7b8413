"""Running a test's function on real ranks."""

import faulthandler
import io
import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
from contextlib import closing, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import torch

from hybrid3d.config import load_config
from hybrid3d.parallel_state.environment import RENDEZVOUS, Place, prepare_environment

multiprocessing.set_forkserver_preload(["preload"])
# Python 3.11's fork server does not inherit sys.path.
paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _main(rank, size, folder, gpu, function, arguments):
    from hybrid3d.monitor.console import send_logs_to_console
    from hybrid3d.parallel_state.world import join
    from hybrid3d.rank import import_libraries

    status = 1
    faulthandler.dump_traceback_later(int(os.environ.get("RANK_TIME_LIMIT", 600)), exit=True)
    try:
        place = Place(rank, size, rank, size)
        os.environ[RENDEZVOUS] = f"file://{folder}/meeting"
        prepare_environment(place)
        if gpu:
            import_libraries(on_gpu=True)
        send_logs_to_console(rank)
        world = join(place, timeout_s=300)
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


@contextmanager
def trainer_for(world, overrides):
    """The ordinary trainer, as `hybrid3d train` builds it."""
    from hybrid3d.main_ppo import build
    from hybrid3d.planner.job import resolve
    from hybrid3d.rewards.pool import RewardPool

    job = resolve(load_config(overrides), world.size)
    with closing(RewardPool(job.config, world.local_size)) as rewards:
        yield build(job, world, rewards)


def engine_for(world, overrides, name="actor"):
    """One model's engine, without vLLM; and the config."""
    from hybrid3d.planner.job import resolve
    from hybrid3d.training.engine import MegatronEngine, TrainableEngine

    job = resolve(load_config(overrides), world.size)
    role, dtype = job.roles[name], world.dtype(job.config.model.dtype)
    job.config.model.dtype = str(dtype).removeprefix("torch.")
    return (TrainableEngine if role.training else MegatronEngine)(role, dtype, world), job.config


def weight_pieces(engine):
    return [
        (region, parameter.data.view(-1)[at : at + region.size].cpu().clone())
        for parameter, slot in engine.slots.items()
        for region, at in slot.pieces
    ]


def record_gradients(engine):
    """A list that gets this rank's pieces of the reduced gradient before each optimizer step."""
    recorded, step = [], engine.step

    def recording_step(lr):
        recorded.append(
            [
                (region, parameter.main_grad.view(-1)[at : at + region.size].cpu().clone())
                for parameter, part, _ in engine.optimizer.state()
                for piece in engine.slots[parameter].pieces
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
        trainer.fit()
    return logged.getvalue()


def fit(world, overrides):
    """Train. Returns each model's gradients and final weights, and the bytes that arrived."""
    import torch.distributed as dist

    with trainer_for(world, overrides) as trainer:
        engines = {x.engine.role.name: x.engine for x in (trainer.actor, trainer.critic) if x}
        gradients = {name: record_gradients(engine) for name, engine in engines.items()}
        advantages, estimator = [], trainer._estimator

        def recording_estimator(*arguments):
            advantages.append(estimator(*arguments))
            return advantages[-1]

        trainer._estimator = recording_estimator
        trainer.fit()

        arrived, receive = [], dist.ProcessGroup.recv

        def counting_receive(group, tensors, *rest):
            arrived.extend(tensor.nbytes for tensor in tensors)
            return receive(group, tensors, *rest)

        dist.ProcessGroup.recv = counting_receive
        with trainer.sampler.switch:
            pass
        with trainer.actor.engine._weights_on_device(changed=False):
            weights = weight_pieces(trainer.actor.engine)
        return {
            "gradients": gradients,
            "weights": weights,
            "advantages": [pair[0] for pair in advantages],
            "bytes_received": sum(arrived),
        }
