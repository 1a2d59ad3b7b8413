"""A model's sizes, and the table of its tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

# How tensor parallelism cuts a weight: not at all; each part by rows; by columns; by attention
# head; or by rows of a padded vocabulary.
Split = Literal["none", "rows", "columns", "heads", "vocabulary"]
Head = Literal["tokens", "scalar"]  # a language model, or a critic or reward model
Shape = tuple[int, ...]


class Weight(NamedTuple):
    """One parameter of both engines, and the Hugging Face tensors fused in it."""

    megatron: str
    vllm: str
    split: Split
    parts: dict[str, Shape]
    experts: int = 0  # if it stacks that many experts, each with an equal run of the parts

    @property
    def size(self) -> int:
        return sum(map(prod, self.parts.values()))


class Groups(NamedTuple):
    """DeepSeek's routing: sigmoid scores and a fixed bias pick groups, then experts within them."""

    total: int
    per_token: int
    scale: float  # multiplies the chosen experts' weights


class MoEConfig(NamedTuple):
    """Experts in the place of the MLP."""

    experts: int
    per_token: int
    width: int  # of one expert
    normalise: bool  # the chosen experts' weights are scaled to a sum of 1
    first_layer: int = 0  # those before it are dense
    shared_width: int = 0  # of an MLP that every token goes through
    groups: Groups | None = None  # None: the top of a softmax


class MLAConfig(NamedTuple):
    """Multi-head latent attention. A head's last `rope` columns alone are rotated."""

    query_rank: int | None
    kv_rank: int
    rope: int
    value: int  # a head's size in the values
    scale: float  # of the attention logits


