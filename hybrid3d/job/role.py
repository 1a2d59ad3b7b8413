"""Everything that one model's engine needs to know, resolved from the config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hybrid3d.config.schema import Fsdp, Parallel, Trained
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.layout import Layout

LOGIT_ROWS = 8192  # whose logits are held at once, under `chunk_logits`
OFFLOAD_WINDOW = 2**30  # bytes of activations on their way, in either direction


class Budget(NamedTuple):
    """The size of a micro-batch: `sequences` if that is set, else at most `tokens`."""

    tokens: int
    sequences: int | None = None

    def scaled(self, factor: float) -> "Budget":
        sequences = self.sequences and max(1, int(self.sequences * factor))
        return Budget(max(1, int(self.tokens * factor)), sequences)

    def __str__(self) -> str:
        return f"{self.sequences} sequences" if self.sequences else f"{self.tokens} tokens"


@dataclass(frozen=True)
class Role:
    name: str  # actor, ref, critic or reward_model
    folder: Path
    model: ModelSpec
    layout: Layout
    parallel: Parallel
    forward_budget: Budget
    share_prompts: bool = True
    temperature: float = 1.0
    chunk_logits: bool = True
    transformer_engine: bool = False
    fp8: bool = False
    strategy: str = "megatron"
    fsdp: Fsdp = field(default_factory=Fsdp)
    # The rest is for a model that is trained.
    training: Trained | None = None
    update_budget: Budget | None = None
    recompute: bool = False
    replay_routing: bool = False
    offload_activations: bool = False

    @property
    def offloaded(self) -> bool:
        """Whether the weights wait in host memory. Megatron's actor cannot: vLLM runs on them."""
        if self.strategy == "fsdp2":
            return self.parallel.param_offload or self.fsdp.offload_policy
        return self.parallel.param_offload and self.name != "actor"

    @property
    def optimizer_offloaded(self) -> bool:
        """Whether the optimizer's state waits in host memory between updates."""
        by_policy = self.strategy == "fsdp2" and self.fsdp.offload_policy
        return bool(self.training and (self.training.megatron.optimizer_offload or by_policy))

    @property
    def optional_tensors(self) -> list[str]:
        """Those that start at zero if the files lack them: a new critic's head, a head's bias."""
        return ["score.weight", "score.bias"] if self.training else ["score.bias"]
