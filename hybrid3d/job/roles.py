"""Each model's role: its layout, strategy and budgets, from its keys and its config.json."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from hybrid3d.config import Config
from hybrid3d.config.defaults import micro_batch_sizes
from hybrid3d.config.keys import ACTOR, PATH_KEYS, REF, ROLE_KEYS, ROLLOUT
from hybrid3d.config.schema import LogProbPass, Parallel, Trained
from hybrid3d.errors import InputError
from hybrid3d.job.role import Budget, Role
from hybrid3d.models.families import read_json, read_model_spec
from hybrid3d.models.hub import model_folder
from hybrid3d.models.shards import why_not_divisible
from hybrid3d.models.spec import Head, ModelSpec
from hybrid3d.parallel_state.layout import Layout, split_layers

Reader = Callable[[str, str, Head], tuple[Path, ModelSpec]]


def read_model(
    name: str, path: str, head: Head, find: Callable[..., Path] = model_folder
) -> tuple[Path, ModelSpec]:
    folder = find(path, PATH_KEYS[name], weights=False)
    return folder, read_model_spec(folder, head)


def resolve_roles(config: Config, ranks: int, read: Reader) -> dict[str, Role]:
    actor, ref = _actor_and_reference(config, ranks, read)
    roles = [actor, ref, _critic(config, actor, ranks, read), _reward_model(config, ranks, read)]
    return {role.name: _with_strategy(role, config) for role in roles if role}


def _with_strategy(role: Role, config: Config) -> Role:
    key, layout = ROLE_KEYS[role.name], role.layout
    section = attrgetter(key)(config)
    if section.strategy == "megatron":
        fp8 = config.model.fp8 and role.model.head == "tokens"
        return replace(role, transformer_engine=_uses_transformer_engine(config), fp8=fp8)
    if config.model.transformer_engine or config.model.fp8:
        wish = f"actor_rollout_ref.model.{'fp8' if config.model.fp8 else 'transformer_engine'}"
        raise InputError(f"{wish}=true needs {key}.strategy=megatron")
    if role.model.moe and (layout.ep, layout.expert_tp) != (1, layout.tp):
        name, size = ("model", 1) if layout.ep > 1 else ("tensor", layout.tp)
        raise InputError(
            f"under FSDP, {key}.megatron.expert_{name}_parallel_size must be {size}; "
            f"or set {key}.strategy=megatron"
        )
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


@cache  # a search asks for each candidate
def _has_transformer_engine() -> bool:
    return bool(find_spec("transformer_engine"))


def _uses_transformer_engine(config: Config) -> bool:
    wanted, installed = config.model.transformer_engine, _has_transformer_engine()
    if wanted and not installed:
        raise InputError("actor_rollout_ref.model.transformer_engine needs the extra hybrid3d[te]")
    if config.model.fp8 and (wanted is False or not installed):
        raise InputError("actor_rollout_ref.model.fp8 needs Transformer Engine: hybrid3d[te]")
    return installed and wanted is not False


def _layout(parallel: Parallel, key: str, model: ModelSpec, ranks: int) -> Layout:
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


def _expert_sizes(parallel: Parallel, key: str, model: ModelSpec, ranks: int) -> tuple[int, int]:
    """EP and expert TP, for a pipeline stage of `ranks` ranks."""
    tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    ep_key, tp_key = (f"{key}.megatron.expert_{x}_parallel_size" for x in ("model", "tensor"))
    if tp > 1 and (model.moe or model.latent) and not parallel.sequence_parallel:
        raise InputError(f"{key}.megatron.sequence_parallel must be on for this model under TP")
    if not model.moe:
        if ep > 1 or parallel.expert_tensor_parallel_size not in (None, 1, tp):
            raise InputError(f"{ep_key if ep > 1 else tp_key} is set, but the model has no experts")
        return 1, 1
    expert_tp = parallel.expert_tensor_parallel_size or tp
    for name, size, what, whole in (
        (ep_key, ep, "the model's experts", model.moe.experts),
        (tp_key, expert_tp, "an expert's width", model.moe.width),
        (f"{ep_key} x {tp_key}", ep * expert_tp, "the ranks of a pipeline stage", ranks),
    ):
        if whole % size:
            raise InputError(f"{name}={size} does not divide {what} ({whole})")
    return ep, expert_tp


def _budget(section: Any, key: str, prefix: str, dp: int) -> Budget:
    """From the four keys that size one kind of micro-batch; their names begin with `prefix`."""
    tokens = getattr(section, f"{prefix}max_token_len_per_gpu")
    if (
        section.log_prob_use_dynamic_bsz
        if isinstance(section, LogProbPass)
        else section.use_dynamic_bsz
    ):
        return Budget(tokens)
    return Budget(tokens, _sequences(section, key, prefix, dp))


def _sequences(section: Any, key: str, prefix: str, dp: int) -> int:
    per_gpu, total = micro_batch_sizes(section, prefix)
    name = f"{key}.{prefix}micro_batch_size"
    if bool(per_gpu) == bool(total):
        raise InputError(f"without use_dynamic_bsz, set one of {name}_per_gpu and {name}")
    if total and total % dp:
        raise InputError(f"{name}={total} sequences cannot be split over {dp} DP ranks")
    return per_gpu or total // dp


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
    if (replay := config.actor.router_replay.mode == "R3") and not model.moe:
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
    if model.vocab_size < actor.model.vocab_size:
        raise InputError(
            f"critic.model.path: its {model.vocab_size} words do not cover the actor's "
            f"{actor.model.vocab_size}, and the critic reads the actor's token ids"
        )
    trained = _trained(critic, "critic", layout, config)
    sequences = trained["update_budget"].sequences
    if sequences and any(micro_batch_sizes(critic, "forward_")):
        sequences = _sequences(critic, "critic", "forward_", layout.dp)
    return Role(
        "critic",
        folder,
        model,
        layout,
        critic.megatron,
        Budget(critic.forward_max_token_len_per_gpu, sequences),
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
    layout = _layout(section.megatron, key, model, ranks)
    sequences = None if section.use_dynamic_bsz else _sequences(section, key, "", layout.dp)
    budget = Budget(section.forward_max_token_len_per_gpu, sequences)
    return Role("reward_model", folder, model, layout, section.megatron, budget)
