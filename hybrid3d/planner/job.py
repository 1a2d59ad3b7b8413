"""A config, resolved against the models and the number of ranks, and checked as a whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from hybrid3d.config import Config
from hybrid3d.config.schema import LogProbPass, Parallel, Trained
from hybrid3d.config.spellings import BUILT_IN, full
from hybrid3d.errors import InputError
from hybrid3d.models.decoder import Architecture, Head
from hybrid3d.models.families import read_architecture, read_json
from hybrid3d.models.hub import model_folder
from hybrid3d.models.role import Budget, Role
from hybrid3d.models.shards import why_not_divisible
from hybrid3d.parallel_state.layout import GenerationLayout, Layout, split_layers
from hybrid3d.runs.fallbacks import Fallbacks

ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout"))
ROLE_KEYS = {"actor": ACTOR, "ref": REF, "critic": "critic", "reward_model": "reward.reward_model"}
PATH_KEYS = {
    "actor": "actor_rollout_ref.model.path",
    "ref": "actor_rollout_ref.model.path",
    "critic": "critic.model.path",
    "reward_model": "reward.reward_model.model_path",
}
MAX_SEQUENCES = 1024  # by default; past this, more at once no longer pays

# vLLM's arguments that the switch or the log-prob check depends on.
RESERVED_VLLM_ARGUMENTS = {
    "model", "dtype", "load_format", "quantization", "hf_overrides", "worker_cls", "logprobs_mode",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_sleep_mode",
    "distributed_executor_backend", "gpu_memory_utilization", "skip_tokenizer_init", "enable_lora",
    "generation_config", "speculative_config", "cpu_offload_gb", "scheduler_cls",
    "enable_expert_parallel", "moe_backend", "enable_eplb", "enable_return_routed_experts",
    "max_num_seqs", "max_model_len", "max_num_batched_tokens",
}  # fmt: skip


@dataclass(frozen=True)
class Job:
    config: Config
    roles: dict[str, Role]
    generation: GenerationLayout
    max_sequences: int  # at once, in one generation replica
    fallbacks: Fallbacks

    @property
    def actor(self) -> Role:
        return self.roles["actor"]

    @property
    def could_generate_at_training_tp(self) -> bool:
        """And does not already. A lower TP than the user's might not fit."""
        model, tp = self.actor.model, self.actor.layout.tp
        experts_split = not model.mixture or model.mixture.width % tp == 0
        return tp > self.generation.tp and experts_split and not why_not_divisible(model, tp, True)


def read_model(name: str, path: str, head: Head) -> tuple[Path, Architecture]:
    folder = model_folder(path, PATH_KEYS[name], weights=False)
    return folder, read_architecture(folder, head)


Reader = Callable[[str, str, Head], tuple[Path, Architecture]]


def resolve(config: Config, ranks: int, read: Reader = read_model) -> Job:
    """Needs each model's config.json, and no weights."""
    fallbacks = Fallbacks(config)
    fallbacks.apply(config)
    actor, ref = _actor_and_reference(config, ranks, read)
    roles = [actor, ref, _critic(config, actor, ranks, read), _reward_model(config, ranks, read)]
    tp, key = config.rollout.tensor_model_parallel_size, f"{ROLLOUT}.tensor_model_parallel_size"
    if ranks % tp:
        raise InputError(f"{key}={tp} does not divide the number of ranks ({ranks})")
    if problem := why_not_divisible(actor.model, tp, generation=True):
        raise InputError(f"{key}={tp} {problem}")
    by_name = {role.name: _with_strategy(role, config) for role in roles if role}
    whole_experts = _generates_whole_experts(config, actor.model)
    generation = GenerationLayout(tp, by_name["actor"].layout, whole_experts)
    job = Job(config, by_name, generation, _sequences(config, generation), fallbacks)
    _check_lengths(job)
    _check_algorithm(config)
    return job


