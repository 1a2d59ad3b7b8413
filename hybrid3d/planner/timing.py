"""An estimate of a step's seconds. Its terms for several GPUs rest on nominal link rates alone."""

from math import ceil

from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.planner import sizes
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.planner.memory import item_bytes, saved_per_token, state
from hybrid3d.planner.sizes import Load

# Fitted on one H100.
MATMUL_SHARE, BANDWIDTH_SHARE = 0.74, 0.8  # of the peaks
ELEMENTWISE_PASSES = 2.3  # over each saved activation, in a forward pass
HOST_S_PER_LAYER = 0.5e-3  # of a forward pass; shorter micro-batches wait for the host
HOST_S_PER_TOKEN, HOST_S_PER_STEP, KERNELS_S_PER_LAYER = 15e-6, 2e-3, 60e-6  # in decoding
# Guesses.
LINK_SHARE = 0.7
LATENCY_S = {True: 10e-6, False: 60e-6}  # of a small all-reduce, within a node and across


def _forward(job: Job, role: Role, cluster: Cluster, load: Load, rows: float) -> float:
    """One micro-batch through the whole model, on a TP group."""
    model, layout, card, item = role.model, role.layout, cluster.card, item_bytes(job)
    outputs = (
        rows * load.samples * load.response_tokens / load.rows(role) * (model.head == "tokens")
    )
    flops = model.training_flops(int(rows), int(outputs), int(rows * load.length)) / 3
    moved = ELEMENTWISE_PASSES * _saved_bytes(job, role, rows) * layout.tp
    busy = flops / card.flops / MATMUL_SHARE + moved / card.bandwidth / BANDWIDTH_SHARE
    hidden_bytes, experts = rows * model.hidden * item, len(model.expert_layers)
    by_tp = (4 * model.layers - 2 * experts) * hidden_bytes * (1 - 1 / layout.tp)
    seconds = busy / layout.tp + by_tp / cluster.link(layout.tp) / LINK_SHARE
    if model.moe:
        span = layout.ep * layout.expert_tp
        routed = hidden_bytes / layout.tp * model.moe.per_token * layout.expert_tp
        seconds += 2 * experts * routed * (1 - 1 / span) / cluster.link(span) / LINK_SHARE
    return max(seconds, HOST_S_PER_LAYER * model.layers)


def _saved_bytes(job: Job, role: Role, rows: float) -> float:
    model, experts = role.model, len(role.model.expert_layers)
    per_token = (model.layers - experts) * saved_per_token(model, "dense")
    per_token += experts * saved_per_token(model, "experts")
    return rows * per_token * item_bytes(job) / role.layout.tp


def _slowest_share(role: Role, load: Load) -> float:
    """Of the model's work, on the busiest pipeline rank. The last one also runs the head."""
    model, layout = role.model, role.layout
    outputs = load.samples * load.response_tokens / load.rows(role) * (model.head == "tokens")
    head = outputs * model.training_flops(0, 1, 0) / model.training_flops(1, 0, 0) * model.layers
    layers = [sum(layout.stages[rank :: layout.pp]) for rank in range(layout.pp)]
    return max(*layers, layers[-1] + head) / (model.layers + head)


def _pass(job: Job, role: Role, cluster: Cluster, load: Load, prompts: int, update: bool) -> float:
    layout, item = role.layout, item_bytes(job)
    budget = (update and role.update_budget) or role.forward_budget
    count, rows = load.micro_batches(role, prompts, budget)
    each = _forward(job, role, cluster, load, rows) * (3 + role.recompute if update else 1)
    held = sizes.held(role.model, layout, 0)
    dp_rate = cluster.link(layout.tp * layout.dp) * LINK_SHARE
    if role.strategy == "fsdp2":  # its collectives and copies overlap with the computing
        gathered = held.total * layout.pp * (2 * item + 4 if update else item)
        rate = cluster.link(layout.tp * layout.shards) * LINK_SHARE
        each = max(each, gathered * (1 - 1 / layout.shards) / rate)
    if update and role.offload_activations and not role.recompute:
        each = max(each, 2 * _saved_bytes(job, role, rows) / cluster.card.host)
    slowest = _slowest_share(role, load)
    seconds = each * slowest * (count + (layout.pp - 1) / layout.chunks)
    if update:
        seconds += (count * 10 + 32 / layout.dp) * held.total / cluster.card.bandwidth
    if update and role.strategy == "megatron":
        copies = layout.tp * layout.dp / (layout.ep * layout.expert_tp)
        shared = held.dense * (1 - 1 / layout.dp) + held.experts * (1 - 1 / copies)
        seconds += (4 + item) * shared / dp_rate
    elif update:  # the copies sum their gradient shards
        seconds += 2 * 4 * held.total / layout.shards * (1 - layout.shards / layout.dp) / dp_rate
    return seconds


