"""Estimates a rank's GPU memory in each phase of a step; docs/planning.md says how accurately."""

from collections import Counter
from typing import NamedTuple

from hybrid3d.job.decoding import max_pass_rows, why_no_drafts
from hybrid3d.job.job import Job
from hybrid3d.job.role import OFFLOAD_WINDOW, Role
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.parallel_state.cluster import GIB, Card, Cluster
from hybrid3d.planner import sizes, tower
from hybrid3d.planner.kv_cache import GRAPH_BYTES, cache_bytes_for, working_bytes
from hybrid3d.planner.load import Load
from hybrid3d.planner.nccl import nccl_bytes

Bytes = Counter[str]  # by category
CATEGORIES = [
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "kv_cache",
    "reference",
    "critic",
    "reward_model",
    "teacher",
    "other",
]
CONTEXT = 2.7 * GIB  # the CUDA context, the libraries' workspaces, and vLLM's buffers and graphs
FRAGMENTATION = 0.03
# A recomputed layer peaks at this many times what it saves, as its MLP's gradients come on top.
RECOMPUTED_LAYER = 1.6


def item_bytes(job: Job) -> int:
    """Return the bytes of one weight or activation in the job's dtype."""
    return 4 if job.config.model.dtype == "float32" else 2


def _micro_batches(role: Role, load: Load, training: bool) -> tuple[int, float]:
    """Return the number of a rank's micro-batches in one pass, and the tokens in each."""
    return load.micro_batches(role, *load.one_pass(role, training))


def _in_flight(role: Role, rank: int, load: Load) -> int:
    """Count the micro-batches between their forward and their backward pass on a rank."""
    micro_batches = _micro_batches(role, load, training=True)[0]
    return min(micro_batches, role.layout.pp - role.layout.pp_rank(rank))


def _saved_per_token(role: Role, load: Load, index: int) -> float:
    """Count a layer's activations per packed token."""
    model, mixer, layout = role.model, role.model.layers[index].mixer, role.layout
    saved = model.saved_per_token[index]
    if layout.cp > 1:  # The output is kept on both sides of the exchange.
        saved += mixer.exchanged_per_token(layout.tp * layout.cp) // 2
    if isinstance(mixer, GatedDeltaNetConfig) and role.share_prompts and load.samples > 1:
        of_group = mixer.saved_for_prefix(load.prompt_tokens, load.samples)
        return saved + of_group / load.group_tokens(role)
    return saved


def stored_activations(itemsize: int, role: Role, rank: int, load: Load) -> float:
    """Estimate the bytes that a rank's decoder layers keep for their backward passes."""
    model, layout = role.model, role.layout
    parts = sizes.count_parts(model, layout, layout.own_stages(rank))
    tokens = _micro_batches(role, load, training=True)[1]
    saved = sum(  # with recomputation, each layer keeps only its input
        count * (model.hidden_size if role.recompute else _saved_per_token(role, load, index))
        for index, count in parts.items()
        if isinstance(index, int)
    )
    return tokens * saved * itemsize / layout.tp * _in_flight(role, rank, load)


