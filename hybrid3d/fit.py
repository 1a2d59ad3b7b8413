"""The training loop, with its logging, validation, checkpoints and stop requests."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import NoReturn

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.checkpoint.schedule import Save, SaveSchedule
from hybrid3d.errors import InputError, RunError, StepError
from hybrid3d.monitor.episodes import episode_metrics
from hybrid3d.monitor.performance import Performance, Work
from hybrid3d.monitor.report import Report
from hybrid3d.monitor.responses import ResponseLog
from hybrid3d.parallel_state.environment import seconds_since_start
from hybrid3d.runs.best import best_validation, note_scoring
from hybrid3d.runs.folder import CONFIG, SCORINGS, checkpoints, root
from hybrid3d.runs.stopping import AskedToStop, StopRequest
from hybrid3d.session import Session
from hybrid3d.training.objective import Metrics

log = logging.getLogger(__name__)

Step = Callable[[], Metrics | None]  # It returns None once the data has run out.
Validate = Callable[[], Metrics]


def run(session: Session, step: Step, validate: Validate | None = None) -> int:
    """Call `step` until the job is done, with logging, validation, saving and stopping.

    It returns the exit status, which is not 0 if a signal has stopped the run. Every rank must call
    this.
    """
    try:
        return TrainingLoop(session, step, validate).fit()
    finally:
        session.observer = None


class TrainingLoop:
    """Runs a session's steps, and observes what the session generates in them."""

    def __init__(self, session: Session, step: Step, validate: Validate | None = None) -> None:
        self._session = session
        self._step = step
        self._validation = validate or session.validate
        self._config = session.config.trainer
        self._world = session.world
        self._checkpoints = session.checkpoints
        self._saver = session.checkpoints.saver
        self._changes = session.parts.changes
        self._has_validation = bool(validate or session.parts.feed.validation_size)
        if self._has_validation and not (validate or session.config.generates):
            raise ValueError("with data.val_files and no generation, run needs a `validate`")
        self._folder = root(self._config)
        self._stop = StopRequest(self._folder)
        self._saves = SaveSchedule(self._config, session.checkpoints.size)
        self._responses = ResponseLog(self._config, session.decode, session.timer, self._world)
        self._performance = Performance(session.timer, self._world)
        self._validated_step: int | None = None
        self._start_up = {"perf/start_up_s": seconds_since_start()}  # for the first step's metrics
        session.observer = self

    def between_rounds(self) -> None:
        if not self._checkpoints.is_amid_updates:  # Else only the step's end can be saved.
            self._raise_if_asked_to_stop()

    def generated(self, trajectories: list[Trajectory]) -> None:
        self._responses.add(trajectories)

    def validated(self, trajectories: list[Trajectory]) -> None:
        session = self._session
        self._responses.write_validation(session.step, trajectories)
        self._report.remember_answers(session.step, trajectories, session.decode)

    @cached_property
    def _report(self) -> Report:
        """The run's logs. Opening them writes config.yaml."""
        session = self._session
        return Report(session.config, session.step, session.total_steps, self._world)

    def fit(self) -> int:
        """Train, and return the exit status, which is not 0 if a signal has stopped the run.

        After a `StepError`, which leaves the weights intact, a checkpoint of the finished steps is
        saved before the error is reported. A signal interrupts no save.
        """
        session = self._session
        if self._config.val_only:
            with closing(self._report):
                return self._only_validate()
        if session.step >= session.total_steps and self._changes.listed:
            return self._leave_finished()
        self._world.broadcast_from_rank0(
            lambda: self._saves.check_room(session.step, session.total_steps)
        )
        with self._stop.listening(), closing(self._report):
            try:
                status = self._train()
            except AskedToStop as request:
                status = self._save_and_stop(request.exit_status)
            except StepError as error:
                self._save_and_fail(error)
            self._name_checkpoints()
        return status

    def _leave_finished(self) -> int:
        """Leave a finished run as it is. That is an error if the job asks for other training."""
        if self._changes.of_training:
            raise InputError(
                f"the run is finished at step {self._session.step}, so nothing would be trained "
                "with these changes. To go on, do one of these:\n"
                "  give this run its own trainer.experiment_name or trainer.default_local_dir\n"
                "  set trainer.resume_mode=disable, which moves the earlier output aside\n"
                "  train further, with a higher trainer.total_training_steps or total_epochs"
            )
        log.warning(f"no step is trained with these changes, so {CONFIG} stays as it was")
        self._name_checkpoints()
        return 0

    def _only_validate(self) -> int:
        if self._has_validation:
            self._report.step(self._session.step, self._validate())
        self._check_report()
        self._report.show_answers()
        return 0

    def _train(self) -> int:
        session = self._session
        report = self._report
        if self._has_validation and self._config.val_before_train:
            report.step(session.step, self._validate())
        while session.step < session.total_steps:
            self._check_report()
            self._raise_if_asked_to_stop()
            if self.step() is None:
                log.warning(f"the prompts ran out after step {session.step}")
                session.timer.take_phases()
                self._save_and_validate(last=True)
                break
            self._save_and_validate(last=session.step >= session.total_steps)
            report.timeline(session.timer.take_spans())
        # The stop file stays, which tells the Slurm script that the run has finished by itself.
        status = self._stop_status()
        if status is not None:
            self._save_finished_steps()
        self._saver.finish()
        self._check_report()
        report.show_answers()
        return status or 0

    def step(self) -> Metrics | None:
        """Run one training step, write its responses, and record and return its metrics.

        Return None if the training rows have run out.
        """
        session = self._session
        steps_before = session.step
        metrics = self._step()
        if metrics is None:
            if session.step == steps_before and not self._checkpoints.is_amid_updates:
                return None
            metrics = {}  # Its updates make it a step, and the next call can end the run.
        if not isinstance(metrics, dict):
            raise ValueError("a step must return a dict of metrics, or None once its data runs out")
        metrics = {name: _as_number(value) for name, value in metrics.items()}
        if session.step == steps_before:
            session.finish_step()
        elif not session.skipped_steps:
            session.remember_state()
        trajectories = self._responses.take()
        if trajectories:
            try:
                self._responses.write_step(session.step, trajectories)
            except StepError as error:  # reported before the next step, once this one is recorded
                self._report.problem = self._report.problem or str(error)
            metrics |= episode_metrics(trajectories, validation=False)
            metrics |= self._generation_metrics()
        metrics |= self._end_timing(trajectories) | self._start_up
        self._start_up = {}
        self._report.record(session.step, metrics)
        return metrics

    def _generation_metrics(self) -> Metrics:
        session = self._session
        collector = session.parts.collector
        assert collector
        with session.timer("metrics"):
            metrics = collector.replicas.take_metrics()
        if session.config.partial_rollouts:
            metrics["training/off_policy/dropped_groups"] = collector.dropped
        if session.config.data.skip_solved and (mix := session.parts.feed.order.mix):
            metrics["data/solved_ratio"] = mix.solved_ratio
        metrics["timing_s/update_weights"] = metrics["switch/to_generation_ms"] / 1e3
        metrics["train/num_gen_batches"] = collector.rounds
        return metrics

    def _end_timing(self, trajectories: list[Trajectory]) -> Metrics:
        """Return the step's times, throughput, memory and place in the run."""
        session = self._session
        done = {name: learner.take_work() for name, learner in session.parts.learners.items()}
        generated_tokens = sum(each.length for each in trajectories)
        tokens = generated_tokens + sum(len(each.prompt.ids) for each in trajectories)
        if not trajectories:
            tokens = done["actor"].tokens
        flops = {name: work.flops for name, work in done.items()}
        metrics = session.job.fallbacks.metrics()
        metrics |= self._performance.end_step(Work(tokens, generated_tokens, flops))
        if done["actor"].tokens:
            metrics["perf/shared_token_ratio"] = done["actor"].shared_tokens / done["actor"].tokens
        if "perf/mfu/actor" in metrics and not session.config.generates:
            metrics["train/mfu"] = metrics["perf/mfu/actor"]
        metrics["training/global_step"] = session.step
        metrics["training/epoch"] = session.parts.feed.order.position.epoch
        return metrics

    def _save_and_validate(self, last: bool) -> None:
        """Save and validate if they are due after this step, and log the step's metrics."""
        session = self._session
        if last:
            self._check_that_it_trained()
        save = self._world.broadcast_from_rank0(lambda: self._saves.due(session.step, last))
        if self._stop_status() is not None:  # The job may be killed before a validation ends.
            save = Save()
        if save and self._checkpoints.has_unsaved_steps:
            with session.timer("save_checkpoint"):
                self._checkpoints.start_saving(save)
        metrics = Metrics()
        if self._validation_is_due(last):
            self._saver.finish()
            with session.timer("testing"):
                metrics = self._validate()
        self._saver.finish(wait=False)
        self._report.step(session.step, metrics | session.timer.take_phases())

    def _validation_is_due(self, last: bool) -> bool:
        step = self._session.step
        every = self._config.test_freq
        if every < 1 or not self._has_validation or step == self._validated_step:
            return False
        return last or step % every == 0

    def _validate(self) -> Metrics:
        session = self._session
        with session.timer.untimed("testing"):
            metrics = {name: _as_number(value) for name, value in self._validation().items()}
        self._responses.take()  # What a validation has generated belongs to no step.
        self._validated_step = session.step
        experiment = session.parts.experiment
        if experiment and self._world.rank == 0:
            with self._report.writing(self._folder / SCORINGS):
                scoring = experiment.scoring
                note_scoring(self._folder, session.step, scoring, self._changes.of_scoring)
        return metrics

    def _check_that_it_trained(self) -> None:
        """Fail a run that has come to its end without training, before it is saved as finished."""
        if problem := _why_not_training(self._session):
            self._report.step(self._session.step, {})
            raise problem

    def _check_report(self) -> None:
        if problem := self._world.broadcast_from_rank0(lambda: self._report.problem):
            raise StepError(problem)

    def _stop_status(self) -> int | None:
        """Return the status to exit with if any rank has been asked to stop, or else None."""
        statuses = self._world.gather(self._stop.exit_status())
        return max((status for status in statuses if status is not None), default=None)

    def _raise_if_asked_to_stop(self) -> None:
        if (status := self._stop_status()) is not None:
            raise AskedToStop(status)

    def _save_finished_steps(self) -> None:
        if self._checkpoints.has_unsaved_steps:
            self._checkpoints.start_saving(Save())
        self._saver.finish()

    def _save_and_stop(self, status: int) -> int:
        self._save_finished_steps()
        self._world.broadcast_from_rank0(lambda: self._stop.file.unlink(missing_ok=True))
        hint = "" if self._config.resume_mode == "auto" else "; trainer.resume_mode=auto goes on"
        log.info(f"stopped after step {self._checkpoints.finished_step}, as asked{hint}")
        return status

    def _save_and_fail(self, error: StepError) -> NoReturn:
        session = self._session
        if session.step == 0:
            raise error
        if self._checkpoints.finished_step == 0:
            raise RunError(f"{error}; nothing has been trained") from error
        if self._checkpoints.is_amid_updates:
            self._saver.finish()
            raise RunError(f"{error}\nThis step has changed some weights already") from error
        try:
            saved = self._checkpoints.save()
        except RunError as failure:
            raise RunError(f"{error}\nAlso, {failure}") from error
        raise RunError(f"{error}\nThe finished steps are saved in {saved}") from error

    def _name_checkpoints(self) -> None:
        if self._world.rank > 0 or not (saved := checkpoints(self._folder)):
            return
        log.info(f"the latest checkpoint is {saved[max(saved)]}")
        if best := best_validation(self._folder):
            score = f"score {best.score:.4g}"
            if not self._session.config.generates:
                score = f"loss {-best.score:.4g}"
            log.info(f"the best checkpoint is {saved[best.step]}, with held-out {score}")


def _as_number(value: float) -> float:
    """Return a metric as JSON can hold it. A user's step may give a tensor of one item."""
    return value if isinstance(value, int) else float(value)


def _why_not_training(session: Session) -> RunError | None:
    """Return the error of a run whose last steps, or all of whose updates, have been skipped."""
    if session.skipped_steps:
        first = session.checkpoints.finished_step + 1
        return StepError(f"no response got a finite score from step {first} on")
    for name, learner in session.parts.learners.items():
        if learner.has_only_skipped:
            return RunError(f"no gradient of the {name} was finite, so nothing has been trained")
    return None
