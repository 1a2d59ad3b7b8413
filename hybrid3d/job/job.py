"""Resolves a config against its models and the number of ranks, and checks it as a whole."""

from dataclasses import dataclass

from hybrid3d.config import Config
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.copies import with_resolved
from hybrid3d.config.defaults import is_left_out
from hybrid3d.config.keys import ROLE_KEYS, ROLLOUT
from hybrid3d.config.messages import Refusals
from hybrid3d.config.schema import Rollout
from hybrid3d.job import checks
from hybrid3d.job.decoding import why_no_drafts
from hybrid3d.job.layouts import CP, GENERATION_EP, why_not_generating
from hybrid3d.job.notices import model_notices
from hybrid3d.job.role import Role
from hybrid3d.job.roles import Reader, read_model, resolve_roles
from hybrid3d.job.schedule import schedule_of
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.runs.fallbacks import Fallbacks

MAX_SEQUENCES = 1024  # the most that a replica runs at once by default, as more is no faster


@dataclass(frozen=True)
class Job:
    """Holds what a config has been resolved to: the settings, models and layouts that run."""

    config: Config  # the user's, with the planner's choices and any fallbacks
    roles: dict[str, Role]  # by name: actor, and any of ref, critic, reward_model and teacher:NAME
    generation: GenerationLayout
    max_sequences: int  # at once, in one generation replica
    fallbacks: Fallbacks

    @property
    def actor(self) -> Role:
        return self.roles["actor"]

    @property
    def could_generate_at_training_tp(self) -> bool:
        """Return whether generation could use training's TP, where that is higher than its own.

        Fewer ranks than the user's TP or EP are never offered, as they might not fit in memory.
        """
        tp = self.actor.layout.tp
        larger = tp > self.generation.tp and tp >= self.generation.ep
        return larger and not why_not_generating(self.actor, tp)

    def notices(self) -> list[str]:
        """Return notices about settings with no effect, and fallbacks after earlier faults."""
        found = list(model_notices(self.config, self.roles))
        for role in self.roles.values():
            key, dp = f"{ROLE_KEYS[role.name]}.fsdp_config.fsdp_size", role.layout.dp
            if role.fsdp.fsdp_size > dp and not is_left_out(self.config, key):
                found.append(f"no effect (DP is only {dp}): {self.config.spelt.get(key, key)}")
            if role.cp_is_reduced:
                key, wanted = f"{ROLE_KEYS[role.name]}.{CP}", role.parallel.context_parallel_size
                found.append(
                    f"{self.config.spelt.get(key, key)}={wanted} does not divide the {dp} ranks "
                    f"that TP and PP leave, so CP is {role.layout.cp}"
                )
        if self.config.generates and self.config.rollout.expert_parallel_size < self.generation.ep:
            found.append(f"{GENERATION_EP} is raised to the generation TP, {self.generation.tp}")
        wants_drafts = self.config.generates and self.config.rollout.asks_for_drafts
        reason = why_no_drafts(self.config.rollout, self.actor.model, self.generation)
        if wants_drafts and reason:
            found.append(f"no effect ({reason}): {ROLLOUT}.speculative_tokens")
        return found + self.fallbacks.notices()


def resolve(
    asked: Config, ranks: int, read: Reader = read_model, fallbacks: Fallbacks | None = None
) -> Job:
    """Work out and check the job that a config asks for on this many ranks.

    Of each model, only config.json is read.
    """
    fallbacks = fallbacks or Fallbacks(asked)
    resolved = fallbacks.settings(asked.actor.megatron)
    resolved[f"{ROLLOUT}.max_num_batched_tokens"] = asked.rollout.prefill_tokens
    config = with_resolved(asked, resolved)
    tp = config.rollout.tensor_model_parallel_size
    ep = config.rollout.expert_parallel_size
    if ep > 1:  # As in verl, any size above 1 gives ranks whole experts.
        ep = max(ep, tp)
    refusals = Refusals(contradictions(config))
    with refusals.noting():
        roles = resolve_roles(config, ranks, read)
        refusals += checks.lengths_past_the_context(config, roles)
        refusals += checks.fp8_cache_without_our_step(config, roles)
        refusals += checks.models_in_the_output_folder(config.trainer, roles)
        dp = config.rollout.data_parallel_size
        if config.generates and (problem := why_not_generating(roles["actor"], tp, ep, dp)):
            refusals.append(problem)
    refusals.check(config.spelt)
    generation = GenerationLayout(tp, roles["actor"].layout, ep > 1, max(1, ep // tp))
    max_sequences = sequences_at_once(config.rollout, generation, _responses_per_round(config))
    return Job(config, roles, generation, max_sequences, fallbacks)


def _responses_per_round(config: Config) -> int:
    """Count the responses that a training step asks generation for at once."""
    per_prompt = config.rollout.n + (config.algorithm.adv_estimator == "remax")
    return per_prompt * schedule_of(config).in_flight


def sequences_at_once(rollout: Rollout, generation: GenerationLayout, responses: int) -> int:
    """Return how many sequences one replica runs at once, when the job generates `responses`."""
    per_replica = -(-responses // generation.replicas)
    default = min(max(per_replica, 32), MAX_SEQUENCES)  # a small batch must not slow validation
    return rollout.max_num_seqs or min(default, rollout.max_num_batched_tokens)
