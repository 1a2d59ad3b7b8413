"""Builds parallel layouts from a config, and checks that the models can be split that way."""

from math import gcd

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import Parallel
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.models.mlp import ClampedMoEConfig
from hybrid3d.models.shards import why_not_divisible
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.layout import Layout, read_pipeline_layout, split_layers

# The keys of the parallel sizes, within a role's section of the config.
TP = "megatron.tensor_model_parallel_size"
PP = "megatron.pipeline_model_parallel_size"
CP = "megatron.context_parallel_size"
EP = "megatron.expert_model_parallel_size"
EXPERT_TP = "megatron.expert_tensor_parallel_size"
GENERATION_TP = f"{ROLLOUT}.tensor_model_parallel_size"
GENERATION_EP = f"{ROLLOUT}.expert_parallel_size"
GENERATION_DP = f"{ROLLOUT}.data_parallel_size"


def training_layout(parallel: Parallel, key: str, model: ModelSpec, ranks: int) -> Layout:
    """Return the parallel layout that the role under the config key `key` asks for."""
    tp, pp = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    tp_key, pp_key = f"{key}.{TP}", f"{key}.{PP}"
    if ranks % (tp * pp):
        raise InputError(
            f"{tp_key} x {pp_key} = {tp} x {pp} does not divide the number of ranks ({ranks}); "
            "see trainer.n_gpus_per_node"
        )
    if problem := why_not_divisible(model, tp):
        raise InputError(f"{tp_key}={tp} {problem}")
    stages, dp = _stages(parallel, key, model.num_layers), ranks // (tp * pp)
    experts = _expert_sizes(parallel, key, model, ranks // pp)
    cp = gcd(parallel.context_parallel_size, dp)
    return Layout(tp, dp, stages, len(stages) // pp, *experts, cp=cp)


def _stages(parallel: Parallel, key: str, layers: int) -> tuple[int, ...]:
    """Return the number of layers in each pipeline stage, interleaved ones included."""
    pp, own = parallel.pipeline_model_parallel_size, parallel.override_transformer_config
    chunks = parallel.virtual_pipeline_model_parallel_size if pp > 1 else 1
    ends = own.num_layers_in_first_pipeline_stage, own.num_layers_in_last_pipeline_stage
    counted = own.account_for_embedding_in_pipeline_split, own.account_for_loss_in_pipeline_split
    given = {
        "pipeline_model_parallel_layout": own.pipeline_model_parallel_layout,
        "num_layers_in_{first,last}_pipeline_stage": any(ends),
        "account_for_{embedding,loss}_in_pipeline_split": any(counted),
    }
    names = [name for name, value in given.items() if value]
    try:
        if len(names) > 1:
            raise ValueError("only one of these may say how the layers are split")
        if not own.pipeline_model_parallel_layout:
            return split_layers(layers, pp * chunks, *ends, counted)
        stages = read_pipeline_layout(own.pipeline_model_parallel_layout, layers)
        if len(stages) % pp or (pp == 1 < len(stages)) or chunks not in (1, len(stages) // pp):
            raise ValueError(f"it has {len(stages)} stages")
        return stages
    except ValueError as error:
        names += [f"virtual_pipeline_model_parallel_size={chunks}"] * (chunks > 1)
        raise InputError(f"{' and '.join([f'{key}.{PP}={pp}', *names])}: {error}") from None


def _needs_sequence_parallel(model: ModelSpec) -> bool:
    return any(
        layer.mixer.needs_sequence_parallel or layer.mlp.needs_sequence_parallel
        for layer in model.layer_counts
    )


def _expert_sizes(parallel: Parallel, key: str, model: ModelSpec, ranks: int) -> tuple[int, int]:
    """Return the checked EP and expert TP sizes for a pipeline stage of `ranks` ranks."""
    tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    ep_key, tp_key = f"{key}.{EP}", f"{key}.{EXPERT_TP}"
    if tp > 1 and not parallel.sequence_parallel and _needs_sequence_parallel(model):
        raise InputError(f"{key}.megatron.sequence_parallel must be on for this model under TP")
    if not model.moe:
        if ep > 1 or parallel.expert_tensor_parallel_size not in (None, 1, tp):
            raise InputError(f"{ep_key if ep > 1 else tp_key} is set, but the model has no experts")
        return 1, 1
    expert_tp = parallel.expert_tensor_parallel_size or gcd(tp, max(1, ranks // ep))
    for name, size, what, whole in (
        (ep_key, ep, "the model's experts", model.moe.num_experts),
        *((tp_key, expert_tp, *each) for each in model.moe.split_sizes(model.hidden_size).items()),
        (f"{ep_key} x {tp_key}", ep * expert_tp, "the ranks of a pipeline stage", ranks),
    ):
        if whole % size:
            raise InputError(f"{name}={size} does not divide {what} ({whole})")
    return ep, expert_tp


def why_not_generating(actor: Role, tp: int, ep: int = 1, dp: int = 1) -> str | None:
    """Return why vLLM cannot generate with this TP, EP and DP, or None if it can."""
    setting, moe = f"{GENERATION_TP}={tp}", actor.model.moe
    if actor.layout.size % tp:
        return f"{setting} does not divide the number of ranks ({actor.layout.size})"
    if problem := why_not_divisible(actor.model, tp, generation=True):
        return f"{setting} {problem}"
    if ep > 1 and (ep % tp or not moe or moe.num_experts % ep or actor.layout.size % ep):
        return (
            f"{GENERATION_EP}={ep} must be 1, or a multiple of the generation TP ({tp}) that "
            f"divides the model's experts and the number of ranks ({actor.layout.size})"
        )
    if ep > tp and dp * tp != ep:
        return f"{GENERATION_EP}={ep} must equal {GENERATION_DP} x the generation TP = {dp} x {tp}"
    sizes = moe.split_sizes(actor.model.hidden_size).values() if moe and ep == 1 else []
    if moe and sizes and (any(size % tp for size in sizes) or tp > moe.num_experts):
        return f"{setting} cannot split these experts"
    if isinstance(moe, ClampedMoEConfig) and moe.intermediate_size % actor.layout.size:
        return (
            f"vLLM's gpt-oss needs the job's {actor.layout.size} ranks to divide an expert's "
            f"width ({moe.intermediate_size})"
        )
    return None
