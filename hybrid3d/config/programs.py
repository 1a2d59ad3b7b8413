"""Which config keys each `hybrid3d` command uses, and which a user's own loop does."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config.defaults import is_left_out
from hybrid3d.config.keys import ACTOR, PATH_KEYS, matches
from hybrid3d.config.limits import MAX_COUNT
from hybrid3d.config.schema import Config
from hybrid3d.config.verl import sft_keys


class Program(NamedTuple):
    """The config keys that a command or a user's own loop ignores, and those that it overrides."""

    why_unused: Callable[[str], str] = lambda key: ""  # "" for a key that the program acts on
    keeps_unused: bool = True  # else they are checked, and then go back to their defaults
    settings: Callable[[Config], Mapping[str, Any]] = lambda config: {}  # win over the user's
    defaults: Mapping[str, Any] = {}  # in place of the schema's
    rename: Callable[[str], str] = str  # from the program's own names for keys to the usual ones
    command: str = "train"  # `Config` tells from this which models, rows and rewards it needs.
    has_own_loop: bool = False


SFT_ONLY = (
    "data.max_length data.messages_key data.tools_key data.enable_thinking_key "
    "data.ignore_input_ids_mismatch"
)


def _why_training_ignores(key: str) -> str:
    if matches(key, SFT_ONLY):
        return "only `hybrid3d sft` uses it"
    if matches(key, "dpo.*"):
        return "only `hybrid3d dpo` uses it"
    return ""


TRAINING = Program(_why_training_ignores)

# In a user's own program, these keys act only through `hybrid3d.run`.
LOOP_KEYS = (
    "trainer.val_before_train trainer.test_freq trainer.save_freq trainer.logger "
    "trainer.keep_samples trainer.log_val_generations trainer.rollout_data_dir"
)
# Only the step of `hybrid3d train` reads these.
TRAINER_KEYS = (
    "algorithm.gamma algorithm.lam algorithm.norm_adv_by_std_in_grpo algorithm.kl_* "
    "algorithm.gdpo_* @actor.tau_* "
    "algorithm.rollout_correction.* @actor.clip_ratio* @actor.entropy_coeff @actor.kl_loss_* "
    "@actor.policy_loss.* @actor.skip_zero_advantages critic.cliprange_value trainer.critic_warmup "
    "distillation.distillation_loss.* dpo.* "
) + SFT_ONLY
TOP_K_KEYS = "distillation.distillation_loss.loss_mode distillation.distillation_loss.topk"


def _why_own_loop_ignores(key: str) -> str:
    if matches(key, TRAINER_KEYS) and not matches(key, TOP_K_KEYS):
        return "unless your loop reads session.config"
    return ""


IMAGE_KEYS = "data.image_key data.allow_image_urls data.max_image_pixels data.mm_processor_kwargs*"
SFT_KEYS = (
    "data.*_files data.train_batch_size data.val_batch_size data.*_max_samples data.shuffle "
    f"data.train_weights {IMAGE_KEYS} @actor.freeze_vision_tower "
    "data.seed data.truncation data.filter_overlong_prompts data.apply_chat_template_kwargs* "
    "@model.* @strategy @nccl_timeout @actor.strategy @actor.optim.* @actor.megatron.* "
    "@actor.fsdp_config.* @actor.checkpoint.* @actor.use_dynamic_bsz @actor.ppo_max_token_* "
    "@actor.ppo_micro_* @actor.loss_* @actor.entropy_from_logits_with_chunking trainer.nnodes "
    "trainer.n_gpus_per_node trainer.device trainer.total_* trainer.val_before_train "
    "trainer.val_only trainer.*_freq trainer.max_* trainer.resume_* trainer.*_name "
    "trainer.default_local_dir trainer.logger "
) + SFT_ONLY


NOT_FOR_PAIRS = "data.messages_key @actor.loss_*"


def _supervised_settings(whole_model_lr: float, lora_lr: float, config: Config) -> dict[str, Any]:
    """Return the settings that follow from a supervised job's keys.

    A step is one update on all of its rows, in which any token but the first may be trained. As in
    verl, the last step is always saved and validated. The default rate suits what is trained.
    """
    settings: dict[str, Any] = {
        "data.max_prompt_length": 1,
        "data.max_response_length": config.data.max_length - 1,
        f"{ACTOR}.ppo_mini_batch_size": config.data.train_batch_size,
    }
    for name in "save_freq", "test_freq":
        if getattr(config.trainer, name) in (-1, 0):
            settings[f"trainer.{name}"] = MAX_COUNT
    if is_left_out(config, rate := f"{ACTOR}.optim.lr"):
        settings[rate] = lora_lr if config.lora_spelling else whole_model_lr
    return settings


