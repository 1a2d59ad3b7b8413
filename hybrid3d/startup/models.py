"""Loading a job's models into megatron-core.

Import this only after `prepare_libraries`. Unlike `startup.engines`, it does not import vLLM.
"""

from typing import TYPE_CHECKING, NamedTuple

from hybrid3d.job.job import Job
from hybrid3d.parallel_state.world import World
from hybrid3d.reshard.manager import MegatronVLLMShardingManager
from hybrid3d.training.engine import MegatronEngine, TrainableEngine

if TYPE_CHECKING:
    from hybrid3d.rollout.replicas import Replicas


class Engines(NamedTuple):
    """The models of a job, by role, and the replicas that generate."""

    trained: dict[str, TrainableEngine]
    frozen: dict[str, MegatronEngine]
    replicas: "Replicas | None" = None  # None in SFT
    manager: MegatronVLLMShardingManager | None = None  # None unless the job trains and generates


def load_models(job: Job, world: World) -> Engines:
    """Load the model of every role. A collective."""
    common = world.dtype(job.config.model.dtype), world, job.fallbacks
    trained = {n: TrainableEngine(r, *common) for n, r in job.roles.items() if r.training}
    frozen = {n: MegatronEngine(r, *common) for n, r in job.roles.items() if not r.training}
    return Engines(trained, frozen)