def _with_strategy(role: Role, config: Config) -> Role:
    key, layout = ROLE_KEYS[role.name], role.layout
    section = attrgetter(key)(config)
    if section.strategy == "megatron":
        fp8 = config.model.fp8 and role.model.head == "tokens"
        return replace(role, transformer_engine=_uses_transformer_engine(config), fp8=fp8)
    if config.model.transformer_engine or config.model.fp8:
        raise InputError(f"{key}.strategy must be megatron for Transformer Engine and FP8")
    if role.model.mixture and (layout.ep, layout.expert_tp) != (1, layout.tp):
        raise InputError(f"{key}.strategy must be megatron for expert parallelism")
    size = section.fsdp_config.fsdp_size
    shards = size if 0 < size < layout.dp else layout.dp
    if layout.dp % shards:
        raise InputError(f"{key}.fsdp_config.fsdp_size={size} does not divide DP ({layout.dp})")
    model = config.critic.model if role.name == "critic" else config.model
    return replace(
        role,
        strategy="fsdp2",
        fsdp=section.fsdp_config,
        layout=replace(layout, shards=shards),
        offload_activations=bool(role.training) and model.enable_activation_offload,
    )


def _uses_transformer_engine(config: Config) -> bool:
    wanted, installed = config.model.transformer_engine, bool(find_spec("transformer_engine"))
    if wanted and not installed:
        raise InputError("actor_rollout_ref.model.transformer_engine needs the extra hybrid3d[te]")
    if config.model.fp8 and (wanted is False or not installed):
        raise InputError("actor_rollout_ref.model.fp8 needs Transformer Engine: hybrid3d[te]")
    return installed and wanted is not False


