"""The one training loop, which every rank runs."""

import logging
from contextlib import closing, nullcontext
from pathlib import Path

import torch

from hybrid3d.batch.batch import Batch, Sample, known, worth_training
from hybrid3d.checkpoint.format import KINDS, checkpoint_files, read_summary
from hybrid3d.checkpoint.saver import Saver
from hybrid3d.config import Config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.tokenizer import read_chat_template
from hybrid3d.errors import RunError, StepError
from hybrid3d.monitor.performance import Stopwatch
from hybrid3d.monitor.report import Report, dump_samples
from hybrid3d.parallel_state.world import World
from hybrid3d.ppo.actor import Actor
from hybrid3d.ppo.advantages import Outcomes
from hybrid3d.ppo.algorithm import Functions
from hybrid3d.ppo.collect import collect
from hybrid3d.ppo.critic import Critic
from hybrid3d.ppo.kl import kl_estimate, next_kl_coefficient
from hybrid3d.ppo.metrics import agreement_metrics, reward_metrics, sample_metrics
from hybrid3d.ppo.validation import validation_metrics, validation_samples
from hybrid3d.rollout.collector import Generated, Sampler
from hybrid3d.runs.folder import root
from hybrid3d.runs.stopping import StopRequest
from hybrid3d.training.learner import Frozen, Metrics, Trainable

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3