def activations(itemsize: int, role: Role, rank: int, load: Load, training: bool) -> float:
    """Estimate the peak bytes of a model's activations on a rank, in an update or forward pass."""
    model = role.model
    layout = role.layout
    tokens = _micro_batches(role, load, training)[1]
    parts = sizes.count_parts(model, layout, layout.own_stages(rank))
    layers = [index for index in parts if isinstance(index, int)]
    most = max((_saved_per_token(role, load, i) for i in layers), default=0)
    largest_layer = tokens * most * itemsize / layout.tp
    logits = 0.0
    if parts["output"] and model.head == "tokens":
        logit_tokens = min(tokens, role.logit_rows)
        head_gradient = model.hidden_size * (
            training and role.strategy == "fsdp2" and not model.lora
        )
        logits = (logit_tokens + head_gradient) * model.vocab_size * itemsize / layout.tp
    total = largest_layer + logits
    in_tower = tower.working_bytes(itemsize, role, load, training) if parts["tower"] else 0
    if not training:
        return max(total, in_tower)
    if role.recompute:  # one layer at a time is computed again, once the logits are freed
        total = max(logits, RECOMPUTED_LAYER * largest_layer)
    stored = stored_activations(itemsize, role, rank, load)
    if role.offload_activations:  # Only the decoder layers' are offloaded.
        stored = min(stored, OFFLOAD_WINDOW)
    if not parts["tower"]:
        return total + stored
    # While the tower runs, the decoder layers hold nothing of its micro-batch.
    in_flight = _in_flight(role, rank, load)
    if role.recompute and role.trains_tower:
        in_tower *= RECOMPUTED_LAYER
    peak = max(total + stored, in_tower + stored * (in_flight - 1) / in_flight)
    return peak + in_flight * tower.saved_bytes(itemsize, role, load)


def optimizer_parameters(role: Role, rank: int) -> int:
    """Count the parameters whose optimizer state a rank holds."""
    layout, parameters = role.layout, sizes.updated_parameters(role, rank)
    if role.strategy == "fsdp2":
        return parameters.total // layout.shards
    expert_dp = layout.tp * layout.dp // (layout.ep * layout.expert_tp)
    return parameters.dense // layout.dp + parameters.experts // expert_dp


class ModelState(NamedTuple):
    """Holds the bytes of a model's weights, gradients and optimizer, by when they are on a GPU."""

    always: Bytes
    in_passes: Bytes  # besides those, whenever the model runs
    in_updates: Bytes  # besides both, while it is trained
    on_host: int  # what is offloaded has a copy in pinned host memory at all times


def _tower_gradient_bytes(itemsize: int, role: Role) -> int:
    """Count the bytes that a parameter of the tower has in copies of its gradient.

    The tower's gradients become ready all at once. FSDP then copies them into fp32 to reduce them,
    and Megatron does that to sum them over TP.
    """
    if role.strategy == "fsdp2":
        return itemsize + 4
    return max(itemsize, 4) if role.layout.tp > 1 else itemsize


def model_state(itemsize: int, role: Role, rank: int) -> ModelState:
    """Estimate the GPU memory of a model's weights, gradients and optimizer state on a rank."""
    layout = role.layout
    fsdp = role.strategy == "fsdp2"
    parameters = sizes.training_parameters(role.model, layout, rank)
    always, in_passes, in_updates = Bytes(), Bytes(), Bytes()
    label = {"actor": "weights", "ref": "reference"}.get(role.name, role.name)
    updated = sizes.updated_parameters(role, rank)
    in_fp32 = updated.total if fsdp and role.training else 0
    weights = (itemsize * parameters.total + (4 - itemsize) * in_fp32) // layout.shards
    (in_passes if role.offloaded else always)[label], on_host = weights, weights * role.offloaded
    if fsdp:  # it gathers its root unit and two layers at a time, or else the whole model
        gathered = parameters.total
        if role.fsdp.reshard_after_forward:
            gathered = 3 * parameters.largest_part + parameters.tower
        in_passes[label] += itemsize * min(gathered, parameters.total)
    if not (trained := role.training):
        return ModelState(always, in_passes, in_updates, on_host)

    unreduced = (
        (itemsize + 4) * 2 * updated.largest_part if fsdp else itemsize * updated.largest_parameter
    )
    unreduced += _tower_gradient_bytes(itemsize, role) * updated.tower
    in_updates["gradients"] = 4 * updated.total // layout.shards + unreduced
    precision = trained.optim.override_optimizer_config
    moments = [precision.exp_avg_dtype, precision.exp_avg_sq_dtype]
    moment_bytes = 8 - 2 * moments.count("bf16") * precision.use_precision_aware_optimizer
    master_bytes = 4 * (itemsize < 4 and not fsdp)
    stepped_on_host = int(precision.host_fraction * (own := optimizer_parameters(role, rank)))
    on_host += (moment_bytes + 4) * stepped_on_host
    optimizer = (moment_bytes + master_bytes) * (own - stepped_on_host)
    where = in_updates if role.optimizer_offloaded else always
    where["optimizer" if role.name == "actor" else label] += optimizer
    return ModelState(always, in_passes, in_updates, on_host + optimizer * role.optimizer_offloaded)