def _layout(parallel: Parallel, key: str, model: Architecture, ranks: int) -> Layout:
    tp, pp = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    tp_key, pp_key = (f"{key}.megatron.{x}_model_parallel_size" for x in ("tensor", "pipeline"))
    if ranks % (tp * pp):
        raise InputError(
            f"{tp_key} x {pp_key} = {tp} x {pp} does not divide the number of ranks ({ranks}); "
            "see trainer.n_gpus_per_node"
        )
    if problem := why_not_divisible(model, tp):
        raise InputError(f"{tp_key}={tp} {problem}")
    ends = parallel.override_transformer_config
    first, last = ends.num_layers_in_first_pipeline_stage, ends.num_layers_in_last_pipeline_stage
    chunks = parallel.virtual_pipeline_model_parallel_size if pp > 1 else 1
    try:
        stages = split_layers(model.layers, pp * chunks, first, last)
        return Layout(
            tp,
            ranks // (tp * pp),
            stages,
            chunks,
            *_expert_sizes(parallel, key, model, ranks // pp),
        )
    except ValueError as error:
        uneven = " and num_layers_in_{first,last}_pipeline_stage" * bool(first or last)
        uneven += f" and virtual_pipeline_model_parallel_size={chunks}" * (chunks > 1)
        raise InputError(f"{pp_key}={pp}{uneven}: {error}") from None


def _expert_sizes(parallel: Parallel, key: str, model: Architecture, ranks: int) -> tuple[int, int]:
    """EP and expert TP, for a pipeline stage of `ranks` ranks."""
    tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    ep_key, tp_key = (f"{key}.megatron.expert_{x}_parallel_size" for x in ("model", "tensor"))
    if tp > 1 and (model.mixture or model.latent) and not parallel.sequence_parallel:
        raise InputError(f"{key}.megatron.sequence_parallel must be on for this model under TP")
    if not model.mixture:
        if ep > 1 or parallel.expert_tensor_parallel_size not in (None, 1, tp):
            raise InputError(f"{ep_key if ep > 1 else tp_key} is set, but the model has no experts")
        return 1, 1
    expert_tp = parallel.expert_tensor_parallel_size or tp
    for name, size, what, whole in (
        (ep_key, ep, "the model's experts", model.mixture.experts),
        (tp_key, expert_tp, "an expert's width", model.mixture.width),
        (f"{ep_key} x {tp_key}", ep * expert_tp, "the ranks of a pipeline stage", ranks),
    ):
        if whole % size:
            raise InputError(f"{name}={size} does not divide {what} ({whole})")
    return ep, expert_tp


def _generates_whole_experts(config: Config, model: Architecture) -> bool:
    tp, ep = config.rollout.tensor_model_parallel_size, config.rollout.expert_parallel_size
    if ep > 1 and (ep != tp or not model.mixture or model.mixture.experts % ep):
        raise InputError(
            f"{ROLLOUT}.expert_parallel_size={ep} must be 1, or equal the generation TP ({tp}) and "
            "divide the model's experts"
        )
    if ep == 1 and model.mixture and (model.mixture.width % tp or tp > model.mixture.experts):
        raise InputError(f"{ROLLOUT}.tensor_model_parallel_size={tp} cannot split these experts")
    return ep > 1


def _budget(section: Any, key: str, prefix: str, dp: int) -> Budget:
    """From the four keys that size one kind of micro-batch; their names begin with `prefix`."""
    tokens = getattr(section, f"{prefix}max_token_len_per_gpu")
    per_gpu, total = (getattr(section, f"{prefix}micro_batch_size{x}") for x in ("_per_gpu", ""))
    if (
        section.log_prob_use_dynamic_bsz
        if isinstance(section, LogProbPass)
        else section.use_dynamic_bsz
    ):
        return Budget(tokens)
    name = f"{key}.{prefix}micro_batch_size"
    if bool(per_gpu) == bool(total):
        raise InputError(f"without use_dynamic_bsz, set one of {name}_per_gpu and {name}")
    if total and total % dp:
        raise InputError(f"{name}={total} sequences cannot be split over {dp} DP ranks")
    return Budget(tokens, per_gpu or total // dp)


def _trained(section: Trained, key: str, layout: Layout, config: Config) -> dict[str, Any]:
    batch, mini = config.data.train_batch_size, section.ppo_mini_batch_size
    if batch % mini:
        raise InputError(
            f"{key}.ppo_mini_batch_size={mini} does not divide data.train_batch_size={batch}; "
            "both count prompts"
        )
    if section.megatron.overlap_param_gather and not section.megatron.overlap_grad_reduce:
        raise InputError(f"{key}.megatron.overlap_param_gather needs overlap_grad_reduce")
    return {"training": section, "update_budget": _budget(section, key, "ppo_", layout.dp)}


def _actor_and_reference(config: Config, ranks: int, read: Reader) -> tuple[Role, Role | None]:
    folder, model = read("actor", config.model.path, "tokens")
    if (replay := config.actor.router_replay.mode == "R3") and not model.mixture:
        raise InputError(f"{ACTOR}.router_replay.mode is set, but the model has no experts")

    def role(name: str, key: str, section: Any, passes: LogProbPass, passes_key: str) -> Role:
        layout = _layout(section.megatron, key, model, ranks)
        return Role(
            name,
            folder,
            model,
            layout,
            section.megatron,
            _budget(passes, passes_key, "log_prob_", layout.dp),
            config.model.share_prompts,
            config.rollout.temperature,
            section.entropy_from_logits_with_chunking,
            recompute=name == "actor" and config.model.enable_gradient_checkpointing,
            replay_routing=name == "actor" and replay,
            **(_trained(section, key, layout, config) if name == "actor" else {}),
        )

    ref = config.actor_rollout_ref.ref
    actor = role("actor", ACTOR, config.actor, config.rollout, ROLLOUT)
    return actor, role("ref", REF, ref, ref, REF) if config.needs_reference else None


def _critic(config: Config, actor: Role, ranks: int, read: Reader) -> Role | None:
    if not (critic := config.critic).enable:
        return None
    folder, model = read("critic", critic.model.path, "scalar")
    layout = _layout(critic.megatron, "critic", model, ranks)
    if model.vocabulary < actor.model.vocabulary:
        raise InputError(
            f"critic.model.path: its {model.vocabulary} words do not cover the actor's "
            f"{actor.model.vocabulary}, and the critic reads the actor's token ids"
        )
    trained = _trained(critic, "critic", layout, config)
    sequences = trained["update_budget"].sequences
    forward = Budget(
        critic.forward_max_token_len_per_gpu,
        sequences and (critic.forward_micro_batch_size_per_gpu or sequences),
    )
    return Role(
        "critic",
        folder,
        model,
        layout,
        critic.megatron,
        forward,
        config.model.share_prompts,
        recompute=critic.model.enable_gradient_checkpointing,
        **trained,
    )


def _reward_model(config: Config, ranks: int, read: Reader) -> Role | None:
    if not (section := config.reward.reward_model).enable:
        return None
    key = "reward.reward_model"
    folder, model = read("reward_model", section.model_path, "scalar")
    described = read_json(folder / "config.json") if folder.is_dir() else {}
    if len(labels := described.get("id2label") or [0]) != 1:
        raise InputError(f"{key}.model_path: the model has {len(labels)} labels, not one")
    if not (section.use_dynamic_bsz or section.micro_batch_size_per_gpu):
        raise InputError(f"without use_dynamic_bsz, set {key}.micro_batch_size_per_gpu")
    sequences = None if section.use_dynamic_bsz else section.micro_batch_size_per_gpu
    budget = Budget(section.forward_max_token_len_per_gpu, sequences)
    layout = _layout(section.megatron, key, model, ranks)
    return Role("reward_model", folder, model, layout, section.megatron, budget)


def _sequences(config: Config, generation: GenerationLayout) -> int:
    rollout = config.rollout
    per_prompt = rollout.n + (config.algorithm.adv_estimator == "remax")
    filtering = config.algorithm.filter_groups.enable
    prompts = config.data.gen_batch_size if filtering else config.data.train_batch_size
    share = -(-prompts * per_prompt // generation.replicas)
    default = min(max(share, 32), MAX_SEQUENCES)  # a small batch must not slow validation
    if (rollout.max_num_seqs or 0) > rollout.max_num_batched_tokens:
        raise InputError(f"{ROLLOUT}.max_num_seqs must not be above max_num_batched_tokens")
    return rollout.max_num_seqs or min(default, rollout.max_num_batched_tokens)


def _check_lengths(job: Job) -> None:
    data, rollout = job.config.data, job.config.rollout
    longest = data.max_prompt_length + data.max_response_length
    limits = f"data.max_prompt_length + data.max_response_length = {longest}"
    for name, role in job.roles.items():
        if name != "reward_model" and longest > role.model.max_positions:
            raise InputError(
                f"{limits} is more than the {name}'s {role.model.max_positions} positions"
            )
    if not longest <= rollout.max_model_len <= job.actor.model.max_positions:
        raise InputError(
            f"{ROLLOUT}.max_model_len={rollout.max_model_len} must lie between {limits} and the "
            f"model's {job.actor.model.max_positions} positions"
        )
    if (
        not rollout.enable_chunked_prefill
        and rollout.max_num_batched_tokens < rollout.max_model_len
    ):
        raise InputError(
            f"without chunked prefill, {ROLLOUT}.max_num_batched_tokens must be at least "
            f"{rollout.max_model_len}, the longest sequence"
        )
    if reserved := sorted(RESERVED_VLLM_ARGUMENTS & rollout.engine_kwargs.vllm.keys()):
        raise InputError(
            f"{ROLLOUT}.engine_kwargs.vllm.{reserved[0]} is set by hybrid3d, from its own keys"
        )


def _check_algorithm(config: Config) -> None:
    algorithm, extras = config.algorithm, config.reward.reward_kwargs
    for key, names in BUILT_IN.items():
        if (name := attrgetter(full(key))(config)).isidentifier() and name not in names:
            raise InputError(
                f"{full(key)}={name} is none of {', '.join(names)}, nor file.py:function"
            )
    if algorithm.adv_estimator == "gae" and not config.critic.enable:
        raise InputError("algorithm.adv_estimator=gae needs critic.enable=true")
    filtering = algorithm.filter_groups
    if filtering.enable and filtering.metric == "seq_final_reward" and algorithm.use_kl_in_reward:
        raise InputError(
            "algorithm.filter_groups.metric=seq_final_reward: the KL penalty makes nearly every "
            "group differ, so nothing would be filtered; use seq_reward"
        )
    overlong = extras.overlong_buffer_cfg
    if overlong.enable and not 0 < overlong.len <= extras.max_resp_len:
        raise InputError(
            f"reward.reward_kwargs.overlong_buffer_cfg.len={overlong.len} must lie between 1 and "
            f"the response limit ({extras.max_resp_len})"
        )
    if config.trainer.val_only and not config.data.val_files:
        raise InputError("trainer.val_only needs data.val_files")