class Trainer:
    def __init__(
        self,
        config: Config,
        functions: Functions,
        feed: PromptFeed,
        sampler: Sampler,
        actor: Trainable,
        reference: Frozen | None,
        critic: Trainable | None,
        world: World,
    ) -> None:
        self.config, self.feed, self.sampler, self.world = config, feed, sampler, world
        self.actor = Actor(actor, functions.policy_loss, config, feed.order.total_steps)
        self.critic = critic and Critic(critic, config.critic, config, feed.order.total_steps)
        self.reference, self._estimator = reference, functions.estimator
        self.kl_coefficient = config.algorithm.kl_ctrl.kl_coef
        self.learners = {x.engine.role.name: x for x in (self.actor, self.critic) if x}
        self.step = self._saved_step = 0  # steps finished
        self._unscored_steps, self._position = 0, feed.order.position
        self.report: Report
        self.time, self._stop = Stopwatch(world), StopRequest(root(config.trainer))
        keep = config.trainer.max_actor_ckpt_to_keep or 0
        self.saver = Saver(
            world,
            config.actor.checkpoint.async_save,
            keep,
            read_chat_template(config.model.custom_chat_template),
        )

    def fit(self) -> int:
        """Returns the exit status, which is not 0 if a signal has stopped the run."""
        self.report = Report(self.config, self.step, self.feed.order.total_steps, self.world)
        try:
            with closing(self.report), self._stop.listening():
                return self._fit()
        except StepError as error:
            if self.step == self._saved_step == 0 or self.config.trainer.val_only:
                raise
            try:
                self.save()
                self.saver.finish()
            except RunError as failure:
                raise RunError(f"{error}\nAlso, {failure}") from error
            saved = root(self.config.trainer) / f"global_step_{self.step}"
            raise RunError(f"{error}\nThe finished steps are saved in {saved}") from error

    def _fit(self) -> int:
        trainer, steps, first = self.config.trainer, self.feed.order.total_steps, self.step
        if self.feed.validation_size and (trainer.val_before_train or trainer.val_only):
            with self.world.watchdog.watching("testing"):
                held_out = self.validate()
            self.report.step(self.step, held_out)
        while self.step < steps and not trainer.val_only:
            self._check_report()
            if (status := self._stop_if_asked()) is not None:
                return status
            if (metrics := self.train_step()) is None:
                log.warning(f"the prompts ran out after step {self.step}")
                self.time.take_phases()
                self.report.step(self.step, self._validate_and_save(catching_up=True))
                break
            self.report.record(self.step, metrics)
            self.report.step(self.step, self._validate_and_save())
            self.report.timeline(self.time.take_spans())
        self.saver.finish()
        self._check_report()
        if self._unscored_steps == self.step - first > 0:
            raise RunError("no response got a finite score, so nothing has been trained")
        self.report.show_answers()
        return 0

    def _check_report(self) -> None:
        if problem := self.world.broadcast_from_rank0(lambda: self.report.problem):
            raise StepError(problem)

    def train_step(self) -> Metrics | None:
        with self.time("gen"):
            generated, rounds = collect(self.config, self.feed, self.sampler, self.step + 1)
        if generated is None:
            return None
        self.saver.finish(wait=False)
        metrics = self.learn(generated) | self.sampler.take_metrics()
        self._dump(self.config.trainer.rollout_data_dir, generated.samples)
        flops = {name: learner.flops for name, learner in self.learners.items()}
        metrics |= self.time.metrics(generated.samples, flops)
        metrics |= self.actor.engine.fallbacks.metrics()
        return metrics | {
            "timing_s/update_weights": metrics["switch/to_generation_ms"] / 1e3,
            "train/num_gen_batches": rounds,
            "training/global_step": self.step,
            "training/epoch": self.feed.order.position.epoch,
        }

    def learn(self, generated: Generated) -> Metrics:
        """From samples to new weights."""
        step = self.step + 1
        actor, critic, time = self.actor, self.critic, self.time
        actor_learns = not critic or step >= self.config.trainer.critic_warmup
        batch = Batch.of(generated.samples)
        if self.reference:  # while the rewards are still being scored
            with time("ref"):
                batch.tokens.ref_log_probs = self.reference.forward(batch.episodes)[0]
        if critic:
            with time("values"):
                critic.add_values(batch)
        with time("reward"):
            generated.wait_for_scores()
        kept = worth_training(batch.samples, self.config)
        metrics = sample_metrics(batch.samples, len(kept), self.config)
        batch = batch.select(kept)
        if not batch.samples:
            log.warning(f"step {step} has no response with a score, and trains nothing")
            self._unscored_steps += 1
            if self._unscored_steps == MAX_UNSCORED_STEPS:
                raise StepError(
                    f"no response got a finite score in {MAX_UNSCORED_STEPS} steps in a row"
                )
            self._finish_step()
            return metrics | {"training/rollout_probs_diff_valid": 0}
        self._unscored_steps = 0

        if actor.needs_all_log_probs_first or not actor_learns:
            with time("old_log_prob"):
                actor.add_old_log_probs(batch)
        with time("adv"):
            metrics |= self._add_rewards(batch)
            self._add_advantages(batch)
        if actor_learns:
            with time("old_log_prob"):
                actor.add_later_log_probs(batch, step)
            with time("update_actor"):
                metrics |= actor.update(batch, step)
        if critic:
            with time("update_critic"):
                metrics |= critic.update(batch, step)

        self._finish_step()
        measured = actor.measured(batch)
        metrics["training/rollout_probs_diff_valid"] = 1
        metrics["actor/entropy"] = float(actor.weights(measured) @ known(measured.tokens.entropy))
        return metrics | reward_metrics(batch) | agreement_metrics(measured, self.config)

    def _finish_step(self) -> None:
        self.step, self._position = self.step + 1, self.feed.order.position

    def _add_rewards(self, batch: Batch) -> Metrics:
        algorithm, tokens, responses = self.config.algorithm, batch.tokens, batch.responses
        scores = torch.tensor([sample.score for sample in batch.samples], dtype=torch.float64)
        tokens.rewards = torch.where(responses.is_last(), responses.spread(scores), 0)
        if not algorithm.use_kl_in_reward:
            return {}
        kl = kl_estimate(
            known(tokens.old_log_probs), known(tokens.ref_log_probs), algorithm.kl_penalty
        )
        used, mean_kl = self.kl_coefficient, responses.mean(kl).mean().item()
        tokens.rewards -= used * kl
        self.kl_coefficient = next_kl_coefficient(used, mean_kl, len(scores), algorithm.kl_ctrl)
        return {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": used}

    def _add_advantages(self, batch: Batch) -> None:
        tokens = batch.tokens
        values = None if tokens.values is None else tokens.values.double()
        baselines = torch.tensor([sample.baseline for sample in batch.samples], dtype=torch.float64)
        outcomes = Outcomes(known(tokens.rewards), batch.responses, batch.groups, values, baselines)
        advantages, returns = self._estimator(outcomes, self.config.algorithm)
        tokens.advantages, tokens.returns = advantages.float(), returns.float()

    def validate(self) -> Metrics:
        samples = validation_samples(self.config, self.feed, self.sampler)
        self.sampler.take_metrics()  # a step's figures are about its own switches
        self._dump(self.config.trainer.validation_data_dir, samples)
        self.report.remember_answers(self.step, samples)
        return validation_metrics(samples, self.config.rollout.val_kwargs.n)

    def _dump(self, folder: str | None, samples: list[Sample]) -> None:
        if folder and self.world.rank == 0:
            replace = not self.config.trainer.val_only
            with (
                self.report.writing(f"the samples into {folder}")
                if hasattr(self, "report")
                else nullcontext()
            ):
                dump_samples(
                    Path(folder).expanduser(), self.step, samples, self.sampler.decode, replace
                )

    def save(self) -> None:
        if self.step == self._saved_step:
            return
        run = {
            "step": self.step,
            "dtype": self.config.model.dtype,
            "model_path": self.config.model.path,
            "data": self._position.model_dump(),
            "kl_coefficient": self.kl_coefficient,
            "schedule_steps": {name: learner.steps_done for name, learner in self.learners.items()},
        }
        folder = root(self.config.trainer) / f"global_step_{self.step}"
        self.saver.save(folder, [learner.engine for learner in self.learners.values()], run)
        self._saved_step = self.step
        self.actor.engine.fallbacks.note_saved(self.world)

    def resume(self, folder: Path) -> None:
        """The reference stays the model as loaded."""
        run = read_summary(folder)
        self.step = self._saved_step = run.step
        if self.config.algorithm.kl_ctrl.type == "adaptive":
            self.kl_coefficient = run.kl_coefficient
        for name, learner in self.learners.items():
            files = {kind: checkpoint_files(folder, name, kind) for kind in KINDS}
            learner.engine.load_state(files, run.models[name]["updates"])
            learner.steps_done = run.schedule_steps[name]
        log.info(f"resumed from {folder}")

    def _stop_if_asked(self) -> int | None:
        asked = [each for each in self.world.gather(self._stop.exit_status()) if each is not None]
        if not asked:
            return None
        self.save()
        self.saver.finish()
        self.world.broadcast_from_rank0(lambda: self._stop.file.unlink(missing_ok=True))
        hint = "; trainer.resume_mode=auto goes on" * (self.config.trainer.resume_mode != "auto")
        log.info(f"stopped after step {self.step}, as asked{hint}")
        return max(asked)

    def _validate_and_save(self, catching_up: bool = False) -> Metrics:
        """Do what is due. `catching_up`: this step turned out to be the last, so do the rest."""

        def due(every: int) -> bool:
            regular = every > 0 and (
                self.step % every == 0 or self.step == self.feed.order.total_steps
            )
            return every > 0 and regular != catching_up

        metrics: Metrics = {}
        if due(self.config.trainer.save_freq):  # first, so that a failing reward loses no work
            with self.time("save_checkpoint"):
                self.save()
        if due(self.config.trainer.test_freq) and self.feed.validation_size:
            self.saver.finish()
            with self.time("testing"):
                metrics = self.validate()
        self.saver.finish(wait=False)
        return metrics | self.time.take_phases()
