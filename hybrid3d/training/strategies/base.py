"""The interface that the training engine expects of a data-parallel strategy."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from hybrid3d.job.role import Role
from hybrid3d.models.pieces import ParamShard
from hybrid3d.parallel_state.world import World
from hybrid3d.training.layers.model import PackedModel
from hybrid3d.training.strategies.optimizer import Optimizer


class DataParallelStrategy(ABC):
    """Spreads a model's weights, gradients and optimizer state over its data-parallel ranks.

    Creating a strategy builds this rank's pipeline stages, but does not load their weights.
    """

    stages: list[PackedModel]
    wrapped: list[Any]  # These are the stages in the form that Megatron's pipeline schedule runs.
    # The keys are this rank's weights. The gradient of each is its `main_grad` attribute.
    param_shards: dict[Tensor, ParamShard]
    owners: list[Tensor]  # These tensors own the weights' memory.

    def __init__(self, role: Role, config: Any, world: World) -> None:
        self.role, self.world = role, world

    @abstractmethod
    def make_optimizer(self) -> Optimizer:
        """Build the optimizer. The weights must already be loaded."""

    @abstractmethod
    def gradients(self) -> AbstractContextManager[None]:
        """Allocate the gradient buffers on entry, and free them on exit."""

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def finish_pass(self, backward: bool) -> None:
        """Run after the last micro-batch. After a backward pass, this reduces the gradients."""

    @abstractmethod
    def finish_param_sync(self) -> None:
        """Complete any deferred all-gather of updated weights."""

    @abstractmethod
    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        """List the parameters inside each tensor of `owners`, with their offsets in elements."""

    def can_repeat_a_pass(self) -> bool:
        """Say whether a pass that fails on one rank can be retried without a restart.

        That is so only if no collective runs before `finish_pass`.
        """
        return False

    def side_stream_bytes(self) -> int:
        """Return the bytes that training allocates on side streams, which vLLM cannot share."""
        return 0

    def contiguous_bytes(self) -> int:
        """Return the bytes of contiguous memory that an update needs."""
        return 0

    def is_first_copy(self, param_shard: ParamShard) -> bool:
        """Return whether this is the lowest of the ranks that update copies of this shard."""
        tied = self.role.model.tied and param_shard.name == "output_layer.weight"
        return not (tied or (param_shard.replicated and self.role.layout.tp_rank(self.world.rank)))
