"""Estimates the seconds that each phase of a training step takes.

The terms for communication between GPUs rest on nominal link rates, not on measurements.
"""

from math import ceil

from hybrid3d.config.algorithms import advantages_need_log_probs
from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.models import tower_costs
from hybrid3d.models.vision import VisionSpec
from hybrid3d.parallel_state.cluster import Card, Cluster
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.planner import sizes
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.planner.load import Load
from hybrid3d.planner.memory import item_bytes, model_state, optimizer_parameters

# Fitted on one H100.
MATMUL_EFFICIENCY, BANDWIDTH_EFFICIENCY = 0.74, 0.8  # as fractions of the card's peaks
ELEMENTWISE_PASSES = 2.3  # over each saved activation, in a forward pass
HOST_S_PER_LAYER = 0.5e-3  # of a forward pass; shorter micro-batches wait for the host
HOST_S_PER_TOKEN, HOST_S_PER_STEP, KERNELS_S_PER_LAYER = 15e-6, 2e-3, 60e-6  # in decoding
# Guesses.
LINK_EFFICIENCY = 0.7
TOWER_PASSES = 4  # over each saved activation, since transformers' layers fuse nothing
HOST_ADAM_S = 0.5e-9  # per parameter that a rank steps on the host
LATENCY_S = {True: 10e-6, False: 60e-6}  # of a small all-reduce, within a node and across


def _forward(itemsize: int, role: Role, cluster: Cluster, load: Load, tokens: float) -> float:
    """Estimate the seconds that a TP group takes to run a micro-batch through the whole model."""
    model = role.model
    layout = role.layout
    card = cluster.card
    outputs = (
        tokens
        * load.samples
        * load.response_tokens
        / load.group_tokens(role)
        * (model.head == "tokens")
    )
    flops = model.training_flops(int(tokens), int(outputs), int(tokens * load.length)) / 3
    moved = ELEMENTWISE_PASSES * _saved_bytes(itemsize, role, tokens) * layout.tp
    busy = flops / card.flops / MATMUL_EFFICIENCY + moved / card.bandwidth / BANDWIDTH_EFFICIENCY
    hidden_bytes, moe_layers = tokens * model.hidden_size * itemsize, len(model.expert_layers)
    tp_bytes = (4 * model.num_layers - 2 * moe_layers) * hidden_bytes * (1 - 1 / layout.tp)
    seconds = busy / layout.tp + tp_bytes / cluster.link(layout.tp) / LINK_EFFICIENCY
    if layout.cp > 1:
        span, counts = layout.tp * layout.cp, model.layer_counts.items()
        traded = (
            tokens
            * itemsize
            * sum(n * layer.mixer.exchanged_per_token(span) for layer, n in counts)
        )
        seconds += traded / layout.tp * (1 - 1 / layout.cp) / cluster.link(span) / LINK_EFFICIENCY
    if model.moe:
        span = layout.ep * layout.expert_tp
        routed = hidden_bytes / layout.tp * model.moe.top_k * layout.expert_tp
        seconds += 2 * moe_layers * routed * (1 - 1 / span) / cluster.link(span) / LINK_EFFICIENCY
    return max(seconds, HOST_S_PER_LAYER * model.num_layers)


def _saved_bytes(itemsize: int, role: Role, tokens: float) -> float:
    """Estimate the activation bytes that all layers save for `tokens`, on each TP rank."""
    return tokens * sum(role.model.saved_per_token) * itemsize / role.layout.tp


def _tower_forward(
    itemsize: int, tower: VisionSpec, card: Card, load: Load, tokens: float
) -> float:
    """Estimate the seconds that a rank's tower takes to make this many image tokens."""
    flops = tower_costs.matrix_flops(tower) + tower_costs.attention_flops(tower, load.image_tokens)
    moved = TOWER_PASSES * tower_costs.saved_by_the_tower(tower, recompute=False) * itemsize
    each = flops / card.flops / MATMUL_EFFICIENCY + moved / card.bandwidth / BANDWIDTH_EFFICIENCY
    return max(tokens * each, HOST_S_PER_LAYER * tower.encoder.layers)