def _supervised(
    command: str,
    keys: str,
    except_keys: str,
    rates: tuple[float, float],
    defaults: Mapping[str, Any],
) -> Program:
    """Return a program that takes SFT's names. `rates` are for a whole model and for LoRA."""

    def why_unused(key: str) -> str:
        if matches(key, keys) and not matches(key, except_keys):
            return ""
        return f"`hybrid3d {command}` does not use it"

    return Program(
        why_unused,
        keeps_unused=False,
        settings=partial(_supervised_settings, *rates),
        # Each command has a folder of its own, so that one can follow another.
        defaults=sft_keys.DEFAULTS | {"trainer.experiment_name": command, **defaults},
        rename=sft_keys.renamed,
        command=command,
    )


SFT_RATES = sft_keys.WHOLE_MODEL_LR, sft_keys.LORA_LR
DPO_RATES = 1e-6, 1e-5
PAIR_DEFAULTS = {"data.train_batch_size": 64, "trainer.total_epochs": 1}  # More epochs overfit.
NOT_FOR_RM = f"{NOT_FOR_PAIRS} data.ignore_input_ids_mismatch *.entropy_from_logits_with_chunking"

SFT = _supervised("sft", SFT_KEYS, "dpo.*", SFT_RATES, {})
DPO = _supervised("dpo", f"{SFT_KEYS} dpo.* @ref.*", NOT_FOR_PAIRS, DPO_RATES, PAIR_DEFAULTS)
RM = _supervised("rm", SFT_KEYS, NOT_FOR_RM, SFT_RATES, PAIR_DEFAULTS)
PROGRAMS = {program.command: program for program in (TRAINING, SFT, DPO, RM)}


def own_loop(command: str) -> Program:
    """Return the `Program` of a user's loop that takes the keys of a `hybrid3d` command."""
    if command not in PROGRAMS:
        raise ValueError(f"command must be one of {', '.join(PROGRAMS)}, not {command!r}")
    program = PROGRAMS[command]._replace(has_own_loop=True)
    if command == "train":
        return program._replace(why_unused=_why_own_loop_ignores)
    return program


EVALUATION_KEYS = (
    "data.val_* data.max_*_length data.filter_overlong_prompts data.truncation "
    f"data.prompt_key data.reward_fn_key {IMAGE_KEYS} @model.load_vision_tower "
    "data.shuffle data.seed data.apply_chat_template_kwargs* reward.* @nccl_timeout "
    "@model.override_config* @model.*adapter_path "
    "@model.path @model.dtype @model.trust_remote_code @model.custom_chat_template "
    "@rollout.name @rollout.seed @rollout.ignore_eos @rollout.val_kwargs.* "
    "@rollout.*_parallel_size @rollout.gpu_memory_utilization @rollout.max_* @rollout.enable_* "
    "@rollout.decode_steps @rollout.enforce_eager @rollout.engine_kwargs.* trainer.nnodes "
    "trainer.n_gpus_per_node trainer.device trainer.validation_data_dir trainer.default_local_dir "
    "trainer.*_name @rollout.fused_decode @rollout.speculative_tokens "
    "@rollout.kv_cache_dtype trainer.val_only "
    "@rollout.stop* @rollout.multi_turn.* @rollout.agent.*"
)


def evaluation(checkpoint: Path | None) -> Program:
    """Return the keys that `hybrid3d eval` ignores and overrides, as a `Program`.

    If `checkpoint` is given, it replaces the actor's model path.
    """
    settings: dict[str, Any] = {"trainer.val_only": True}
    if checkpoint:
        settings[PATH_KEYS["actor"]] = str(checkpoint / "actor" / "huggingface")

    def why_unused(key: str) -> str:
        if checkpoint and matches(key, "@model.path @model.*adapter_path"):
            return "the checkpoint has the model"
        return "" if matches(key, EVALUATION_KEYS) else "`hybrid3d eval` does not use it"

    return Program(why_unused, keeps_unused=False, settings=lambda _: settings, command="eval")
