"""The training loop, with its logging, validation, checkpoints and stop requests."""

import logging
from contextlib import closing
from functools import cached_property
from typing import NoReturn

from hybrid3d.checkpoint.schedule import Save, SaveSchedule
from hybrid3d.errors import InputError, RunError, StepError
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.report import Report
from hybrid3d.parallel_state.environment import seconds_since_start
from hybrid3d.ppo.trainer import Trainer
from hybrid3d.runs.best import best_validation, note_scoring
from hybrid3d.runs.folder import CONFIG, SCORINGS, checkpoints, root
from hybrid3d.runs.stopping import AskedToStop, StopRequest
from hybrid3d.session import Session
from hybrid3d.sft import SftTrainer
from hybrid3d.training.learner import Metrics

log = logging.getLogger(__name__)


class TrainingLoop:
    """Calls a trainer's `step` until the job is done. Every rank runs it."""

    def __init__(self, trainer: Trainer | SftTrainer) -> None:
        self._trainer = trainer
        self._session = trainer.session
        self._config = trainer.config.trainer
        self._world = trainer.session.world
        self._folder = root(self._config)
        self._stop = StopRequest(self._folder)
        self._saves = SaveSchedule(self._config, trainer.session.checkpoint_bytes)
        self._validated_step: int | None = None
        self._start_up = {"perf/start_up_s": seconds_since_start()}  # for the first step's metrics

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
        if session.step >= session.total_steps and session.changes.listed:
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
        if self._session.changes.of_training:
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
        if self._session.feed.validation_size:
            self._report.step(self._session.step, self._validate())
        self._check_report()
        self._report.show_answers()
        return 0

    def _train(self) -> int:
        session = self._session
        report = self._report
        session.between_rounds = self._raise_if_asked_to_stop
        if session.feed.validation_size and self._config.val_before_train:
            report.step(session.step, self._validate())
        while session.step < session.total_steps:
            self._check_report()
            self._raise_if_asked_to_stop()
            if self.step() is None:
                log.warning(f"the prompts ran out after step {session.step}")
                session.timer.take_phases()
                self._save_and_validate(last=True)
                break
            self._save_and_validate(last=session.step == session.total_steps)
            report.timeline(session.timer.take_spans())
        # The stop file stays, which tells the Slurm script that the run has finished by itself.
        status = self._stop_status()
        if status is not None:
            self._save_finished_steps()
        session.saver.finish()
        self._check_report()
        report.show_answers()
        return status or 0

    def step(self) -> Metrics | None:
        """Run one training step, dump its responses, and record and return its metrics.

        Return None if the training prompts have run out.
        """
        if (result := self._trainer.step()) is None:
            return None
        session, (batch, metrics) = self._session, result
        try:
            if folder := self._config.rollout_data_dir:
                with session.timer("dump_rollout_generations"):
                    dump(folder, session.step, batch.trajectories, session.decode, self._world)
        except StepError as error:  # reported before the next step, once this one is recorded
            self._report.problem = self._report.problem or str(error)
        metrics |= self._trainer.performance(batch) | self._start_up
        self._start_up = {}
        self._report.record(session.step, metrics)
        return metrics

    def _save_and_validate(self, last: bool) -> None:
        """Save and validate if they are due after this step, and log the step's metrics."""
        session = self._session
        if last:
            self._check_that_it_trained()
        save = self._world.broadcast_from_rank0(lambda: self._saves.due(session.step, last))
        if self._stop_status() is not None:  # The job may be killed before a validation ends.
            save = Save()
        if save and session.has_unsaved_steps:
            with session.timer("save_checkpoint"):
                session.start_saving(save)
        metrics = Metrics()
        if self._validation_is_due(last):
            session.saver.finish()
            with session.timer("testing"):
                metrics = self._validate()
        session.saver.finish(wait=False)
        self._report.step(session.step, metrics | session.timer.take_phases())

    def _validation_is_due(self, last: bool) -> bool:
        step = self._session.step
        every = self._config.test_freq
        if every < 1 or not self._session.feed.validation_size or step == self._validated_step:
            return False
        return last or step % every == 0

    def _validate(self) -> Metrics:
        session = self._session
        metrics = self._trainer.validate(self._report)
        self._validated_step = session.step
        if self._world.rank == 0:
            with self._report.writing(self._folder / SCORINGS):
                scoring = session.experiment.scoring
                note_scoring(self._folder, session.step, scoring, session.changes.of_scoring)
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
        if self._session.has_unsaved_steps:
            self._session.start_saving(Save())
        self._session.saver.finish()

    def _save_and_stop(self, status: int) -> int:
        self._save_finished_steps()
        self._world.broadcast_from_rank0(lambda: self._stop.file.unlink(missing_ok=True))
        hint = "" if self._config.resume_mode == "auto" else "; trainer.resume_mode=auto goes on"
        log.info(f"stopped after step {self._session.finished_step}, as asked{hint}")
        return status

    def _save_and_fail(self, error: StepError) -> NoReturn:
        session = self._session
        if session.step == 0:
            raise error
        if session.finished_step == 0:
            raise RunError(f"{error}; nothing has been trained") from error
        if session.is_amid_updates:
            session.saver.finish()
            raise RunError(f"{error}\nThis step has changed some weights already") from error
        try:
            saved = session.save()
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


def _why_not_training(session: Session) -> RunError | None:
    """Return the error of a run whose last steps, or all of whose updates, have been skipped."""
    if session.step > session.finished_step:
        return StepError(f"no response got a finite score from step {session.finished_step + 1} on")
    for name, learner in session.learners.items():
        if learner.has_only_skipped:
            return RunError(f"no gradient of the {name} was finite, so nothing has been trained")
    return None