def _tower_pass(
    itemsize: int, role: Role, card: Card, load: Load, tokens: float, update: bool
) -> float:
    """Estimate the tower's seconds in a micro-batch, as if no frozen tower's output were reused."""
    if not (tower := role.model.tower):
        return 0
    images = tokens * load.image_share(role)
    if role.parallel.sequence_parallel:  # The TP ranks share the images out, but cannot cut one.
        images = max(images / role.layout.tp, min(images, load.image_tokens))
    forwards = _update_in_forwards(role) if update and role.trains_tower else 1
    return forwards * _tower_forward(itemsize, tower, card, load, images)


def _update_in_forwards(role: Role) -> int:
    """Return an update's cost, in forward passes."""
    return 3 + role.recompute - bool(role.model.lora)


def _stage_fractions(role: Role, load: Load) -> tuple[float, float]:
    """Return the first and the busiest pipeline rank's fractions of the layers' and head's work."""
    model, layout = role.model, role.layout
    outputs = (
        load.samples * load.response_tokens / load.group_tokens(role) * (model.head == "tokens")
    )
    head = (
        outputs * model.training_flops(0, 1, 0) / model.training_flops(1, 0, 0) * model.num_layers
    )
    layers = [sum(layout.stages[rank :: layout.pp]) for rank in range(layout.pp)]
    work = [*layers[:-1], layers[-1] + head]
    return work[0] / sum(work), max(work) / sum(work)


def _pass(
    itemsize: int, role: Role, cluster: Cluster, load: Load, prompts: int, update: bool
) -> float:
    """Estimate the seconds of a forward pass, or of one update, over the samples of `prompts`."""
    layout = role.layout
    budget = (update and role.update_budget) or role.forward_budget
    count, tokens = load.micro_batches(role, prompts, budget)
    forwards = _update_in_forwards(role) if update else 1
    each = _forward(itemsize, role, cluster, load, tokens) * forwards
    parameters = sizes.updated_parameters(role, 0)
    dp_rate = cluster.link(layout.tp * layout.dp) * LINK_EFFICIENCY
    if role.strategy == "fsdp2":  # its collectives and copies overlap with the computing
        held = sizes.training_parameters(role.model, layout, 0).total
        gathered = layout.pp * (held * itemsize + (held * itemsize + 4 * parameters.total) * update)
        rate = cluster.link(layout.tp * layout.shards) * LINK_EFFICIENCY
        each = max(each, gathered * (1 - 1 / layout.shards) / rate)
    if update and role.offload_activations and not role.recompute:
        each = max(each, 2 * _saved_bytes(itemsize, role, tokens) / cluster.card.host)
    first, busiest = _stage_fractions(role, load)
    in_tower = _tower_pass(itemsize, role, cluster.card, load, tokens, update)
    slowest = max(each * busiest, each * first + in_tower)
    seconds = slowest * (count + (layout.pp - 1) / layout.chunks)
    if update and role.training:
        seconds += (count * 10 + 32 / layout.dp) * parameters.total / cluster.card.bandwidth
        on_host = role.training.optim.override_optimizer_config.host_fraction
        seconds += HOST_ADAM_S * on_host * optimizer_parameters(role, 0)
    if update and role.strategy == "megatron":
        copies = layout.tp * layout.dp / (layout.ep * layout.expert_tp)
        shared = parameters.dense * (1 - 1 / layout.dp) + parameters.experts * (1 - 1 / copies)
        seconds += (4 + itemsize) * shared / dp_rate
    elif update:  # FSDP's replicas all-reduce their gradient shards
        seconds += (
            2 * 4 * parameters.total / layout.shards * (1 - layout.shards / layout.dp) / dp_rate
        )
    return seconds


