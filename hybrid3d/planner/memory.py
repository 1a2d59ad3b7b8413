"""An estimate of a rank's GPU memory in each phase, in bytes. docs/planning.md has its errors."""

from collections import Counter

from hybrid3d.job.job import Job
from hybrid3d.job.role import LOGIT_ROWS, OFFLOAD_WINDOW, Budget, Role
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import GIB, Card
from hybrid3d.planner import sizes
from hybrid3d.planner.kv_cache import cache_bytes_for, working_bytes
from hybrid3d.planner.sizes import Load

Bytes = Counter[str]  # by what they hold
CONTEXT = 2.7 * GIB  # CUDA's, the libraries' workspaces, and vLLM's buffers and graphs
NCCL = 1.5 * GIB  # a guess: never measured on several GPUs
FRAGMENTATION = 0.03


def item_bytes(job: Job) -> int:
    return 4 if job.config.model.dtype == "float32" else 2


def saved_per_token(model: ModelSpec, part: sizes.Part) -> float:
    """The elements that one layer keeps for its backward pass, over all TP ranks."""
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    attention = 5 * q if model.latent else 2 * q + 3 * kv + (q + 2 * kv) * model.family.qk_norm
    mlp = 3 * model.ffn
    if part == "experts" and (moe := model.moe):
        router = 2 * model.hidden + 6 * moe.experts  # in fp32
        routed = moe.per_token * (model.hidden + 4 * moe.width)
        mlp = router + routed + 3 * moe.shared_width
    return 4 * model.hidden + attention + mlp


def activations(job: Job, role: Role, rank: int, load: Load, training: bool) -> float:
    model, layout, item = role.model, role.layout, item_bytes(job)
    budget: Budget = (training and role.update_budget) or role.forward_budget
    prompts = role.training.ppo_mini_batch_size if training and role.training else load.prompts
    count, rows = load.micro_batches(role, prompts, budget)
    own = sizes.parts(model, layout, layout.own_stages(rank))
    layers = {part: own[part] for part in ("dense", "experts") if own[part]}
    one_layer = max(saved_per_token(model, part) for part in layers)
    total = rows * one_layer * item / layout.tp
    if own["output"] and model.head == "tokens":
        logits = min(rows, LOGIT_ROWS) if role.chunk_logits else rows
        own_gradient = training and role.strategy == "fsdp2"
        total += (logits + own_gradient * model.hidden) * model.vocab_size * item / layout.tp
    if not training:
        return total
    kept = sum(n * saved_per_token(model, part) for part, n in layers.items())
    if role.recompute:
        kept, total = (
            sum(layers.values()) * model.hidden,
            total + rows * one_layer * item / layout.tp,
        )
    stored = rows * kept * item / layout.tp * min(count, layout.pp - layout.pp_rank(rank))
    return total + (min(stored, OFFLOAD_WINDOW) if role.offload_activations else stored)


def state(job: Job, role: Role, rank: int) -> tuple[Bytes, Bytes, Bytes]:
    """What the model holds always; besides that in its passes; and besides that in its updates."""
    layout, item, fsdp = role.layout, item_bytes(job), role.strategy == "fsdp2"
    held = sizes.held(role.model, layout, rank)
    always, in_passes, in_updates = Bytes(), Bytes(), Bytes()
    label = {"actor": "weights", "ref": "reference"}.get(role.name, role.name)
    weight_bytes = 4 if fsdp and role.training else item
    (in_passes if role.offloaded else always)[label] = weight_bytes * held.total // layout.shards
    if fsdp:  # the embedding and head, and two layers, or else all of them
        gathered = 3 * held.largest_part if role.fsdp.reshard_after_forward else held.total
        in_passes[label] += item * min(gathered, held.total)
    if not (trained := role.training):
        return always, in_passes, in_updates

    unreduced = (item + 4) * 2 * held.largest_part if fsdp else item * held.largest
    in_updates["gradients"] = 4 * held.total // layout.shards + unreduced
    precision = trained.optim.override_optimizer_config
    moments = [precision.exp_avg_dtype, precision.exp_avg_sq_dtype]
    each = 8 - 2 * moments.count("bf16") * precision.use_precision_aware_optimizer
    if fsdp:
        optimizer = each * held.total // layout.shards
    else:
        expert_dp = layout.tp * layout.dp // (layout.ep * layout.expert_tp)
        optimizer = (each + 4 * (item < 4)) * (held.dense // layout.dp + held.experts // expert_dp)
    where = in_updates if role.optimizer_offloaded else always
    where["optimizer" if role.name == "actor" else label] += optimizer
    return always, in_passes, in_updates


def _generation(job: Job, card: Card, rank: int, resident: Bytes) -> Bytes:
    model, rollout, item = job.actor.model, job.config.rollout, item_bytes(job)
    shard = item * sizes.generation_shard(model, job.generation, rank)
    in_place = job.actor.strategy == "megatron"
    weights = item * sizes.lacking(model, job.generation, rank) if in_place else shard
    shape = model, job.generation.tp, item
    working = working_bytes(*shape, rollout.max_num_batched_tokens, job.max_sequences) - 2 * GIB
    used = resident + Bytes(weights=weights, activations=working)
    useful = cache_bytes_for(*shape, job.max_sequences, rollout.max_model_len)
    allowed = min(useful, rollout.gpu_memory_utilization * card.memory - shard)
    wish = rollout.engine_kwargs.vllm.get("kv_cache_memory_bytes") or allowed
    least = cache_bytes_for(*shape, 1, rollout.max_model_len)
    used["kv_cache"] = int(max(least, min(wish, card.memory - used.total() - 2 * GIB)))
    trained = [role for role in job.roles.values() if role.training and role.strategy == "megatron"]
    gradients = max((4 * sizes.held(r.model, r.layout, rank).total for r in trained), default=0)
    used["gradients"] = max(0, gradients - weights - used["kv_cache"])  # the rest of the lent block
    return used


def phases(job: Job, card: Card, load: Load, rank: int) -> dict[str, Bytes]:
    states = {name: state(job, role, rank) for name, role in job.roles.items()}
    overhead = int(CONTEXT + NCCL * (job.actor.layout.size > 1))
    resident = sum((always for always, _, _ in states.values()), Bytes(other=overhead))
    found = {"generation": _generation(job, card, rank, resident)}
    for name, (_, in_passes, in_updates) in states.items():
        role = job.roles[name]
        for phase, training in [(f"{name} pass", False), (f"{name} update", True)]:
            if role.training or not training:
                found[phase] = resident + in_passes + (in_updates if training else Bytes())
                found[phase]["activations"] = int(activations(job, role, rank, load, training))
                found[phase]["other"] += int(FRAGMENTATION * found[phase].total())
    return found


def fullest(job: Job, card: Card, load: Load) -> dict[str, Bytes]:
    """Each phase on the rank that needs most in it. The first two stages and the last compete."""
    layout = job.actor.layout
    stages = {0, min(1, layout.pp - 1), layout.pp - 1}
    each = [phases(job, card, load, stage * layout.tp * layout.dp) for stage in sorted(stages)]
    return {phase: max((rank[phase] for rank in each), key=Counter.total) for phase in each[0]}
