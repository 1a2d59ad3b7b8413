"""Describes a decoder layer as a token mixer, an MLP and their norms.

The rest of hybrid3d asks these parts for their weights, cache size and FLOPs, so a new kind of
mixer or MLP is one more subclass. All sizes count elements, not bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from hybrid3d.models.rope import RopeConfig
from hybrid3d.models.weights import ModulePath, Shape, Weight


class Sublayer(ABC):
    """The interface by which an attention module, MLP or norm gives its weights and costs."""

    @abstractmethod
    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        """Yield the trained parameters of this sublayer, named as the module at `path`."""

    @abstractmethod
    def saved_per_token(self, hidden_size: int) -> int:
        """Estimate the activations per token kept for the backward pass, over all TP ranks."""

    def flops_per_token(self, hidden_size: int) -> int:
        """Count the forward FLOPs of multiplying one token by this sublayer's weight matrices."""
        weights = self.weights(ModulePath("", ""), hidden_size)
        return 2 * sum(weight.size for weight in weights if weight.is_matrix)


class Mixer(Sublayer):
    """Describes the sublayer that passes information between tokens, such as attention."""

    num_attention_heads: int
    rope: RopeConfig | None
    sliding_window: int | None = None  # the tokens that a query sees, its own included
    hf_name = "self_attn"
    needs_sequence_parallel = False  # under TP

    @abstractmethod
    def mixing_flops(self, tokens: int, squared_lengths: int) -> int:
        """Count the forward FLOPs of passing information between a batch's tokens."""

    @abstractmethod
    def cached_per_token(self, tp: int) -> int:
        """Count the elements that one token adds to the KV cache of each of `tp` ranks."""

    @abstractmethod
    def exchanged_per_token(self, ranks: int) -> int:
        """Count the inputs and outputs per token that CP trades, with the heads over `ranks`."""

    def state_bytes(self, tp: int, item_bytes: int) -> int:
        """Count the bytes of one sequence's recurrent state in vLLM, on each of `tp` ranks."""
        return 0

    def prefill_workspace(self, tp: int) -> int:
        """Estimate the elements of scratch memory that vLLM's prefill needs on each rank."""
        return 0

    def why_not_divisible(self, tp: int, generation: bool) -> str | None:
        """Return why a TP size that divides the attention heads still cannot be used, or None."""
        return None


class MLP(Sublayer):
    """Describes the sublayer that transforms each token alone: a dense MLP, or experts."""

    needs_sequence_parallel = False  # under TP

    @property
    @abstractmethod
    def dense_size(self) -> int:
        """Return the intermediate size of the part that every token goes through, or 0."""

    def routed_per_token(self, hidden_size: int) -> int:
        """Estimate the activations that vLLM allocates to send one token through its experts."""
        return 0

    def constants(self, path: ModulePath) -> dict[str, Shape]:
        """Return the names and shapes of the tensors that are loaded but never trained."""
        return {}


@dataclass(frozen=True)
class NormConfig(Sublayer):
    """Describes an RMSNorm over the hidden states."""

    eps: float
    zero_centered: bool = False  # it multiplies by 1 + weight

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        name = f"{path.hf}.weight"
        yield Weight(f"{path.megatron}.weight", name, "none", {name: (hidden_size,)})

    def saved_per_token(self, hidden_size: int) -> int:
        return 2 * hidden_size  # its input and its output


@dataclass(frozen=True)
class LayerSpec:
    """Describes one decoder layer without its index, so that layers of one shape compare equal."""

    input_norm: NormConfig | None
    mixer: Mixer
    pre_mlp_norm: NormConfig | None
    mlp: MLP
    post_norm: NormConfig | None = None  # one each on the outputs of the mixer and of the MLP

    @property
    def pre_mlp_norm_name(self) -> str:
        """The name that Hugging Face gives to the norm before the MLP."""
        return "pre_feedforward_layernorm" if self.post_norm else "post_attention_layernorm"

    def _sublayers(self, index: int = 0) -> Iterator[tuple[Sublayer, ModulePath]]:
        path = layer_path(index)
        sublayers = (
            (self.input_norm, path.child("input_layernorm")),
            (self.mixer, path.child("self_attention", self.mixer.hf_name)),
            (self.post_norm, path.child("post_attention_layernorm")),
            (self.pre_mlp_norm, path.child("pre_mlp_layernorm", self.pre_mlp_norm_name)),
            (self.mlp, mlp_path(index)),
            (self.post_norm, path.child("post_mlp_layernorm", "post_feedforward_layernorm")),
        )
        return ((sublayer, path) for sublayer, path in sublayers if sublayer)

    def weights(self, index: int, hidden_size: int) -> Iterator[Weight]:
        """Yield the layer's trained parameters, named as those of the model's layer `index`."""
        for sublayer, path in self._sublayers(index):
            yield from sublayer.weights(path, hidden_size)

    def saved_per_token(self, hidden_size: int) -> int:
        """Estimate the activations per token that the whole layer keeps for its backward pass."""
        return sum(sublayer.saved_per_token(hidden_size) for sublayer, _ in self._sublayers())

    def flops_per_token(self, hidden_size: int) -> int:
        """Count the forward FLOPs of multiplying one token by the layer's weight matrices."""
        return sum(sublayer.flops_per_token(hidden_size) for sublayer, _ in self._sublayers())


def layer_path(index: int) -> ModulePath:
    """Return the module names that Megatron and Hugging Face give to a decoder layer."""
    return ModulePath(f"decoder.layers.{index}", f"model.layers.{index}")


def mlp_path(index: int) -> ModulePath:
    """Return the module names that Megatron and Hugging Face give to a decoder layer's MLP."""
    return layer_path(index).child("mlp")
