"""One step of PPO, GRPO and their kin, which every rank runs."""

import logging
from collections import Counter
from collections.abc import Sequence

from hybrid3d import GeneratedBatch, Session, StepError, Trajectory
from hybrid3d.config import Config
from hybrid3d.config.algorithms import GROUP_ESTIMATORS
from hybrid3d.ppo.actor import Actor
from hybrid3d.ppo.algorithm import Functions
from hybrid3d.ppo.critic import update_critic
from hybrid3d.ppo.estimation import add_advantages, add_rewards
from hybrid3d.ppo.kl import next_kl_coefficient
from hybrid3d.ppo.metrics import (
    Metrics,
    agreement_metrics,
    response_metrics,
    reward_metrics,
    staleness_metrics,
)

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3


class Trainer:
    """Runs the RL algorithm's steps through a `Session`, which hides files, Megatron and vLLM."""

    def __init__(self, session: Session, functions: Functions) -> None:
        self.session = session
        self.config = session.config
        self.actor = Actor(session, functions.policy_loss)
        self._estimator = functions.estimator

    def step(self) -> Metrics | None:
        """Make one RL step, and return its metrics, or None if the prompts have run out."""
        session = self.session
        config = self.config
        has_critic = config.critic.enable
        actor_learns = not has_critic or session.step + 1 >= config.trainer.critic_warmup

        generated = session.generate()  # switches to vLLM, and back to training
        if generated is None:
            return None
        if config.needs_reference:  # the reward function works in the background meanwhile
            generated.tokens.ref_log_probs = session.reference_log_probs(generated)
        if has_critic:
            generated.tokens.values = session.values(generated)
        if config.distillation.enabled:
            self._add_teachers_outputs(generated)
        session.score(generated)
        with session.timer("adv"):
            batch = generated.select(worth_training(generated.trajectories, config))
        if not len(batch):
            return self._skip(generated)

        # Old log-probs usually wait for the advantages, which tell which responses need them.
        if self.actor.needs_all_log_probs_first or not actor_learns:
            with session.timer("old_log_prob"):
                self.actor.add_old_log_probs(batch)
        mean_kl = None
        if config.uses_rewards:
            with session.timer("adv"):
                mean_kl = add_rewards(batch, config.algorithm, session.kl_coefficient)
                add_advantages(batch, self._estimator, config.algorithm)
        metrics = Metrics()
        if actor_learns:
            with session.timer("old_log_prob"):
                self.actor.add_missing_log_probs(batch)
            with session.timer("update_actor"):
                metrics |= self.actor.update(batch)
        if has_critic:
            metrics |= update_critic(session, batch, config.critic.cliprange_value)
        with session.timer("metrics"):
            metrics |= self._metrics(generated, batch)
        if mean_kl is not None:
            metrics |= self._adapt_kl_coefficient(mean_kl, len(batch))
        return metrics | session.finish_step()

    def _add_teachers_outputs(self, batch: GeneratedBatch) -> None:
        outputs = self.session.forward(batch, "teacher")
        batch.tokens.teacher_log_probs = outputs.log_probs
        if self.config.distillation.top_k:
            batch.tokens.teacher_top_log_probs = outputs.top_k_log_probs
            batch.tokens.other_ids = outputs.top_k_ids  # The actor then gives their log-probs too.

    def _adapt_kl_coefficient(self, mean_kl: float, responses: int) -> Metrics:
        used = self.session.kl_coefficient
        control = self.config.algorithm.kl_ctrl
        self.session.kl_coefficient = next_kl_coefficient(used, mean_kl, responses, control)
        return {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": used}

    def _metrics(self, generated: GeneratedBatch, batch: GeneratedBatch) -> Metrics:
        """Return the metrics of the step's responses. `batch` has those that were trained on."""
        session = self.session
        config = self.config
        metrics = response_metrics(generated.trajectories, len(batch), config.data)
        if config.partial_rollouts:
            metrics |= staleness_metrics(batch.trajectories, session.step)
        computed = self.actor.with_log_probs(batch)
        metrics |= agreement_metrics(computed, session.step, config.algorithm.rollout_correction)
        entropy = session.loss_weights(computed) * computed.tokens.entropy
        metrics["actor/entropy"] = computed.sum_per_response(entropy).sum().item()
        if config.uses_rewards:
            metrics |= reward_metrics(batch)
        return metrics

    def _skip(self, generated: GeneratedBatch) -> Metrics:
        """Skip a step that has no response to train on, and return its metrics.

        Raises once `MAX_UNSCORED_STEPS` such steps have come in a row.
        """
        session = self.session
        log.warning(f"step {session.step + 1} has no response with a score, and trains nothing")
        if session.skipped_steps + 1 == MAX_UNSCORED_STEPS:
            raise StepError(
                f"no response got a finite score in {MAX_UNSCORED_STEPS} steps in a row"
            )
        session.skip_step()
        return response_metrics(generated.trajectories, 0, self.config.data)


def worth_training(trajectories: Sequence[Trajectory], config: Config) -> list[int]:
    """Return the indices of the responses that have a finite score and tokens to train on.

    Under a group-relative estimator such as GRPO, a response that is the only such one in its group
    is left out too. It has no baseline, so its score would become its advantage. Zeros that stand
    in for failures are trained on only if some response of the step has a score of its own.
    """
    if not config.uses_rewards:
        return [index for index, each in enumerate(trajectories) if each.trained_length]
    if not any(each.has_own_score for each in trajectories):
        return []
    left = Counter(each.group for each in trajectories if each.trainable)
    compared = config.rollout.n > 1 and config.algorithm.adv_estimator in GROUP_ESTIMATORS
    least = 2 if compared else 1
    return [i for i, t in enumerate(trajectories) if t.trainable and left[t.group] >= least]
