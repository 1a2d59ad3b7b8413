"""What each rank holds of a model, in Megatron's layout and in vLLM's."""

from collections.abc import Callable, Iterable
from math import lcm

from hybrid3d.models.pieces import ParamShard, Region, in_a_row
from hybrid3d.models.spec import ModelSpec, Weight
from hybrid3d.parallel_state.layout import Layout, Sharding

VOCABULARY_MULTIPLE = 64  # vLLM's padding; training uses it too, so that the two sides' cuts nest

HeadCut = Callable[[ModelSpec, list[Region], int, int], list[Region]]


def padded_vocab_size(model: ModelSpec, tp: int = 1) -> int:
    multiple = lcm(VOCABULARY_MULTIPLE, tp)
    return -(-model.vocab_size // multiple) * multiple


def why_not_divisible(model: ModelSpec, tp: int, generation: bool = False) -> str | None:
    """What stands against splitting the model over `tp` ranks, if anything."""
    sizes = [("attention heads", model.heads), *(("MLP width", n) for n in model.mlp_widths)]
    if generation:
        sizes.append(("padded vocabulary", padded_vocab_size(model)))
    else:
        sizes.append(("QKV rows", (model.heads + 2 * model.kv_heads) * model.head_dim))
    for what, size in sizes:
        if size % tp:
            return f"does not divide the model's {what} ({size})"
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"neither divides the model's KV heads ({model.kv_heads}) nor is a multiple of them"
    return None


def training_shards(model: ModelSpec, layout: Layout, rank: int) -> list[ParamShard]:
    """Megatron's parameters on a rank. Layers keep their global numbers in the names."""
    stages = layout.own_stages(rank)
    return [
        param_shard for stage in stages for param_shard in stage_shards(model, layout, stage, rank)
    ]


def stage_shards(model: ModelSpec, layout: Layout, stage: int, rank: int) -> list[ParamShard]:
    return cut_for_training(model, stage_weights(model, layout, stage), layout.share(rank))


def stage_weights(model: ModelSpec, layout: Layout, stage: int) -> list[Weight]:
    first, last = stage == 0, stage == len(layout.stages) - 1
    weights = [model.embedding()] if first else []
    weights += [weight for index in layout.layers(stage) for weight in model.layer(index)]
    if last:
        weights += model.output()
    if last and model.tied and not first:
        weights.append(model.embedding()._replace(megatron="output_layer.weight"))
    return weights


def cut_for_training(
    model: ModelSpec, weights: Iterable[Weight], share: Sharding
) -> list[ParamShard]:
    return [_cut(model, w, w.megatron, share, _interleaved_heads) for w in weights]


def generation_shards(
    model: ModelSpec, share: Sharding, weights: Iterable[Weight] | None = None
) -> list[ParamShard]:
    """vLLM's parameters on a rank: all of them, or those for `weights`."""
    return [_cut(model, w, w.vllm, share, _stacked_heads) for w in weights or model.weights()]


def _rows(region: Region, index: int, count: int) -> Region:
    rows = region.rows // count
    return Region(region.name, index * rows, (index + 1) * rows, region.left, region.right)


def _interleaved_heads(model: ModelSpec, qkv: list[Region], rank: int, tp: int) -> list[Region]:
    """Megatron orders rows by KV group (its queries, key, value), and cuts that into equal runs."""
    groups = range(model.kv_heads)
    pieces = in_a_row(_rows(part, group, model.kv_heads) for group in groups for part in qkv)
    share = sum(part.size for part in qkv) // tp
    return [p.region for piece in pieces for p in piece.clip(rank * share, (rank + 1) * share)]


def _stacked_heads(model: ModelSpec, qkv: list[Region], rank: int, tp: int) -> list[Region]:
    """vLLM stacks its queries, keys and values, and repeats KV heads if there are too few."""
    query, *key_and_value = qkv
    count = min(tp, model.kv_heads)
    return [_rows(query, rank, tp), *(_rows(r, rank * count // tp, count) for r in key_and_value)]


def _cut(
    model: ModelSpec, weight: Weight, name: str, share: Sharding, cut_heads: HeadCut
) -> ParamShard:
    parts, (rank, tp) = list(weight.parts.items()), share.dense
    if weight.experts:
        count = len(parts) // share.experts.parts
        parts, (rank, tp) = parts[share.experts.part * count :][:count], share.within_experts
    regions = [Region.whole(*part) for part in parts]
    whole, padding = regions[0], 0
    if weight.split == "rows":
        regions = [_rows(region, rank, tp) for region in regions]
    elif weight.split == "columns":
        columns = whole.columns // tp
        regions = [Region(*r[:3], rank * columns, (rank + 1) * columns) for r in regions]
    elif weight.split == "heads":
        regions = cut_heads(model, regions, rank, tp)
    elif weight.split == "vocabulary":
        own = _rows(whole._replace(bottom=padded_vocab_size(model, tp)), rank, tp)
        real = own.overlap(whole) or own._replace(bottom=own.top)
        regions, padding = [real], own.rows - real.rows
    rows = sum(region.rows for region in regions) + padding
    shape = (rows, regions[0].columns)[: len(weight.parts[whole.name])]
    if experts := weight.experts // share.experts.parts:
        shape = (experts, rows // experts, regions[0].columns)
    pieces = in_a_row(region for region in regions if region.size)
    return ParamShard(name, shape, tuple(pieces), weight.split == "none")
