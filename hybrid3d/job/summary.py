"""Describes a job's parallel layouts and batch sizes for the user, with their units."""

from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.job.schedule import schedule_of
from hybrid3d.models.lora import is_stacked


def summarize(job: Job, device: str, dtype: str) -> list[str]:
    """Return the lines about ranks, layouts and batches that `train` and `plan` print first."""
    data, n, generation = job.config.data, job.config.rollout.n, job.generation
    groups = generation.groups()
    shown = " ".join(str(group).replace(" ", "") for group in groups[:8])
    shown += " ..." if len(groups) > 8 else ""
    longest = data.max_prompt_length + data.max_response_length
    rows = {
        "ranks": f"{generation.training.size} on {device}, in {dtype}",
        "generation": (
            f"TP{generation.tp} x {generation.replicas} replicas {shown}; "
            f"up to {job.max_sequences} sequences at once in each"
            + f"; experts EP{generation.ep} over {generation.dp} replicas"
            * (generation.dp > 1)
        ),
        "step": (
            f"{data.train_batch_size} prompts x {n} samples = {data.train_batch_size * n} "
            f"responses, of up to {data.max_prompt_length} + {data.max_response_length} tokens"
        ),
    }
    if not job.config.generates:
        del rows["generation"]
        rows["step"] = f"{data.train_batch_size} rows of up to {longest} tokens"
    if job.config.has_pairs:
        n = 2
        rows["step"] = f"{data.train_batch_size} pairs of up to {longest} tokens on each side"
    if lora := job.actor.model.lora:
        rows["LoRA"] = f"rank {lora.rank}, alpha {lora.alpha:g}, on {len(lora.targets)} matrices"
        if lora.adapts_experts:
            stacks = sum(map(is_stacked, lora.targets))
            rows["LoRA"] += f", of which {stacks} stack the routed experts"
    if job.actor.model.vision:
        rows["vision tower"] = _describe_tower(job)
    if job.config.partial_rollouts:
        rows["step"] += f"; partial rollouts, {schedule_of(job.config).in_flight} prompts in flight"
    for name, role in job.roles.items():
        fsdp = f"; FSDP2 over {role.layout.shards}" if role.strategy == "fsdp2" else "; Megatron"
        rows[name] = f"{role.layout}{fsdp}; forward micro-batches of {role.forward_budget}"
        if trained := role.training:
            responses = trained.ppo_mini_batch_size * n
            updates = data.train_batch_size // trained.ppo_mini_batch_size * trained.ppo_epochs
            rows[f"{name} update"] = (
                f"{updates} update{'s' * (updates > 1)} of {responses} responses "
                f"({trained.ppo_mini_batch_size} prompts) per step; up to "
                f"{-(-responses * longest // role.layout.dp)} tokens per rank in each, "
                f"in micro-batches of {role.update_budget}"
            )
    return [f"{name:<13} {text}" for name, text in rows.items()]


def _describe_tower(job: Job) -> str:
    tower = job.actor.model.tower
    if not tower:
        return "not loaded, so the job can have no images"
    text = f"{tower.size / 1e6:,.0f}M parameters; {_tower_state(job.actor)}"
    if critic := job.roles.get("critic"):
        text += f"; the critic's is {_tower_state(critic)}"
    return text


def _tower_state(role: Role) -> str:
    if not role.trains_tower:
        return "frozen"
    return "has LoRA adapters" if role.model.lora else "trained"