def _generation(job: Job, card: Card, rank: int, resident: Bytes) -> Bytes:
    """Estimate a rank's GPU memory during generation, given what stays `resident` in all phases."""
    model, rollout, item = job.actor.model, job.config.rollout, item_bytes(job)
    shard = item * sizes.generation_parameters(model, job.generation, rank)
    in_place = job.actor.strategy == "megatron"
    weights = item * sizes.lacking(model, job.generation, rank) if in_place else shard
    shape = model, job.generation.tp, rollout.cache_item_bytes(item)
    drafts = 0 if why_no_drafts(rollout, model, job.generation) else rollout.speculative_tokens
    rows = max_pass_rows(job.max_sequences, drafts)
    batch = rollout.max_num_batched_tokens, rows, job.generation.dp
    working = working_bytes(model, job.generation.tp, item, *batch) - GRAPH_BYTES
    working += tower.generation_bytes(
        model, item, rollout.max_num_batched_tokens, rollout.max_model_len
    )
    used = resident + Bytes(weights=weights, activations=working)
    useful = cache_bytes_for(*shape, job.max_sequences, rollout.max_model_len)
    allowed = min(useful, rollout.gpu_memory_utilization * card.memory - shard)
    wanted = rollout.engine_kwargs.vllm.get("kv_cache_memory_bytes") or allowed
    least = cache_bytes_for(*shape, 1, rollout.max_model_len)
    used["kv_cache"] = int(max(least, min(wanted, card.memory - used.total() - 2 * GIB)))
    trained = [role for role in job.roles.values() if role.training and role.strategy == "megatron"]
    gradients = max((4 * sizes.updated_parameters(r, rank).total for r in trained), default=0)
    # vLLM borrows the gradient buffer, so only the part that it leaves unused counts as gradients.
    used["gradients"] = max(0, gradients - weights - used["kv_cache"])
    return used


def phases(job: Job, card: Card, load: Load, rank: int, overhead: int) -> dict[str, Bytes]:
    """Estimate one rank's GPU memory during generation and each model's forward pass and update.

    The libraries take `overhead` bytes in all of them.
    """
    item = item_bytes(job)
    states = {name: model_state(item, role, rank) for name, role in job.roles.items()}
    resident = sum((state.always for state in states.values()), Bytes(other=overhead))
    found = {"generation": _generation(job, card, rank, resident)} if job.config.generates else {}
    for name, (_, in_passes, in_updates, _) in states.items():
        role = job.roles[name]
        for phase, training in [(f"{name} pass", False), (f"{name} update", True)]:
            if role.training or not training:
                found[phase] = resident + in_passes + (in_updates if training else Bytes())
                found[phase]["activations"] = int(activations(item, role, rank, load, training))
                found[phase]["other"] += int(FRAGMENTATION * found[phase].total())
    return found


def fullest(job: Job, cluster: Cluster, load: Load) -> dict[str, Bytes]:
    """Estimate each phase's GPU memory on the rank that needs the most in that phase.

    Only the first two pipeline ranks and the last are compared.
    """
    layout = job.actor.layout
    stages = {0, min(1, layout.pp - 1), layout.pp - 1}
    ranks = [stage * layout.tp * layout.dp for stage in sorted(stages)]
    overhead = int(CONTEXT) + nccl_bytes(job, cluster)
    each = [phases(job, cluster.card, load, rank, overhead) for rank in ranks]
    return {phase: max((rank[phase] for rank in each), key=Counter.total) for phase in each[0]}
