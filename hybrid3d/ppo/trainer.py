"""One step of PPO, GRPO and their kin, which every rank runs."""

import logging
from collections import Counter
from collections.abc import Sequence

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.config import Config
from hybrid3d.config.algorithms import GROUP_ESTIMATORS
from hybrid3d.errors import StepError
from hybrid3d.monitor.kept_samples import SampleKeeper
from hybrid3d.monitor.report import Report
from hybrid3d.monitor.validation import validation_metrics
from hybrid3d.ppo.actor import Actor
from hybrid3d.ppo.algorithm import Functions
from hybrid3d.ppo.critic import update_critic
from hybrid3d.ppo.estimation import add_advantages, add_rewards
from hybrid3d.ppo.kl import next_kl_coefficient
from hybrid3d.ppo.metrics import (
    agreement_metrics,
    response_metrics,
    reward_metrics,
    staleness_metrics,
)
from hybrid3d.rollout.filtering import has_own_score
from hybrid3d.runs.folder import root
from hybrid3d.session import Session
from hybrid3d.training.learner import Metrics

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3


class Trainer:
    """Runs the RL algorithm's steps through a `Session`, which hides files, Megatron and vLLM."""

    def __init__(self, session: Session, functions: Functions) -> None:
        self.session, self.config, self._estimator = session, session.config, functions.estimator
        self.actor = Actor(session.learners["actor"], functions.policy_loss, session.config)
        self.critic = session.learners.get("critic")
        folder = root(self.config.trainer)
        self._step_samples = SampleKeeper(folder, "training", session.decode, session.world)
        self._held_out_samples = SampleKeeper(folder, "validation", session.decode, session.world)

    def step(self) -> tuple[Batch, Metrics] | None:
        """Make one RL step. Returns its responses and metrics, or None if the prompts ran out."""
        session, config, actor, timer = self.session, self.config, self.actor, self.session.timer
        step = session.step + 1
        actor_learns = not self.critic or step >= config.trainer.critic_warmup

        if (generated := session.generate()) is None:  # switches to vLLM, and back to training
            return None
        if config.needs_reference:  # the reward function works in the background meanwhile
            generated.tokens.ref_log_probs = session.reference_log_probs(generated)
        if self.critic:
            generated.tokens.values = session.values(generated)
        if config.distillation.enabled:
            session.add_teachers_outputs(generated)
        session.score(generated)
        with timer("adv"):
            batch = generated.select(worth_training(generated.trajectories, config))
        if not len(batch):
            self._keep_samples(step, generated)
            return generated, self._skip(generated)

        # Old log-probs usually wait for the advantages, which tell which responses need them.
        if actor.needs_all_log_probs_first or not actor_learns:
            with timer("old_log_prob"):
                actor.add_old_log_probs(batch, step)
        mean_kl, metrics = None, Metrics()
        if config.uses_rewards:
            with timer("adv"):
                mean_kl = add_rewards(batch, config.algorithm, session.kl_coefficient)
                add_advantages(batch, self._estimator, config.algorithm)
        if actor_learns:
            with timer("old_log_prob"):
                actor.add_missing_log_probs(batch, step)
            with timer("update_actor"):
                metrics |= actor.update(batch, step)
        if self.critic:
            with timer("update_critic"):
                metrics |= update_critic(self.critic, batch, step, config.critic.cliprange_value)
        with timer("metrics"):
            metrics |= self._finish(generated, batch, mean_kl)
        session.finish_step()
        self._keep_samples(step, generated)
        return generated, metrics

    def _keep_samples(self, step: int, generated: Batch) -> None:
        if self.config.trainer.keep_samples:
            with self.session.timer("metrics"):
                self._step_samples.keep(step, generated.trajectories)

    def _finish(self, generated: Batch, batch: Batch, mean_kl: float | None) -> Metrics:
        """Adapt the KL coefficient for the next step, and return this step's metrics."""
        session, config, computed = self.session, self.config, self.actor.with_log_probs(batch)
        metrics = response_metrics(generated.trajectories, len(batch), config)
        if mean_kl is not None:
            used, control = session.kl_coefficient, config.algorithm.kl_ctrl
            metrics |= {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": used}
            session.kl_coefficient = next_kl_coefficient(used, mean_kl, len(batch), control)
        if config.partial_rollouts:
            metrics |= staleness_metrics(batch.trajectories, session.step)
        metrics |= agreement_metrics(computed, session.step, config)
        entropy = self.actor.learner.weights(computed) * computed.tokens.entropy
        metrics["actor/entropy"] = computed.sum_per_response(entropy).sum().item()
        return metrics | (reward_metrics(batch) if config.uses_rewards else {})

    def validate(self, report: Report) -> Metrics:
        """Return the metrics of the held-out prompts, and show the report their responses."""
        trajectories = self.session.held_out_responses()
        if self.config.trainer.keep_samples:
            self._held_out_samples.keep(self.session.step, trajectories)
        report.remember_answers(self.session.step, trajectories, self.session.decode)
        return validation_metrics(trajectories, self.config.rollout.val_kwargs.n)

    def performance(self, batch: Batch) -> Metrics:
        """End the step's timing, and return its figures of speed and memory."""
        session, collector = self.session, self.session.collector
        with session.timer("metrics"):
            metrics = collector.replicas.take_metrics()
        if self.config.partial_rollouts:
            metrics["training/off_policy/dropped_groups"] = collector.dropped
        metrics["timing_s/update_weights"] = metrics["switch/to_generation_ms"] / 1e3
        return metrics | {"train/num_gen_batches": collector.rounds} | session.performance(batch)

    def _skip(self, generated: Batch) -> Metrics:
        """Skip a step that has no response to train on, and return its metrics.

        Raises once `MAX_UNSCORED_STEPS` such steps have come in a row.
        """
        step = self.session.step + 1
        log.warning(f"step {step} has no response with a score, and trains nothing")
        if step - self.session.finished_step == MAX_UNSCORED_STEPS:
            raise StepError(
                f"no response got a finite score in {MAX_UNSCORED_STEPS} steps in a row"
            )
        self.session.skip_step()
        return response_metrics(generated.trajectories, 0, self.config)


def worth_training(trajectories: Sequence[Trajectory], config: Config) -> list[int]:
    """Return the indices of the responses that have a finite score and tokens to train on.

    Under a group-relative estimator such as GRPO, a response that is the only such one in its group
    is left out too. It has no baseline, so its score would become its advantage. Zeros that stand
    in for failures are trained on only if some response of the step has a score of its own.
    """
    if not config.uses_rewards:
        return [index for index, each in enumerate(trajectories) if each.trained_length]
    if not any(map(has_own_score, trajectories)):
        return []
    left = Counter(each.group for each in trajectories if each.trainable)
    compared = config.rollout.n > 1 and config.algorithm.adv_estimator in GROUP_ESTIMATORS
    least = 2 if compared else 1
    return [i for i, t in enumerate(trajectories) if t.trainable and left[t.group] >= least]
