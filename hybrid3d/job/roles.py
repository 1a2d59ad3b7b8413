"""Resolves the actor, reference, critic and reward model from the config and each config.json."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from hybrid3d.config import Config
from hybrid3d.config.algorithms import TOKEN_BASELINES
from hybrid3d.config.defaults import micro_batch_sizes
from hybrid3d.config.keys import ACTOR, PATH_KEYS, REF, ROLE_KEYS, ROLLOUT, TEACHER, path_key
from hybrid3d.config.schema import LogProbPass, Model, Trained
from hybrid3d.errors import InputError
from hybrid3d.job.budgets import read_budget, sequences_per_rank
from hybrid3d.job.layouts import EP, EXPERT_TP, training_layout
from hybrid3d.job.lora import with_adapters
from hybrid3d.job.role import Budget, Role, TopK
from hybrid3d.job.vision import actor_loads_tower, with_towers
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.hub import model_folder
from hybrid3d.models.spec import Head, ModelSpec
from hybrid3d.parallel_state.layout import Layout

# Takes a role's name, a model's path or Hub id, its head, and the overrides of its config.json.
# Returns its folder and architecture.
Overrides = Mapping[str, Any]
Reader = Callable[[str, str, Head, Overrides], tuple[Path, ModelSpec]]


def read_model(
    name: str, path: str, head: Head, overrides: Overrides, find: Callable[..., Path] = model_folder
) -> tuple[Path, ModelSpec]:
    """Return the folder and architecture of the model for the role `name`, without its weights."""
    folder = find(path, path_key(name), weights=False)
    return folder, read_model_spec(folder, head, overrides)


def overrides_key(name: str) -> str:
    """Return the key whose values replace those in the config.json of the actor or the critic."""
    return PATH_KEYS[name].replace(".path", ".override_config")


def model_path(config: Config, name: str) -> str:
    """Return the path or the Hub id of a role's model."""
    teacher = config.distillation.teachers.get(name)
    return str(teacher.model_path) if teacher else attrgetter(PATH_KEYS[name])(config)


def read_role(config: Config, name: str, read: Reader) -> tuple[Path, ModelSpec]:
    """Return the folder and architecture of a role's model, without adapters."""
    overrides = attrgetter(overrides_key(name))(config) if name in ("actor", "critic") else {}
    head: Head = "scalar" if name in ("critic", "reward_model") else "tokens"
    if config.command == "rm":
        head = "reward"
    return read(name, model_path(config, name), head, overrides)


def resolve_roles(config: Config, ranks: int, read: Reader) -> dict[str, Role]:
    """Return, by name, the role of each model that the config needs, laid out on `ranks` ranks."""
    actor, ref = _actor_and_reference(config, ranks, read)
    roles = [actor, ref, _critic(config, actor, ranks, read), _reward_model(config, ranks, read)]
    named = {role.name: role for role in roles if role}
    named |= {n: _teacher(config, n, actor, ranks, read) for n in config.distillation.teachers}
    named = with_towers(named, config)
    return {name: _with_strategy(role, config) for name, role in named.items()}


def _with_strategy(role: Role, config: Config) -> Role:
    """Return the role with the settings of its training backend, Megatron or FSDP2, filled in."""
    key, layout = ROLE_KEYS[role.name], role.layout
    section = attrgetter(key)(config)
    if section.strategy == "megatron":
        fp8 = config.model.fp8 and role.name in ("actor", "ref")
        return replace(role, transformer_engine=_uses_transformer_engine(config.model), fp8=fp8)
    if config.model.transformer_engine or config.model.fp8:
        setting = f"actor_rollout_ref.model.{'fp8' if config.model.fp8 else 'transformer_engine'}"
        raise InputError(f"{setting}=true needs {key}.strategy=megatron")
    if role.model.moe and (layout.ep, layout.expert_tp) != (1, layout.tp):
        name, size = (EP, 1) if layout.ep > 1 else (EXPERT_TP, layout.tp)
        raise InputError(f"under FSDP, {key}.{name} must be {size}; or set {key}.strategy=megatron")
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


@cache  # the planner's search asks for each candidate
def _has_transformer_engine() -> bool:
    return bool(find_spec("transformer_engine"))


def _uses_transformer_engine(model: Model) -> bool:
    wanted = model.transformer_engine
    installed = _has_transformer_engine()
    if wanted and not installed:
        raise InputError("actor_rollout_ref.model.transformer_engine needs the extra hybrid3d[te]")
    if model.fp8 and (wanted is False or not installed):
        raise InputError("actor_rollout_ref.model.fp8 needs Transformer Engine: hybrid3d[te]")
    return installed and wanted is not False


def _training_fields(section: Trained, key: str, layout: Layout) -> dict[str, Any]:
    """Return the update settings of the actor or the critic, as fields of its `Role`."""
    return {"training": section, "update_budget": read_budget(section, key, "ppo_", layout)}


