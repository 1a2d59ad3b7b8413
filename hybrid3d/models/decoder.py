"""A model's sizes, and the table of tensors that the Llama-like families share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# How tensor parallelism cuts a weight: not at all; each part by rows; by columns; by attention
# head; or by rows of a padded vocabulary.
Split = Literal["none", "rows", "columns", "heads", "vocabulary"]
Head = Literal["tokens", "scalar"]  # a language model, or a critic or reward model


class Weight(NamedTuple):
    """One parameter of both engines, and the Hugging Face tensors fused in it."""

    megatron: str
    vllm: str
    split: Split
    parts: dict[str, tuple[int, ...]]
    experts: int = 0  # if it stacks that many experts, each with an equal run of the parts


class Mixture(NamedTuple):
    """Experts in the place of every layer's MLP; `Architecture.ffn` is then one expert's width."""

    experts: int
    per_token: int
    normalise: bool  # the chosen experts' weights are scaled to a sum of 1


@dataclass(frozen=True)
class Family:
    causal_class: str  # its name in transformers and in vLLM
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False
    own_head_dim: bool = True  # False: vLLM takes hidden / heads, whatever the config says
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers', for keys left out


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    norm_eps: float
    max_positions: int
    head: Head = "tokens"
    mixture: Mixture | None = None

    def embedding(self) -> Weight:
        name = "model.embed_tokens.weight"
        return _single("embedding.word_embeddings.weight", name, "vocabulary", *self._table)

    def layer(self, index: int) -> Iterator[Weight]:
        hidden, ffn = self.hidden, self.ffn
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        own, hf = f"decoder.layers.{index}.", f"model.layers.{index}."

        def single(megatron: str, name: str, split: Split, *shape: int) -> Weight:
            return _single(f"{own}{megatron}.weight", f"{hf}{name}.weight", split, *shape)

        def qkv(kind: str, *columns: int) -> Weight:
            rows = {"q": q, "k": kv, "v": kv}
            parts = {f"{hf}self_attn.{x}_proj.{kind}": (rows[x], *columns) for x in rows}
            fused = f"{own}self_attention.linear_qkv.{kind}", f"{hf}self_attn.qkv_proj.{kind}"
            return Weight(*fused, "heads", parts)

        yield single("input_layernorm", "input_layernorm", "none", hidden)
        yield qkv("weight", hidden)
        if self.family.qkv_bias:
            yield qkv("bias")
        if self.family.qk_norm:
            yield single("self_attention.q_layernorm", "self_attn.q_norm", "none", self.head_dim)
            yield single("self_attention.k_layernorm", "self_attn.k_norm", "none", self.head_dim)
        yield single("self_attention.linear_proj", "self_attn.o_proj", "columns", hidden, q)
        yield single("pre_mlp_layernorm", "post_attention_layernorm", "none", hidden)
        if self.mixture:
            yield single("mlp.router", "mlp.gate", "none", self.mixture.experts, hidden)
            yield from self._experts(f"{own}mlp.experts", f"{hf}mlp.experts", self.mixture.experts)
            return
        yield Weight(
            f"{own}mlp.linear_fc1.weight",
            f"{hf}mlp.gate_up_proj.weight",
            "rows",
            {f"{hf}mlp.{x}_proj.weight": (ffn, hidden) for x in ("gate", "up")},
        )
        yield single("mlp.linear_fc2", "mlp.down_proj", "columns", hidden, ffn)

    def _experts(self, own: str, hf: str, count: int) -> Iterator[Weight]:
        each, shape = range(count), (self.ffn, self.hidden)
        first = {f"{hf}.{e}.{x}_proj.weight": shape for e in each for x in ("gate", "up")}
        second = {f"{hf}.{e}.down_proj.weight": shape[::-1] for e in each}
        fused = f"{hf}.routed_experts"
        yield Weight(f"{own}.gate_and_up", f"{fused}.w13_weight", "rows", dict(first), count)
        yield Weight(f"{own}.down", f"{fused}.w2_weight", "columns", dict(second), count)

    def output(self) -> Iterator[Weight]:
        """The last norm and the head. A tied head is the embedding, and is not listed."""
        yield _single("decoder.final_layernorm.weight", "model.norm.weight", "none", self.hidden)
        if self.head == "scalar":
            yield _single("output_layer.weight", "score.weight", "none", 1, self.hidden)
            yield _single("output_layer.bias", "score.bias", "none", 1)
        elif not self.tied:
            yield _single("output_layer.weight", "lm_head.weight", "vocabulary", *self._table)

    def weights(self) -> Iterator[Weight]:
        yield self.embedding()
        for index in range(self.layers):
            yield from self.layer(index)
        yield from self.output()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every Hugging Face tensor of the model."""
        return {name: shape for weight in self.weights() for name, shape in weight.parts.items()}

    def training_flops(self, rows: int, outputs: int, squares: int) -> int:
        """A forward and a backward pass: `rows` tokens through the layers, and `outputs` through
        a vocabulary-sized matrix. `squares` is the sum of the sequences' squared lengths."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        ffn = self.ffn * (self.mixture.per_token if self.mixture else 1)
        layer = self.hidden * (3 * ffn + 2 * q + 2 * kv) * rows + q * squares
        return 6 * (self.layers * layer + self.hidden * self.vocabulary * outputs)

    @property
    def _table(self) -> tuple[int, int]:
        return self.vocabulary, self.hidden


def _single(megatron: str, name: str, split: Split, *shape: int) -> Weight:
    return Weight(megatron, name, split, {name: shape})