@dataclass(frozen=True, eq=False)
class Family:
    causal_class: str  # its name in transformers and in vLLM
    qkv_bias: bool = False
    qk_norm: bool = False
    own_head_dim: bool = True  # False: vLLM takes hidden / heads, whatever the config says
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers', for keys left out
    fixed: dict[str, Any] = field(default_factory=dict)  # the only supported values of some keys
    for_vllm: dict[str, Any] = field(default_factory=dict)  # what it must be told to do the same


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    tied: bool
    norm_eps: float
    max_positions: int
    rope: tuple[Any, ...] = ()  # (name, value) of all that determines the RoPE function
    head: Head = "tokens"
    moe: MoEConfig | None = None
    latent: MLAConfig | None = None
    fp8_block: tuple[int, int] | None = None  # the files' weights that share one scale
    prediction_layers: int = 0  # in the files, for multi-token prediction; left out

    @property
    def expert_layers(self) -> range:
        return range(self.moe.first_layer if self.moe else self.layers, self.layers)

    @property
    def mlp_widths(self) -> list[int]:
        """Of the MLPs that TP splits: the dense layers', and the shared experts'."""
        shared = self.moe.shared_width if self.moe else 0
        return [self.ffn] * (len(self.expert_layers) < self.layers) + [shared] * (shared > 0)

    def cached_per_token(self, tp: int) -> int:
        """Elements of a rank's KV cache."""
        if self.latent:
            return self.layers * (self.latent.kv_rank + self.latent.rope)
        return self.layers * 2 * max(1, self.kv_heads // tp) * self.head_dim

    def embedding(self) -> Weight:
        name = "model.embed_tokens.weight"
        return _single("embedding.word_embeddings.weight", name, "vocabulary", *self._table)

    def layer(self, index: int) -> Iterator[Weight]:
        at, hidden = _Place(f"decoder.layers.{index}", f"model.layers.{index}"), self.hidden
        yield at.single("input_layernorm", "input_layernorm", "none", hidden)
        inside = at.within("self_attention", "self_attn")
        yield from self._latent(inside, self.latent) if self.latent else self._attention(inside)
        yield at.single("pre_mlp_layernorm", "post_attention_layernorm", "none", hidden)
        at = at.within("mlp")
        if not (moe := self.moe) or index < moe.first_layer:
            yield from self._mlp(at, self.ffn)
            return
        yield at.single("router", "gate", "none", moe.experts, hidden)
        yield from self._experts(at.within("experts"), moe)
        if moe.shared_width:
            yield from self._mlp(at.within("shared_experts"), moe.shared_width)

    def _attention(self, at: "_Place") -> Iterator[Weight]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        for kind, columns in [("weight", [self.hidden]), ("bias", [])][: 1 + self.family.qkv_bias]:
            rows = {"q": q, "k": kv, "v": kv}
            parts = {f"{at.hf}.{x}_proj.{kind}": (rows[x], *columns) for x in rows}
            yield Weight(f"{at.own}.linear_qkv.{kind}", f"{at.hf}.qkv_proj.{kind}", "heads", parts)
        if self.family.qk_norm:
            yield at.single("q_layernorm", "q_norm", "none", self.head_dim)
            yield at.single("k_layernorm", "k_norm", "none", self.head_dim)
        yield at.single("linear_proj", "o_proj", "columns", self.hidden, q)

    def _latent(self, at: "_Place", latent: MLAConfig) -> Iterator[Weight]:
        hidden, queries = self.hidden, self.heads * self.head_dim
        cached = latent.kv_rank + latent.rope
        if rank := latent.query_rank:
            parts = {"q_a_proj": (rank, hidden), "kv_a_proj_with_mqa": (cached, hidden)}
            yield at.fused("down", "fused_qkv_a_proj", "none", parts)
            yield at.single("q_norm", "q_a_layernorm", "none", rank)
            yield at.single("q_up", "q_b_proj", "rows", queries, rank)
        else:
            yield at.single("down", "kv_a_proj_with_mqa", "none", cached, hidden)
            yield at.single("q_up", "q_proj", "rows", queries, hidden)
        yield at.single("kv_norm", "kv_a_layernorm", "none", latent.kv_rank)
        rows = self.heads * (self.head_dim - latent.rope + latent.value)
        yield at.single("kv_up", "kv_b_proj", "rows", rows, latent.kv_rank)
        yield at.single("linear_proj", "o_proj", "columns", hidden, self.heads * latent.value)

    def _mlp(self, at: "_Place", width: int) -> Iterator[Weight]:
        parts = dict.fromkeys(["gate_proj", "up_proj"], (width, self.hidden))
        yield at.fused("linear_fc1", "gate_up_proj", "rows", parts)
        yield at.single("linear_fc2", "down_proj", "columns", self.hidden, width)

    def _experts(self, at: "_Place", moe: MoEConfig) -> Iterator[Weight]:
        count, shape = moe.experts, (moe.width, self.hidden)
        each = [f"{at.hf}.{expert}" for expert in range(count)]
        first = {f"{e}.{x}_proj.weight": shape for e in each for x in ("gate", "up")}
        second = {f"{e}.down_proj.weight": shape[::-1] for e in each}
        fused = f"{at.hf}.routed_experts"
        yield Weight(f"{at.own}.gate_and_up", f"{fused}.w13_weight", "rows", dict(first), count)
        yield Weight(f"{at.own}.down", f"{fused}.w2_weight", "columns", dict(second), count)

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

    def constants(self) -> dict[str, Shape]:
        """Small fp32 tensors that are never trained, and that every rank holds all of."""
        if not (self.moe and self.moe.groups):
            return {}
        return {routing_bias(index): (self.moe.experts,) for index in self.expert_layers}

    def shapes(self) -> dict[str, Shape]:
        """Every Hugging Face tensor of the model."""
        weights = {name: shape for weight in self.weights() for name, shape in weight.parts.items()}
        return weights | self.constants()

    @cached_property
    def active_weights(self) -> int:
        """The elements of all layers' matrices that one token is multiplied by."""
        chosen = self.moe.per_token if self.moe else 1
        return sum(
            weight.size // weight.experts * chosen if weight.experts else weight.size
            for index in range(self.layers)
            for weight in self.layer(index)
            if len(next(iter(weight.parts.values()))) == 2
        )

    def training_flops(self, rows: int, outputs: int, squares: int) -> int:
        """A forward and a backward pass: `rows` tokens through the layers, and `outputs` through
        a vocabulary-sized matrix. `squares` is the sum of the sequences' squared lengths."""
        value = self.latent.value if self.latent else self.head_dim
        attention = self.layers * self.heads * (self.head_dim + value) // 2 * squares
        return 6 * (self.active_weights * rows + attention + prod(self._table) * outputs)

    @property
    def _table(self) -> tuple[int, int]:
        return self.vocab_size, self.hidden


def routing_bias(layer: int) -> str:
    return f"model.layers.{layer}.mlp.gate.e_score_correction_bias"


class _Place(NamedTuple):
    """A module's name in Megatron, and in transformers and vLLM."""

    own: str
    hf: str

    def within(self, own: str, hf: str | None = None) -> "_Place":
        return _Place(f"{self.own}.{own}", f"{self.hf}.{hf or own}")

    def single(self, own: str, hf: str, split: Split, *shape: int) -> Weight:
        return self.fused(own, hf, split, {hf: shape})

    def fused(self, own: str, vllm: str, split: Split, parts: Mapping[str, Shape]) -> Weight:
        named = {f"{self.hf}.{name}.weight": shape for name, shape in parts.items()}
        return Weight(f"{self.own}.{own}.weight", f"{self.hf}.{vllm}.weight", split, named)


def _single(megatron: str, name: str, split: Split, *shape: int) -> Weight:
    return Weight(megatron, name, split, {name: shape})
