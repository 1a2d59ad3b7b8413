"""Resolves a config against its models and the number of ranks, and checks it as a whole."""

import re
from dataclasses import dataclass
from operator import attrgetter

from hybrid3d.config import Config
from hybrid3d.config.algorithms import BUILT_IN
from hybrid3d.config.defaults import is_left_out
from hybrid3d.config.keys import ROLE_KEYS, ROLLOUT, full
from hybrid3d.config.limits import MAX_RESPONSES, shorten
from hybrid3d.config.messages import as_written
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.job.roles import Reader, read_model, resolve_roles
from hybrid3d.models.shards import why_not_divisible
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.runs.fallbacks import Fallbacks

MAX_SEQUENCES = 1024  # by default; past this, more at once no longer pays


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
        """Return whether generation could use training's TP, where that is higher than its own.

        A lower TP than the user's is never offered, as it might not fit in memory.
        """
        tp = self.actor.layout.tp
        return tp > self.generation.tp and not _why_not_generating(self.actor, tp, 1)

    def notices(self) -> list[str]:
        """Return the notices that depend on the layouts or on recorded fallbacks."""
        found = []
        for name, role in self.roles.items():
            key, dp = f"{ROLE_KEYS[name]}.fsdp_config.fsdp_size", role.layout.dp
            if role.fsdp.fsdp_size > dp and not is_left_out(self.config, key):
                found.append(f"no effect (DP is only {dp}): {self.config.spelt.get(key, key)}")
        return found + self.fallbacks.notices()


def resolve(
    config: Config, ranks: int, read: Reader = read_model, fallbacks: Fallbacks | None = None
) -> Job:
    """Return the job for this many ranks. It reads each model's config.json, and no weights."""
    fallbacks = fallbacks or Fallbacks(config)
    fallbacks.apply(config)
    tp, ep = config.rollout.tensor_model_parallel_size, config.rollout.expert_parallel_size
    with as_written(config.spelt):
        _check_batch_sizes(config)
        roles = resolve_roles(config, ranks, read)
        if problem := _why_not_generating(roles["actor"], tp, ep):
            raise InputError(problem)
        generation = GenerationLayout(tp, roles["actor"].layout, ep > 1)
        job = Job(config, roles, generation, _sequences(config, generation), fallbacks)
        _check_lengths(job)
        _check_algorithm(config)
    return job


def _why_not_generating(actor: Role, tp: int, ep: int) -> str | None:
    """Return why vLLM cannot generate with this TP and EP, or None if it can."""
    setting, moe = f"{ROLLOUT}.tensor_model_parallel_size={tp}", actor.model.moe
    if actor.layout.size % tp:
        return f"{setting} does not divide the number of ranks ({actor.layout.size})"
    if problem := why_not_divisible(actor.model, tp, generation=True):
        return f"{setting} {problem}"
    if ep > 1 and (ep != tp or not moe or moe.experts % ep):
        return (
            f"{ROLLOUT}.expert_parallel_size={ep} must be 1, or equal the generation TP ({tp}) and "
            "divide the model's experts"
        )
    if ep == 1 and moe and (moe.width % tp or tp > moe.experts):
        return f"{setting} cannot split these experts"
    return None


def _sequences(config: Config, generation: GenerationLayout) -> int:
    """Return how many sequences one generation replica runs at once."""
    rollout = config.rollout
    per_prompt = rollout.n + (config.algorithm.adv_estimator == "remax")
    filtering = config.algorithm.filter_groups.enable
    prompts = config.data.gen_batch_size if filtering else config.data.train_batch_size
    share = -(-prompts * per_prompt // generation.replicas)
    default = min(max(share, 32), MAX_SEQUENCES)  # a small batch must not slow validation
    if (rollout.max_num_seqs or 0) > rollout.max_num_batched_tokens:
        raise InputError(f"{ROLLOUT}.max_num_seqs must not be above max_num_batched_tokens")
    return rollout.max_num_seqs or min(default, rollout.max_num_batched_tokens)


def _check_batch_sizes(config: Config) -> None:
    for name in "train_batch_size", "gen_batch_size":
        prompts, n = getattr(config.data, name), config.rollout.n
        if prompts * n > MAX_RESPONSES:
            raise InputError(
                f"data.{name} x {ROLLOUT}.n = {prompts} x {n}: "
                f"a batch may have at most {MAX_RESPONSES} responses"
            )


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


def _check_algorithm(config: Config) -> None:
    algorithm, extras = config.algorithm, config.reward.reward_kwargs
    for key, names in BUILT_IN.items():
        name = attrgetter(full(key))(config)
        if name not in names and not re.fullmatch(r".+[.:]\w+", name):
            raise InputError(
                f"{full(key)}={shorten(name)} is none of {', '.join(names)}, nor file.py:function"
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


def sequences_at_once(config: Config, generation: GenerationLayout, responses: int) -> int:
    return min(max(-(-responses // generation.replicas), 32), MAX_SEQUENCES)
