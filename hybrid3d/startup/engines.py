"""Starting vLLM, beside a job's models or alone.

Import this only after `prepare_libraries`, as it imports megatron-core and vLLM.
"""

from typing import Any

import torch

from hybrid3d import progress
from hybrid3d.job.job import Job
from hybrid3d.models.lora import is_adapter
from hybrid3d.models.pieces import Region
from hybrid3d.models.shards import generation_shards
from hybrid3d.models.tensor_files import TensorFiles
from hybrid3d.parallel_state.world import World
from hybrid3d.reshard.manager import MANAGERS
from hybrid3d.rollout.replicas import Replicas
from hybrid3d.rollout.vllm.engine import Engine
from hybrid3d.rollout.vllm.settings import Settings
from hybrid3d.startup.inputs import Inputs
from hybrid3d.startup.models import Engines, load_models
from hybrid3d.training.engine import MegatronEngine


def generation_engine(job: Job, world: World, stop_ids: list[int], decode: Any = None) -> Engine:
    """Check vLLM's settings, and return an engine that has yet to be started."""
    dtype = world.dtype(job.config.model.dtype)
    sizes = job.generation, job.max_sequences
    if job.fallbacks.counts["failed_collective"]:  # vLLM's own all-reduce may be what hung.
        world = world.without_peer_access()
    return Engine(Settings(job.config.rollout, job.actor, *sizes, stop_ids, dtype, world, decode))


def load_for_training(job: Job, world: World, inputs: Inputs) -> Engines:
    """Load every model, and start vLLM on the actor's own weights. A collective."""
    engine = generation_engine(job, world, inputs.chat.stop_ids, inputs.chat.tokenizer.decode)
    trained, frozen, *_ = load_models(job, world)
    gradient_bytes = max(each.contiguous_bytes() for each in trained.values())
    outside = max(each.bytes_outside_the_block() for each in (trained | frozen).values())
    # This comes last, because it sizes the KV cache by the memory that all else has left.
    manager = MANAGERS[job.actor.strategy](
        trained["actor"], engine, job.actor.model, job.generation, world, gradient_bytes, outside
    )
    return Engines(trained, frozen, Replicas(engine, manager, inputs.agents), manager)


def load_for_generation(
    job: Job, world: World, inputs: Inputs, files: TensorFiles, adapters: TensorFiles | None
) -> Engines:
    """Load the actor's weights directly in vLLM's layout, and start vLLM without a trainer.

    A reward model is loaded too, if the job has one. Every rank must call this.
    """
    engine = generation_engine(job, world, inputs.chat.stop_ids, inputs.chat.tokenizer.decode)
    dtype, model, frozen = engine.settings.dtype, job.actor.model, {}
    if role := job.roles.get("reward_model"):
        frozen[role.name] = MegatronEngine(role, dtype, world, job.fallbacks)
    weights = {}
    shards = list(generation_shards(model, job.generation.share(world.rank)))
    with progress.phase("loading the model", "tensors", len(shards)) as shown:
        for shard in shown.counting(shards):
            weights[shard.name] = torch.zeros(shard.shape, dtype=dtype, device=world.device)
            source = adapters if adapters and is_adapter(shard.name) else files
            for region, at in shard.pieces:
                if source is files or source.has(region):  # PEFT has no B for a module with no A.
                    source.read_into(region, weights[shard.name].view(-1)[at : at + region.size])
            world.watchdog.beat()
    for name, shape in model.constants().items():
        weights[name] = torch.empty(shape, device=world.device)
        files.read_into(Region.whole(name, shape), weights[name])
    engine.connect()
    reserved = sum(each.bytes_outside_the_block() for each in frozen.values())
    size = engine.cache_bytes(sum(weight.nbytes for weight in weights.values()), reserved)
    engine.start(weights, torch.empty(size, dtype=torch.uint8, device=world.device))
    return Engines({}, frozen, Replicas(engine, _NoSwitch(), inputs.agents))


class _NoSwitch:
    """Stands in for the sharding manager where nothing trains, and vLLM keeps its memory."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def take_metrics(self) -> dict[str, float]:
        return {}