def _generation(job: Job, cluster: Cluster, load: Load, cache_bytes: float) -> float:
    """Estimate the seconds that a vLLM replica takes to prefill and decode its part of a step."""
    model, tp, card, item = job.actor.model, job.generation.tp, cluster.card, item_bytes(job)
    sequences = ceil(load.prompts * load.samples / job.generation.replicas)
    own_tokens = load.prompt_tokens / load.samples + load.response_tokens
    cache_item = job.config.rollout.cache_item_bytes(item)
    room = cache_bytes / cache_bytes_for(model, tp, cache_item, 1, int(own_tokens))
    rounds = max(ceil(sequences / job.max_sequences), sequences / max(1, room))
    at_once, rate = sequences / rounds, card.flops * MATMUL_EFFICIENCY * tp
    bandwidth = card.bandwidth * BANDWIDTH_EFFICIENCY

    in_tower = model.tower.size if model.tower else 0  # which decoding does not read
    weights = item * (sizes.generation_parameters(model, job.generation, 0) - in_tower) / bandwidth
    products = at_once * model.training_flops(1, 1, 0) / 3 / rate
    context = load.prompt_tokens + load.response_tokens / 2
    read = at_once * (context * model.cached_per_token(tp) * cache_item + 12 * model.vocab_size)
    states = sum(n * layer.mixer.state_bytes(tp, item) for layer, n in model.layer_counts.items())
    read += at_once * 2 * states  # Each is written too.
    step = max(weights, products) + read / bandwidth + KERNELS_S_PER_LAYER * model.num_layers
    reduced = (
        4
        * model.num_layers
        * model.hidden_size
        * item
        * (1 - 1 / tp)
        / cluster.link(tp)
        / LINK_EFFICIENCY
    )
    near = tp * job.generation.stride <= cluster.ranks_per_node
    step += at_once * reduced + 2 * model.num_layers * LATENCY_S[near] * (tp > 1)
    if (dp := job.generation.dp) > 1:  # Each expert layer all-gathers and reduce-scatters.
        span, moe_layers = job.generation.ep, len(model.expert_layers)
        per_token = 2 * moe_layers * (dp - 1) * model.hidden_size * item
        reduced += (gathered := per_token / cluster.link(span) / LINK_EFFICIENCY)
        step += at_once * gathered + 2 * moe_layers * LATENCY_S[span <= cluster.ranks_per_node]
    step = max(step, HOST_S_PER_STEP, HOST_S_PER_TOKEN * at_once)

    prefills = sequences if model.recurrent else ceil(sequences / load.samples)
    prompt_tokens = prefills * load.prompt_tokens
    prefill = model.training_flops(prompt_tokens, 0, prompt_tokens * load.prompt_tokens) / 3 / rate
    if model.tower:  # Each rank of a replica runs it on all of the replica's images.
        images = ceil(sequences / load.samples) * load.image_tokens
        prefill += _tower_forward(item, model.tower, card, load, images)
    return prefill + prompt_tokens * reduced + rounds * load.response_tokens * step


def switch_seconds(training: Layout, cluster: Cluster, received_bytes: float) -> float:
    """Estimate the seconds to receive weights for generation over a replica's slowest link."""
    ranks = training.replica(0)
    return received_bytes / cluster.link(ranks[-1] + 1)


def step(job: Job, cluster: Cluster, load: Load, cache_bytes: float) -> dict[str, float]:
    """Estimate the seconds of each phase of a step, given the bytes of a rank's KV cache."""
    seconds = {}
    algorithm = job.config.algorithm
    item = item_bytes(job)
    if job.config.generates:
        received = item * sizes.lacking(job.actor.model, job.generation, 0)
        seconds["switch"] = switch_seconds(job.actor.layout, cluster, received) / LINK_EFFICIENCY
        seconds["generation"] = _generation(job, cluster, load, cache_bytes)
    for name, role in job.roles.items():
        _, in_passes, in_updates, _ = model_state(item, role, 0)
        fetch = in_passes.total() * role.offloaded / cluster.card.host
        whole = _pass(item, role, cluster, load, load.prompts, update=False) + fetch
        if not (trained := role.training):
            teachers = len(job.config.distillation.teachers) if role.name == "teacher" else 1
            seconds[f"{name} pass"] = whole / teachers
            continue
        mini = trained.ppo_mini_batch_size
        # The first mini-batch's old log-probs come from its own update, and need no forward pass.
        skips_first = name == "actor" and not advantages_need_log_probs(job.config)
        skipped = 1 if algorithm.rollout_correction.bypass_mode else mini / load.prompts
        seconds[f"{name} pass"] = whole * (1 - skipped * skips_first)
        if role.model.lora and job.config.needs_reference:
            seconds[f"{name} pass"] += whole
        updates = load.prompts // mini * trained.ppo_epochs
        offloaded = in_updates.total() - in_updates["gradients"]
        seconds[f"{name} update"] = 2 * (fetch + offloaded / cluster.card.host)
        seconds[f"{name} update"] += updates * _pass(item, role, cluster, load, mini, update=True)
    return seconds
