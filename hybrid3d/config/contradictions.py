"""Finds settings that are each valid alone but cannot work together, whatever the models are."""

from collections.abc import Iterator

from hybrid3d.config.algorithms import unknown_algorithms
from hybrid3d.config.correction import rejection_rules
from hybrid3d.config.environments import DEFAULT_NAME
from hybrid3d.config.hub_names import is_on_the_hub, parse_hub_name
from hybrid3d.config.keys import ACTOR, ROLLOUT
from hybrid3d.config.limits import MAX_RESPONSES, shorten
from hybrid3d.config.schema import Config, Trained
from hybrid3d.errors import InputError

TOOL_CALL_FORMATS = [
    *("auto", "hermes", "qwen3_coder", "glm", "gpt-oss", "mistral"),
    *("deepseek_v3", "deepseek_v31", "kimi", "olmo3", "llama3_json"),
]
RESERVED_LABELS = "score", "reward", "rule_score", "rm_score", "timed_out", "reward_error"


def contradictions(config: Config) -> list[str]:
    """Return a message for each setting that contradicts another."""
    checks = (
        _files,
        _batches,
        _generation,
        _staleness,
        _algorithm,
        _rewards,
        _functions,
        _distillation,
    )
    return [message for check in checks for message in check(config)]


def _files(config: Config) -> Iterator[str]:
    data = config.data
    if data.train_weights and len(data.train_weights) != len(data.train_files):
        yield (
            f"data.train_weights has {len(data.train_weights)} weights, and needs one for each of "
            f"the {len(data.train_files)} data.train_files"
        )
    elif data.train_weights and not any(data.train_weights):
        yield "data.train_weights are all 0"
    for key, names in ("train_files", data.train_files), ("val_files", data.val_files):
        for name in filter(is_on_the_hub, names):
            try:
                parsed = parse_hub_name(name)
            except InputError as error:
                yield f"data.{key}: {error}"
                continue
            if key == "val_files" and not parsed.says_which_rows:
                yield f"data.val_files: {name} would be its training rows; add a split, as in :test"


def _batches(config: Config) -> Iterator[str]:
    data, n = config.data, config.rollout.n
    name = max("train_batch_size", "gen_batch_size", key=lambda each: getattr(data, each))
    if (prompts := getattr(data, name)) * n > MAX_RESPONSES:
        yield (
            f"data.{name} x {ROLLOUT}.n = {prompts} x {n}: "
            f"a batch may have at most {MAX_RESPONSES} responses"
        )
    yield from _updates(config.actor, ACTOR, data.train_batch_size)
    if config.critic.enable:
        yield from _updates(config.critic, "critic", data.train_batch_size)
    if config.trainer.val_only and not data.val_files:
        yield "trainer.val_only needs data.val_files"


def _updates(section: Trained, key: str, batch: int) -> Iterator[str]:
    if batch % (mini := section.ppo_mini_batch_size):
        yield (
            f"{key}.ppo_mini_batch_size={mini} does not divide data.train_batch_size={batch}; "
            "both count prompts"
        )
    if section.megatron.overlap_param_gather and not section.megatron.overlap_grad_reduce:
        yield f"{key}.megatron.overlap_param_gather needs overlap_grad_reduce"


