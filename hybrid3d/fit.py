"""The training loop, with its logging, validation, checkpoints and stop requests."""

import logging
from contextlib import closing

from hybrid3d.errors import RunError, StepError
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.report import Report
from hybrid3d.ppo.trainer import Trainer
from hybrid3d.runs.folder import root
from hybrid3d.runs.stopping import StopRequest
from hybrid3d.sft import SftTrainer
from hybrid3d.training.learner import Metrics

log = logging.getLogger(__name__)


class TrainingLoop:
    """Calls a trainer's `step` until the job is done. Every rank runs it."""

    def __init__(self, trainer: Trainer | SftTrainer) -> None:
        self._trainer, self._session = trainer, trainer.session
        self._config, self._world = trainer.config.trainer, trainer.session.world
        self._stop, session = StopRequest(root(self._config)), trainer.session
        self._report = Report(session.config, session.step, session.total_steps, self._world)

    def fit(self) -> int:
        """Train, and return the exit status, which is not 0 if a signal has stopped the run.

        After a `StepError`, which leaves the weights intact, a checkpoint of the finished steps is
        saved before the error is reported.
        """
        session = self._session
        try:
            with closing(self._report), self._stop.listening():
                return self._fit()
        except StepError as error:
            if session.step == 0 or self._config.val_only:
                raise
            try:
                saved = session.save()
            except RunError as failure:
                raise RunError(f"{error}\nAlso, {failure}") from error
            raise RunError(f"{error}\nThe finished steps are saved in {saved}") from error

    def _fit(self) -> int:
        session, config, report, first = (
            self._session,
            self._config,
            self._report,
            self._session.step,
        )
        if session.feed.validation_size and (config.val_before_train or config.val_only):
            report.step(session.step, self._trainer.validate(report))
        while session.step < session.total_steps and not config.val_only:
            self._check_report()
            if (status := self._stop_if_asked()) is not None:
                return status
            if self.step() is None:
                log.warning(f"the prompts ran out after step {session.step}")
                session.timer.take_phases()
                report.step(session.step, self._validate_and_save(catching_up=True))
                break
            report.step(session.step, self._validate_and_save())
            report.timeline(session.timer.take_spans())
        session.saver.finish()
        self._check_report()
        if self._trainer.unscored_steps == session.step - first > 0:
            raise RunError("no response got a finite score, so nothing has been trained")
        report.show_answers()
        return 0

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
        metrics |= self._trainer.performance(batch)
        self._report.record(session.step, metrics)
        return metrics

    def _check_report(self) -> None:
        if problem := self._world.broadcast_from_rank0(lambda: self._report.problem):
            raise StepError(problem)

    def _stop_if_asked(self) -> int | None:
        """If any rank was asked to stop, save a checkpoint and return an exit status; else None."""
        session, world = self._session, self._world
        if not (asked := [s for s in world.gather(self._stop.exit_status()) if s is not None]):
            return None
        if session.step:
            session.save()
        world.broadcast_from_rank0(lambda: self._stop.file.unlink(missing_ok=True))
        hint = "; trainer.resume_mode=auto goes on" * (self._config.resume_mode != "auto")
        log.info(f"stopped after step {session.step}, as asked{hint}")
        return max(asked)

    def _validate_and_save(self, catching_up: bool = False) -> Metrics:
        """Save and validate if they are due, and return the validation and timing metrics.

        `catching_up` is for a second call after the prompts ran out early, which made this step the
        last. That call does whichever of the two is enabled but was not due in the first.
        """
        session, metrics = self._session, Metrics()

        def due(every: int) -> bool:
            last = session.step == session.total_steps
            return every > 0 and (session.step % every == 0 or last) != catching_up

        if due(self._config.save_freq or -1) and session.step:
            with session.timer("save_checkpoint"):
                session.save(wait=False)
        if due(self._config.test_freq) and session.feed.validation_size:
            session.saver.finish()
            with session.timer("testing"):
                metrics = self._trainer.validate(self._report)
        session.saver.finish(wait=False)
        return metrics | session.timer.take_phases()
