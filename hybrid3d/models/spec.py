"""Describes a whole model as an embedding, a sequence of decoder layers and an output head."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from hybrid3d.models.layer import LayerSpec, NormConfig, mlp_path
from hybrid3d.models.lora import LoraConfig
from hybrid3d.models.mlp import ROUTING_BIAS, MoEConfig
from hybrid3d.models.rope import with_attention_factor
from hybrid3d.models.vision import VisionSpec
from hybrid3d.models.weights import ModulePath, Shape, TPSplit, Weight

# A language model gives "tokens". A critic or a frozen reward model gives a "scalar". A reward
# model in training has a "reward" head, which lacks the bias, as transformers' classifiers do.
Head = Literal["tokens", "scalar", "reward"]
SCORE = "score.weight"
NOT_FOR_VLLM = "quantization_config", "auto_map"


@dataclass(frozen=True, eq=False)
class Family:
    """Says how vLLM runs the models of one Hugging Face `model_type`, and how files hold them."""

    causal_class: str  # the text model's class, in transformers and in vLLM
    for_vllm: dict[str, Any] = field(default_factory=dict)  # config values, to match the trainer
    vllm_names: dict[str, str] = field(default_factory=dict)  # parts of names that vLLM replaces
    repeats_kv_heads: bool = True  # vLLM can run it at a TP size above the number of KV heads
    # The files have each tensor of all experts in one: as [experts, out, in], or transposed.
    stacked_experts: Literal["stacked", "transposed"] | None = None
    untrained: tuple[str, ...] = ()  # prefixes of the tensors that pass through to an export
    made_for_images: bool = False  # Its tower is loaded even if no data file has an image.
    text_module: str = "language_model"  # the text model's name in a multimodal class

    def vllm_name(self, name: str) -> str:
        """Return what vLLM calls the parameter that most families have under this name."""
        for usual, own in self.vllm_names.items():
            name = name.replace(usual, own)
        return name


@dataclass(frozen=True)
class ModelSpec:
    """Describes a model's architecture, from which its weights, KV cache and FLOPs all follow."""

    family: Family
    # Left out of the hash, which the planner's caches take many times for each candidate layout.
    layers: tuple[LayerSpec, ...] = field(hash=False)
    final_norm: NormConfig
    hidden_size: int
    vocab_size: int
    tied: bool  # the output head shares the embedding's weight
    max_positions: int
    embedding_scale: float = 1.0
    head: Head = "tokens"
    lora: LoraConfig | None = None  # With it, only the adapters are trained.
    fp8_block: tuple[int, int] | None = None  # the block of a stored FP8 weight that has one scale
    prediction_layers: int = 0  # multi-token-prediction layers in the files, which are not loaded
    # What the files of a multimodal model have in place of the prefixes of the text model's names.
    nested_names: tuple[tuple[str, str], ...] = ()
    vision: VisionSpec | None = None
    loads_tower: bool = False  # Without this, the tower's tensors only pass through to an export.
    # All of config.json, with the user's overrides, and the text model's part as it was read.
    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    text_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def base(self) -> "ModelSpec":
        """Return the model without its adapters."""
        return replace(self, lora=None) if self.lora else self

    @property
    def tower(self) -> VisionSpec | None:
        """The vision tower, if it is among the model's weights."""
        return self.vision if self.loads_tower else None

    def with_tower(self, loaded: bool = True) -> "ModelSpec":
        """Return the model with any vision tower among its weights, or else without it."""
        loaded = loaded and self.vision is not None
        return self if loaded == self.loads_tower else replace(self, loads_tower=loaded)

    @cached_property
    def first_equal_layer(self) -> tuple[int, ...]:
        """Give, for each layer, the index of the model's first layer that is equal to it."""
        first: dict[LayerSpec, int] = {}
        return tuple(first.setdefault(layer, index) for index, layer in enumerate(self.layers))

    @cached_property
    def layer_counts(self) -> dict[LayerSpec, int]:
        """Map each distinct layer to the number of times that the model has it."""
        return dict(Counter(self.layers))

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        """List the indices of the layers whose MLP is a mixture of experts."""
        return tuple(i for i, layer in enumerate(self.layers) if isinstance(layer.mlp, MoEConfig))

    @cached_property
    def moe(self) -> MoEConfig | None:
        """Return the MoE settings that all expert layers share, or None for a dense model."""
        found = {layer.mlp for layer in self.layer_counts if isinstance(layer.mlp, MoEConfig)}
        if len(found) > 1:
            raise NotImplementedError("Megatron needs the same experts in every MoE layer")
        return next(iter(found), None)

    @cached_property
    def recurrent(self) -> bool:
        """Tell whether some layers have a recurrent state in place of a KV cache."""
        return any(layer.mixer.state_bytes(1, 1) for layer in self.layer_counts)

    def vllm_config(self) -> dict[str, Any]:
        """Return a config.json from which vLLM builds the text model that the trainer computes."""
        config = self.text_config | self.family.for_vllm
        config = {name: value for name, value in config.items() if name not in NOT_FOR_VLLM}
        if not any(layer.mixer.sliding_window for layer in self.layer_counts):
            config["sliding_window"] = None  # vLLM would apply it, whatever the layers' types.
        for name in config.keys() & {"rope_scaling", "rope_parameters"}:
            config[name] = with_attention_factor(config[name])
        config["model_max_length"] = (
            self.max_positions
        )  # vLLM would not extend it by YaRN's factor.
        if self.tower and self.tower.bidirectional:
            config["is_mm_prefix_lm"] = True
        # Each request names its own stop tokens.
        return config | {"architectures": [self.family.causal_class], "eos_token_id": None}

    def embedding(self) -> Weight:
        """Describe the weight of the input embedding."""
        names = "embedding.word_embeddings.weight", "model.embed_tokens.weight"
        return _unfused(*names, "vocabulary", self.vocab_size, self.hidden_size)

    def layer_weights(self, index: int) -> Iterator[Weight]:
        """Yield the parameters of the decoder layer with this index, and any adapters of theirs."""
        return self._with_adapters(self.layers[index].weights(index, self.hidden_size))

    def tower_weights(self) -> Iterator[Weight]:
        """Yield the parameters of the vision tower, if it is loaded, and any adapters of theirs."""
        return self._with_adapters(self.tower.weights() if self.tower else ())

    def _with_adapters(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        for weight in weights:
            yield weight
            yield from self.lora.adapters(weight) if self.lora else ()

    def output(self) -> Iterator[Weight]:
        """Yield the final norm's weight, and the head's unless it is the tied embedding."""
        hidden_size, head = self.hidden_size, "output_layer.weight"
        norm = ModulePath("decoder.final_layernorm", "model.norm")
        yield from self.final_norm.weights(norm, hidden_size)
        if self.head != "tokens":
            yield _unfused(head, SCORE, "none", 1, hidden_size)
            if self.head == "scalar":
                yield _unfused("output_layer.bias", "score.bias", "none", 1)
        elif not self.tied:
            yield _unfused(head, "lm_head.weight", "vocabulary", self.vocab_size, hidden_size)

    def weights(self) -> Iterator[Weight]:
        """Yield every parameter of the model, from the embedding to the head."""
        yield self.embedding()
        yield from self.tower_weights()
        for index in range(self.num_layers):
            yield from self.layer_weights(index)
        yield from self.output()

    def constants(self) -> dict[str, Shape]:
        """Return the shapes of the small fp32 tensors that every rank holds and none trains."""
        return {
            name: shape
            for index, layer in enumerate(self.layers)
            for name, shape in layer.mlp.constants(mlp_path(index)).items()
        }

    def shapes(self) -> dict[str, Shape]:
        """Return the name and shape of every tensor in the model's Hugging Face files."""
        weights = {name: shape for weight in self.weights() for name, shape in weight.parts.items()}
        return weights | self.constants()

    def cached_per_token(self, tp: int) -> int:
        """Count the elements that a token adds to one rank's KV cache, over all layers."""
        return sum(n * layer.mixer.cached_per_token(tp) for layer, n in self.layer_counts.items())

    @cached_property
    def saved_per_token(self) -> tuple[int, ...]:
        """Estimate, for each layer, the activations per token that its backward pass needs."""
        return tuple(layer.saved_per_token(self.hidden_size) for layer in self.layers)

    def training_flops(self, tokens: int, outputs: int, squared_lengths: int) -> int:
        """Count the FLOPs of a forward and a backward pass over a batch.

        `tokens` positions go through the layers, and `outputs` through a vocabulary-sized matrix.
        `squared_lengths` is the sum of the sequences' squared lengths, which attention scales with.
        """
        counts = self.layer_counts.items()
        mixing = sum(n * layer.mixer.mixing_flops(tokens, squared_lengths) for layer, n in counts)
        head = 2 * self.vocab_size * self.hidden_size * outputs
        return 3 * (self._flops_per_token * tokens + mixing + head)

    def update_flops(self, tokens: int, outputs: int, squared_lengths: int) -> int:
        """Count as `training_flops` does, but without the gradients of what LoRA freezes."""
        frozen = self._flops_per_token * tokens + 2 * self.vocab_size * self.hidden_size * outputs
        return self.training_flops(tokens, outputs, squared_lengths) - frozen * bool(self.lora)

    @property
    def weights_per_token(self) -> int:
        """The number of weights that one token is multiplied by."""
        return self._flops_per_token // 2 + self.vocab_size * self.hidden_size

    @cached_property
    def _flops_per_token(self) -> int:
        counts = self.layer_counts.items()
        return sum(n * layer.flops_per_token(self.hidden_size) for layer, n in counts)


def routing_bias(layer: int) -> str:
    """Return the Hugging Face name of the bias that a layer's router adds to rank its experts."""
    return f"{mlp_path(layer).hf}.{ROUTING_BIAS}"


def _unfused(megatron: str, hf: str, split: TPSplit, *shape: int) -> Weight:
    return Weight(megatron, hf, split, {hf: shape})