def _generation(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if rollout.max_model_len <= config.data.max_prompt_length:
        yield (
            f"{ROLLOUT}.max_model_len={rollout.max_model_len} leaves no room for a response after "
            f"data.max_prompt_length={config.data.max_prompt_length}"
        )
    if (rollout.max_num_seqs or 0) > rollout.max_num_batched_tokens:
        yield f"{ROLLOUT}.max_num_seqs must not be above max_num_batched_tokens"
    if rollout.agent.environment and rollout.agent.function:
        yield (
            f"{ROLLOUT}.agent.environment and .function would each be the default loop; name the "
            "environment under agent.environments, and in its rows' agent_name"
        )
    if rollout.agent.environment and DEFAULT_NAME in rollout.agent.environments:
        yield f"{ROLLOUT}.agent.environments.{DEFAULT_NAME}: agent.environment has that name"
    if rollout.has_agents and rollout.multi_turn.format not in TOOL_CALL_FORMATS:
        yield (
            f"{ROLLOUT}.multi_turn.format={shorten(rollout.multi_turn.format)}: hybrid3d supports "
            f"only {', '.join(TOOL_CALL_FORMATS)}"
        )


def _staleness(config: Config) -> Iterator[str]:
    """Refuse partial rollouts that start more prompts than can be trained on in time."""
    v1 = config.trainer.v1
    ahead, threshold = v1.colocate_async.num_warmup_batches, v1.sampler.max_off_policy_threshold
    if config.partial_rollouts and threshold and ahead > threshold - 1:
        yield (
            f"trainer.v1.colocate_async.num_warmup_batches={ahead:g} must be at least 1 below "
            f"trainer.v1.sampler.max_off_policy_threshold={threshold}, as each batch ahead waits "
            "for one more step"
        )


def _algorithm(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    yield from unknown_algorithms(config)
    keys, weights = algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights
    if algorithm.adv_estimator == "gdpo" and (not keys or len(weights) not in (0, len(keys))):
        yield (
            "gdpo needs algorithm.gdpo_reward_keys, which lists keys that the reward function "
            "returns, and either no algorithm.gdpo_reward_weights or one for each"
        )
    try:
        rejection_rules(algorithm.rollout_correction)
    except InputError as error:
        yield str(error)
    if algorithm.adv_estimator == "gae" and config.uses_rewards and not config.critic.enable:
        yield "algorithm.adv_estimator=gae needs critic.enable=true"


def _rewards(config: Config) -> Iterator[str]:
    algorithm, extras = config.algorithm, config.reward.reward_kwargs
    filtering, overlong = algorithm.filter_groups, extras.overlong_buffer_cfg
    if filtering.enable and filtering.metric == "seq_final_reward" and algorithm.use_kl_in_reward:
        yield (
            "algorithm.filter_groups.metric=seq_final_reward: the KL penalty makes nearly every "
            "group differ, so nothing would be filtered; use seq_reward"
        )
    if overlong.enable and not 0 < overlong.len <= extras.max_resp_len:
        yield (
            f"reward.reward_kwargs.overlong_buffer_cfg.len={overlong.len} must lie between 1 and "
            f"the response limit ({extras.max_resp_len})"
        )


def _functions(config: Config) -> Iterator[str]:
    if not (listed := config.reward.functions):
        return
    if config.reward.custom_reward_function.path:
        yield "set custom_reward_function.path or reward.functions, but not both; list it there"
    if not any(each.weight for each in listed.values()):
        yield "reward.functions: all weights are 0, so no response would have a score"
    for label in listed:
        if label in RESERVED_LABELS:
            yield f"reward.functions.{label}: hybrid3d logs a figure of that name; choose another"


def _distillation(config: Config) -> Iterator[str]:
    """Refuse distillation without a teacher for each row, or with a loss that cannot learn."""
    section, key = config.distillation, "distillation.distillation_loss"
    if not section.enabled:
        return
    if not (teachers := section.teachers):
        yield "distillation needs distillation.teacher_models.teacher_model.model_path"
    for name, each in section.teacher_models.items():
        if each.key and not each.model_path and name != "teacher_model":  # verl's has a default.
            yield f"distillation.teacher_models.{name} has no model_path"
    keys = {each.key for each in teachers.values()} - {None}
    if len(keys) < len(teachers) > 1:
        yield "each of several distillation.teacher_models needs a key of its own"
    loss = section.distillation_loss
    if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        yield (
            f"{key}.loss_mode={loss.loss_mode} needs {key}.use_policy_gradient=true, as its own "
            "gradient does not depend on the teacher"
        )
    if not loss.use_task_rewards and (
        config.critic.enable or config.algorithm.filter_groups.enable
    ):
        yield f"a critic and algorithm.filter_groups need {key}.use_task_rewards=true"
