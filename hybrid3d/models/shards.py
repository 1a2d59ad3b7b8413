"""Works out which part of each weight a rank holds, in Megatron's layout and in vLLM's."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, pairwise
from math import lcm

from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.pieces import ParamShard, Region, in_a_row
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.weights import Weight
from hybrid3d.parallel_state.layout import Layout, Sharding

# vLLM pads the vocabulary to this. Training does too, so that its shards lie inside vLLM's.
VOCABULARY_MULTIPLE = 64

# Takes the Q, K and V tensors, the number of KV heads, the TP rank and the TP size.
QKVSplitter = Callable[[list[Region], int, int, int], list[Region]]


def padded_vocab_size(model: ModelSpec, tp: int = 1) -> int:
    """Round the vocabulary size up to a multiple of both vLLM's padding and the TP size."""
    multiple = lcm(VOCABULARY_MULTIPLE, tp)
    return -(-model.vocab_size // multiple) * multiple


@cache  # the planner's search asks for each candidate
def why_not_divisible(model: ModelSpec, tp: int, generation: bool = False) -> str | None:
    """Return why Megatron, or vLLM if `generation`, cannot run the model at this TP, or None."""
    layers = model.layer_counts
    sizes = [("attention heads", layer.mixer.num_attention_heads) for layer in layers]
    sizes += [("MLP width", layer.mlp.dense_size) for layer in layers]
    if not model.family.repeats_kv_heads:
        attention = (layer.mixer for layer in layers if isinstance(layer.mixer, AttentionConfig))
        sizes += [("KV heads", each.num_key_value_heads) for each in attention]
    if generation:
        sizes.append(("padded vocabulary", padded_vocab_size(model)))
    for what, size in sizes:
        if size % tp:
            return f"does not divide the model's {what} ({size})"
    problems = (layer.mixer.why_not_divisible(tp, generation) for layer in layers)
    return next(filter(None, problems), None)


def training_shards(model: ModelSpec, layout: Layout, rank: int) -> list[ParamShard]:
    """Return all of a rank's Megatron parameters, named by the layers' global indices."""
    stages = layout.own_stages(rank)
    return [shard for stage in stages for shard in stage_shards(model, layout, stage, rank)]


def stage_shards(model: ModelSpec, layout: Layout, stage: int, rank: int) -> list[ParamShard]:
    """Return the Megatron parameters that a rank holds for one pipeline stage."""
    return split_for_training(model, stage_weights(model, layout, stage), layout.share(rank))


def stage_weights(model: ModelSpec, layout: Layout, stage: int) -> list[Weight]:
    """Return a pipeline stage's unsharded weights; the last has a copy of a tied embedding."""
    first, last = stage == 0, stage == len(layout.stages) - 1
    weights = [model.embedding(), *model.tower_weights()] if first else []
    weights += [weight for index in layout.layers(stage) for weight in model.layer_weights(index)]
    if last:
        weights += model.output()
    if last and model.tied and not first:
        weights.append(model.embedding()._replace(megatron="output_layer.weight"))
    return weights


def split_for_training(
    model: ModelSpec, weights: Iterable[Weight], sharding: Sharding
) -> list[ParamShard]:
    """Return the shard of each weight that Megatron gives to a rank with this `sharding`."""
    return [_split(model, w, w.megatron, sharding, _megatron_qkv) for w in weights]


def generation_shards(
    model: ModelSpec, sharding: Sharding, weights: Iterable[Weight] | None = None
) -> list[ParamShard]:
    """Return the shards that vLLM gives to a rank, of the given weights or else of all."""
    name = model.family.vllm_name
    weights = [
        weight._replace(split="none") if weight.whole_in_vllm else weight
        for weight in weights or model.weights()
    ]
    return [_split(model, w, name(w.vllm), sharding, _vllm_qkv) for w in weights]


def _row_chunk(region: Region, index: int, count: int) -> Region:
    rows = region.rows // count
    top = region.top + index * rows
    return Region(region.name, top, top + rows, region.left, region.right)


def _megatron_qkv(qkv: list[Region], kv_heads: int, rank: int, tp: int) -> list[Region]:
    """Return a TP rank's QKV slices in Megatron: an equal part of the rows, ordered by KV group."""
    pieces = in_a_row(_row_chunk(part, i, kv_heads) for i in range(kv_heads) for part in qkv)
    size = sum(part.size for part in qkv) // tp
    return [p.region for piece in pieces for p in piece.clip(rank * size, (rank + 1) * size)]


def _vllm_qkv(qkv: list[Region], kv_heads: int, rank: int, tp: int) -> list[Region]:
    """Split QKV as vLLM does: shard Q, K and V each, and repeat KV heads if TP exceeds them."""
    query, *key_and_value = qkv
    count = min(tp, kv_heads)
    own_kv = [_row_chunk(region, rank * count // tp, count) for region in key_and_value]
    return [_row_chunk(query, rank, tp), *own_kv]


def _split(
    model: ModelSpec, weight: Weight, name: str, sharding: Sharding, split_qkv: QKVSplitter
) -> ParamShard:
    """Return one rank's shard of a weight: its experts under EP, and its slice of them under TP."""
    parts, (rank, tp) = list(weight.parts.items()), sharding.dense
    if weight.num_experts:
        count = len(parts) // sharding.experts.parts
        parts, (rank, tp) = parts[sharding.experts.part * count :][:count], sharding.within_experts
    regions = [Region.whole(*part) for part in parts]
    whole, padding = regions[0], 0
    if weight.sections:
        bounds = pairwise(accumulate(weight.sections, initial=0))
        regions[:1] = [whole._replace(top=top, bottom=bottom) for top, bottom in bounds]
    if weight.split == "rows":
        regions = [_row_chunk(region, rank, tp) for region in regions]
    elif weight.split == "columns":
        columns = whole.columns // tp
        regions = [Region(*r[:3], rank * columns, (rank + 1) * columns) for r in regions]
    elif weight.split == "heads":
        regions = split_qkv(regions, weight.num_key_value_heads, rank, tp)
    elif weight.split == "vocabulary":
        padded = _row_chunk(whole._replace(bottom=padded_vocab_size(model, tp)), rank, tp)
        real = padded.overlap(whole) or padded._replace(bottom=padded.top)
        regions, padding = [real], padded.rows - real.rows
    rows = sum(region.rows for region in regions) + padding
    rest = (regions[0].columns,) if weight.split == "columns" else weight.parts[whole.name][1:]
    shape = rows, *rest
    if local_experts := weight.num_experts // sharding.experts.parts:
        shape = (local_experts, rows // local_experts, *rest)
    pieces = in_a_row(region for region in regions if region.size)
    return ParamShard(name, shape, tuple(pieces), weight.split == "none")
