"""Combines a job's memory and time estimates, and says what to change if it does not fit."""

from typing import NamedTuple

from hybrid3d.config.defaults import is_left_out
from hybrid3d.config.keys import ACTOR, REF, ROLE_KEYS, ROLLOUT, TEACHER
from hybrid3d.job.job import Job
from hybrid3d.job.layouts import CP, GENERATION_EP, GENERATION_TP, PP, TP
from hybrid3d.parallel_state.cluster import GIB, Cluster
from hybrid3d.planner import host, memory, timing
from hybrid3d.planner.load import Load
from hybrid3d.planner.sizes import generation_parameters

PARAM_OFFLOAD, OPTIMIZER_OFFLOAD = "megatron.param_offload", "megatron.optimizer_offload"
HOST_ADAM = "optim.override_optimizer_config.optimizer_cpu_offload"


class Estimate(NamedTuple):
    """Holds a job's estimated memory and seconds, and whether it fits on the GPUs and the hosts."""

    memory: dict[str, memory.Bytes]  # of the fullest GPU, by phase
    seconds: dict[str, float]
    host: memory.Bytes  # of the fullest node
    fits_gpu: bool
    fits_host: bool

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fits_host

    @property
    def peak(self) -> int:
        return max(phase.total() for phase in self.memory.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())


def estimate(job: Job, cluster: Cluster, load: Load, margin: float = 1) -> Estimate:
    """Estimate a job's memory and time, and whether it fits in the fraction `margin` of each GPU.

    Token budgets count as configured. If their reduction after running out of memory counted too,
    the search would raise them again on a restart.
    """
    card = cluster.card
    phases = memory.fullest(job, cluster, load)
    fits = all(
        each.total() <= card.memory * (1 if name == "generation" else margin)
        for name, each in phases.items()
    )
    fits &= not _weights_exceed_utilization(job, cluster)
    seconds = timing.step(job, cluster, load, phases.get("generation", memory.Bytes())["kv_cache"])
    on_host = host.fullest_node(job, cluster, load)
    return Estimate(phases, seconds, on_host, fits, on_host.total() <= cluster.host_memory)


def _weights_exceed_utilization(job: Job, cluster: Cluster) -> bool:
    """Return whether vLLM's weights alone fill the memory that `gpu_memory_utilization` allows."""
    rollout = job.config.rollout
    shard = memory.item_bytes(job) * generation_parameters(job.actor.model, job.generation, 0)
    by_utilization = "kv_cache_memory_bytes" not in rollout.engine_kwargs.vllm
    by_utilization &= job.config.generates
    return by_utilization and shard >= rollout.gpu_memory_utilization * cluster.card.memory


def advice_to_fit(job: Job, cluster: Cluster, found: Estimate) -> list[str]:
    """Suggest changes to a job that does not fit, on the GPUs first and then on the hosts."""
    for_gpu = [] if found.fits_gpu else gpu_advice(job, cluster, found)
    return for_gpu + ([] if found.fits_host else host_advice(job, cluster, found))


def host_advice(job: Job, cluster: Cluster, found: Estimate) -> list[str]:
    """Suggest changes that free host memory, starting with the one that frees the most."""
    changes = {
        "batch": "lower data.train_batch_size" + ", or raise DP or PP" * job.actor.replay_routing,
        "offload": "turn off optimizer_offload, optimizer_cpu_offload or param_offload",
        "activations": "use recomputation instead of enable_activation_offload",
    }
    if job.config.actor.checkpoint.async_save:
        changes["checkpoint"] = f"set {ACTOR}.checkpoint.async_save=false"
    over = found.host.total() - cluster.host_memory
    useful = [
        changes[k] for k, size in found.host.most_common() if k in changes and size > over / 2
    ]
    return [*useful, "use more nodes, or nodes with more host memory"]


def gpu_advice(job: Job, cluster: Cluster, found: Estimate) -> list[str]:
    """Suggest changes that free GPU memory, starting with the one that frees the most."""
    phase, parts = max(found.memory.items(), key=lambda each: each[1].total())
    if _weights_exceed_utilization(job, cluster) and parts.total() <= cluster.card.memory:
        return [f"raise {GENERATION_TP} or {ROLLOUT}.gpu_memory_utilization"]
    over, role = parts.total() - cluster.card.memory, job.roles.get(phase.split()[0], job.actor)
    updating, key = phase.endswith("update"), ROLE_KEYS[role.name]
    longest = job.config.data.max_prompt_length + job.config.data.max_response_length
    budget = (updating and role.update_budget) or role.forward_budget
    shorter = (
        f"lower the token budget under {key}" if longest < budget.tokens else f"raise {key}.{CP}"
    )
    options = [
        (parts["activations"] * (phase != "generation"), shorter),
        (parts["activations"] * (phase == "generation"), f"lower {ROLLOUT}.max_num_batched_tokens"),
        (parts["optimizer"] * (phase == "actor update"), f"set {ACTOR}.{HOST_ADAM}=true"),
        (
            parts["activations"] * (updating and not role.recompute),
            "set actor_rollout_ref.model.enable_gradient_checkpointing=true",
        ),
        (
            parts["activations"] * (updating and role.trains_tower),
            f"set {key}.freeze_vision_tower=true",
        ),
        (parts["reference"] * (role.name != "ref"), f"set {REF}.{PARAM_OFFLOAD}=true"),
        (parts["teacher"] * (role.name != "teacher"), f"set {TEACHER}.{PARAM_OFFLOAD}=true"),
        (parts["optimizer"] * (phase != "actor update"), f"set {ACTOR}.{OPTIMIZER_OFFLOAD}=true"),
        (parts["critic"] * (role.name != "critic"), f"set critic.{OPTIMIZER_OFFLOAD}=true"),
        (
            parts["weights"] * (phase == "generation"),
            f"raise {GENERATION_TP}" + f" or {GENERATION_EP}" * bool(job.actor.model.moe),
        ),
    ]
    if not job.actor.model.lora:
        saved = (
            parts["optimizer"] + parts["gradients"] * (role.name == "actor") + parts["reference"]
        )
        options.append((saved, "train only adapters: actor_rollout_ref.model.lora_rank=32"))
    elif job.actor.model.lora.adapts_experts and not job.actor.adapter_init.folder:
        saved = parts["optimizer"] + parts["gradients"] * (role.name == "actor")
        section = "model.lora" if job.config.lora_spelling == "megatron" else "model"
        key = f"actor_rollout_ref.{section}.exclude_modules"
        options.append((saved, f"lower LoRA's rank, or add '*.experts.*' to {key}"))
    useful = [text for size, text in sorted(options, reverse=True) if size > max(over / 2, GIB)]
    sizes_open = all(is_left_out(job.config, f"{ACTOR}.{size}") for size in (TP, PP))
    last = (
        f"use more than {cluster.ranks} GPUs" if sizes_open else "raise TP or PP, or use more GPUs"
    )
    return [*useful, last]
