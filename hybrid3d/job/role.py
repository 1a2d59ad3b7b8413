"""Defines `Role`, which tells a training engine all that it needs to know about its model."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hybrid3d.config.schema import Fsdp, Parallel, Trained
from hybrid3d.models.lora import is_adapter
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import is_tower
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.vision.processor import ProcessorSettings

LOGIT_ROWS = 8192  # the most tokens whose logits are held at once, under `chunk_logits` without CP
OFFLOAD_WINDOW = 2**30  # the most bytes of activations in flight to or from host memory


class Budget(NamedTuple):
    """Limits a micro-batch to a number of `sequences` if that is set, or else of `tokens`."""

    tokens: int
    sequences: int | None = None

    def scaled(self, factor: float) -> "Budget":
        """Return this budget with both limits multiplied by `factor`, but no lower than 1."""
        sequences = self.sequences and max(1, int(self.sequences * factor))
        return Budget(max(1, int(self.tokens * factor)), sequences)

    def __str__(self) -> str:
        return f"{self.sequences} sequences" if self.sequences else f"{self.tokens} tokens"


class AdapterInit(NamedTuple):
    """Says how LoRA adapters begin: from a PEFT folder, or else with a random A and a B of zero."""

    folder: Path | None = None
    xavier: bool = False  # A is normal with Xavier's variance, and not uniform as in PEFT
    seed: int = 0


class TopK(NamedTuple):
    """Asks a model for its `k` likeliest tokens, among the first `vocab_size` ids."""

    k: int = 0
    vocab_size: int = 0


@dataclass(frozen=True)
class Role:
    """Describes one of a job's models, with its parallel layout and how it is run or trained."""

    name: str  # actor, ref, critic, reward_model or teacher
    folder: Path
    model: ModelSpec
    layout: Layout
    parallel: Parallel
    forward_budget: Budget  # for passes without gradients
    share_prompts: bool = True  # a group's prompt is computed once for all of its responses
    temperature: float = 1.0
    chunk_logits: bool = True
    transformer_engine: bool = False
    fp8: bool = False
    strategy: str = "megatron"
    fsdp: Fsdp = field(default_factory=Fsdp)
    top_k: TopK = field(default_factory=TopK)
    processor: ProcessorSettings | None = None  # if the model's vision tower is loaded
    # The rest is for a model that is trained.
    adapter_init: AdapterInit = field(default_factory=AdapterInit)
    training: Trained | None = None
    update_budget: Budget | None = None
    recompute: bool = False
    replay_routing: bool = False
    sum_pi_squared: bool = (
        False  # Passes without gradients also give the sum of squared probabilities.
    )
    offload_activations: bool = False

    def trains(self, parameter: str) -> bool:
        """Tell whether the parameter of this name is updated. A reward's head always is."""
        if not self.training or (is_tower(parameter) and self.training.freeze_vision_tower):
            return False
        is_reward_head = self.model.head == "reward" and parameter == "output_layer.weight"
        return not self.model.lora or is_adapter(parameter) or is_reward_head

    @cached_property
    def trains_tower(self) -> bool:
        """Whether updates change the vision tower, itself or through its adapters."""
        if not self.training or self.training.freeze_vision_tower:
            return False
        return any(self.trains(weight.megatron) for weight in self.model.tower_weights())

    @property
    def saved_model(self) -> ModelSpec:
        """The model as checkpoints have it. A frozen tower only passes through them."""
        return self.model.with_tower(self.trains_tower)

    @property
    def cp_is_reduced(self) -> bool:
        """Return whether TP and PP have left too few ranks for the configured CP."""
        return self.layout.cp != self.parallel.context_parallel_size

    @property
    def logit_rows(self) -> int:
        """Return the most tokens whose logits a rank holds at once."""
        return LOGIT_ROWS // min(self.layout.cp, 8) if self.chunk_logits else 2**31

    @property
    def offloaded(self) -> bool:
        """Return whether the weights stay in host memory while the model is not running.

        A Megatron actor's never do, since vLLM generates from those same weights.
        """
        if self.strategy == "fsdp2":
            return self.parallel.param_offload or self.fsdp.offload_policy
        return self.parallel.param_offload and self.name != "actor"

    @property
    def optimizer_offloaded(self) -> bool:
        """Return whether the optimizer's state stays in host memory between updates."""
        by_policy = self.strategy == "fsdp2" and self.fsdp.offload_policy
        return bool(self.training and (self.training.megatron.optimizer_offload or by_policy))

    @property
    def optional_tensors(self) -> list[str]:
        """List the tensors that start at zero if the files lack them, like a new critic's head."""
        return ["score.weight", "score.bias"] if self.training else ["score.bias"]