def _actor_and_reference(config: Config, ranks: int, read: Reader) -> tuple[Role, Role | None]:
    folder, model = read_role(config, "actor", read)
    model = model.with_tower(actor_loads_tower(config, model))
    if (replay := config.actor.router_replay.mode != "disabled") and not model.moe:
        raise InputError(f"{ACTOR}.router_replay.mode is set, but the model has no experts")
    if replay and all(x.mixer.sliding_window or not x.mixer.rope for x in model.layer_counts):
        raise InputError(f"{ACTOR}.router_replay.mode needs a layer with full attention")

    baselines = config.uses_rewards and config.algorithm.adv_estimator in TOKEN_BASELINES

    def role(name: str, key: str, section: Any, passes: LogProbPass, passes_key: str) -> Role:
        layout = training_layout(section.megatron, key, model, ranks)
        return Role(
            name,
            folder,
            model,
            layout,
            section.megatron,
            read_budget(passes, passes_key, "log_prob_", layout),
            config.model.share_prompts,
            config.rollout.temperature,
            section.entropy_from_logits_with_chunking,
            recompute=name == "actor" and config.model.enable_gradient_checkpointing,
            replay_routing=name == "actor" and replay,
            sum_pi_squared=name == "actor" and baselines,
            **(_training_fields(section, key, layout) if name == "actor" else {}),
        )

    ref = config.actor_rollout_ref.ref
    actor = role("actor", ACTOR, config.actor, config.rollout, ROLLOUT)
    if config.lora_spelling:  # The reference is then the actor, with its adapters as they began.
        adapted = with_adapters(config, model)
        _check_each_stage_learns(adapted.model, actor.layout)
        _check_expert_adapters_split(adapted.model, actor.layout)
        return replace(actor, model=adapted.model, adapter_init=adapted.init), None
    return actor, role("ref", REF, ref, ref, REF) if config.needs_reference else None


def _check_each_stage_learns(model: ModelSpec, layout: Layout) -> None:
    assert model.lora
    adapted = {module.split(".")[2] for module in model.lora.targets if module.count(".") > 2}
    for stage in range(len(layout.stages)):
        if adapted.isdisjoint(map(str, layout.layers(stage))):
            raise InputError(f"no layer of pipeline stage {stage} is among LoRA's target_modules")


def _check_expert_adapters_split(model: ModelSpec, layout: Layout) -> None:
    assert model.lora
    if model.hidden_size % layout.expert_tp and model.lora.adapts_experts:
        raise InputError(
            f"{ACTOR}.{EXPERT_TP}={layout.expert_tp} does not divide the hidden size "
            f"({model.hidden_size}), as LoRA on routed experts needs"
        )


def _teacher(config: Config, name: str, actor: Role, ranks: int, read: Reader) -> Role:
    (folder, model), section = read_role(config, name, read), config.distillation.teacher
    layout, vocab_size = (
        training_layout(section.megatron, TEACHER, model, ranks),
        actor.model.vocab_size,
    )
    if model.vocab_size < vocab_size:
        raise InputError(
            f"{path_key(name)}: its vocabulary of {model.vocab_size} is smaller than the actor's "
            f"{vocab_size}, and a teacher reads the actor's token ids"
        )
    if (count := config.distillation.top_k) > vocab_size:
        raise InputError(f"distillation.distillation_loss.topk={count} is above {vocab_size} ids")
    return Role(
        "teacher",
        folder,
        model,
        layout,
        section.megatron,
        read_budget(section, TEACHER, "log_prob_", layout),
        config.model.share_prompts,
        chunk_logits=section.entropy_from_logits_with_chunking,
        top_k=TopK(count, vocab_size),
    )


def _critic(config: Config, actor: Role, ranks: int, read: Reader) -> Role | None:
    if not (critic := config.critic).enable:
        return None
    folder, model = read_role(config, "critic", read)
    layout = training_layout(critic.megatron, "critic", model, ranks)
    if model.vocab_size < actor.model.vocab_size:
        raise InputError(
            f"critic.model.path: its vocabulary of {model.vocab_size} is smaller than the actor's "
            f"{actor.model.vocab_size}, and the critic reads the actor's token ids"
        )
    trained = _training_fields(critic, "critic", layout)
    sequences = trained["update_budget"].sequences
    if sequences and any(micro_batch_sizes(critic, "forward_")):
        sequences = sequences_per_rank(critic, "critic", "forward_", layout.cp_groups)
    return Role(
        "critic",
        folder,
        model,
        layout,
        critic.megatron,
        Budget(critic.forward_max_token_len_per_gpu * layout.cp, sequences),
        config.model.share_prompts,
        recompute=critic.model.enable_gradient_checkpointing,
        **trained,
    )


def _reward_model(config: Config, ranks: int, read: Reader) -> Role | None:
    if not (section := config.reward.reward_model).enable:
        return None
    key = "reward.reward_model"
    folder, model = read_role(config, "reward_model", read)
    if len(labels := model.config.get("id2label") or [0]) != 1:
        raise InputError(f"{key}.model_path: the model has {len(labels)} labels, not one")
    layout = training_layout(section.megatron, key, model, ranks)
    sequences = (
        None if section.use_dynamic_bsz else sequences_per_rank(section, key, "", layout.cp_groups)
    )
    budget = Budget(section.forward_max_token_len_per_gpu * layout.cp, sequences)
    return Role("reward_model", folder, model, layout, section.megatron, budget)