def _generation(job: Job, cluster: Cluster, load: Load, cache_bytes: float) -> float:
    model, tp, card, item = job.actor.model, job.generation.tp, cluster.card, item_bytes(job)
    sequences = ceil(load.prompts * load.samples / job.generation.replicas)
    own_tokens = load.prompt_tokens / load.samples + load.response_tokens
    room = cache_bytes / cache_bytes_for(model, tp, item, 1, int(own_tokens))
    rounds = max(ceil(sequences / job.max_sequences), sequences / max(1, room))
    at_once, rate = sequences / rounds, card.flops * MATMUL_SHARE * tp
    bandwidth = card.bandwidth * BANDWIDTH_SHARE

    weights = item * sizes.generation_shard(model, job.generation, 0) / bandwidth
    products = at_once * model.training_flops(1, 1, 0) / 3 / rate
    context = load.prompt_tokens + load.response_tokens / 2
    read = at_once * (context * model.cached_per_token(tp) * item + 12 * model.vocab_size)
    step = max(weights, products) + read / bandwidth + KERNELS_S_PER_LAYER * model.layers
    reduced = 4 * model.layers * model.hidden * item * (1 - 1 / tp) / cluster.link(tp) / LINK_SHARE
    near = tp * job.generation.stride <= cluster.ranks_per_node
    step += at_once * reduced + 2 * model.layers * LATENCY_S[near] * (tp > 1)
    step = max(step, HOST_S_PER_STEP, HOST_S_PER_TOKEN * at_once)

    prompt_rows = ceil(sequences / load.samples) * load.prompt_tokens
    prefill = model.training_flops(prompt_rows, 0, prompt_rows * load.prompt_tokens) / 3 / rate
    return prefill + prompt_rows * reduced + rounds * load.response_tokens * step


def switch_seconds(job: Job, cluster: Cluster, received_bytes: float) -> float:
    """The least that receiving takes, if all of it crosses the replica's slowest link."""
    ranks = job.actor.layout.replica(0)
    return received_bytes / cluster.link(ranks[-1] + 1)


def step(job: Job, cluster: Cluster, load: Load, cache_bytes: float) -> dict[str, float]:
    received = item_bytes(job) * sizes.lacking(job.actor.model, job.generation, 0)
    seconds = {
        "switch": switch_seconds(job, cluster, received) / LINK_SHARE,
        "generation": _generation(job, cluster, load, cache_bytes),
    }
    for name, role in job.roles.items():
        _, in_passes, in_updates = state(job, role, 0)
        fetch = in_passes.total() * role.offloaded / cluster.card.host
        whole = _pass(job, role, cluster, load, load.prompts, update=False) + fetch
        if not (trained := role.training):
            seconds[f"{name} pass"] = whole
            continue
        mini = trained.ppo_mini_batch_size
        measured_free = name == "actor" and not job.config.algorithm.use_kl_in_reward
        seconds[f"{name} pass"] = whole * (1 - mini / load.prompts * measured_free)
        updates = load.prompts // mini * trained.ppo_epochs
        offloaded = in_updates.total() - in_updates["gradients"]
        seconds[f"{name} update"] = 2 * (fetch + offloaded / cluster.card.host)
        seconds[f"{name} update"] += updates * _pass(job, role, cluster, load, mini, update=True)
    return seconds
