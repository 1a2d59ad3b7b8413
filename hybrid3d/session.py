"""`hybrid3d.Session`: the API for writing a training loop over a job's models, data and rewards."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hybrid3d import progress
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.batch.trajectory import Group, Trajectory
from hybrid3d.chat.tokenizer import decoder
from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.rollouts import Rollouts, as_saved, settings_of
from hybrid3d.checkpoint.saver import Saver
from hybrid3d.checkpoint.schedule import Save, state_bytes
from hybrid3d.data.order import Position
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.performance import Timer
from hybrid3d.monitor.validation import validation_metrics
from hybrid3d.parallel_state.world import World
from hybrid3d.rollout.collector import Collector
from hybrid3d.runs.folder import checkpoints, root
from hybrid3d.startup.experiment import Experiment
from hybrid3d.startup.parts import Parts, open_for_generation, open_for_training
from hybrid3d.startup.rank import start_in_users_process
from hybrid3d.training.agreement import check_log_probs
from hybrid3d.training.learner import Metrics, Terms

# From some whole responses' tokens to a loss for each, and optionally values to log by name.
Loss = Callable[[Any], Tensor | tuple[Tensor, dict[str, Tensor]]]

OUTPUTS = {"actor": ("log_probs", "entropy"), "critic": ("values",)}  # what a loss gets from each
ENABLED_BY = {"ref": "actor_rollout_ref.actor.use_kl_loss", "critic": "critic.enable"}


class Finished(NamedTuple):
    """The state after the last finished step, which a save in the middle of the next one stores."""

    step: int
    position: Position
    pending: list[Group]  # the groups in flight
    updates_applied: int


class Session:
    """Generates, scores and trains, from one copy of the weights. docs/api.md describes it.

    Every rank runs the same program, and must call the same methods in the same order.
    """

    _opened_by_user = False

    def __init__(self, *settings: str | Path) -> None:
        """Start from the arguments of `hybrid3d train`: a YAML file, then overrides."""
        if Session._opened_by_user:
            raise RuntimeError("a process can open only one Session, as vLLM keeps its memory")
        job, world = start_in_users_process([str(each) for each in settings])
        self._open(job, world, open_for_training)
        self._resources.callback(world.watchdog.stop)
        Session._opened_by_user = True

    @classmethod
    def for_training(cls, job: Job, world: World) -> Self:
        """Open a session on a rank that has already joined its job."""
        (session := cls.__new__(cls))._open(job, world, open_for_training)
        return session

    @classmethod
    def for_generation(cls, job: Job, world: World, checkpoint: Path | None) -> Self:
        """Open a session that can only validate, and that leaves the output folder untouched."""
        opener = partial(open_for_generation, checkpoint=checkpoint)
        (session := cls.__new__(cls))._open(job, world, opener)
        return session

    def _open(
        self, job: Job, world: World, opener: Callable[[Job, World, ExitStack], Parts]
    ) -> None:
        config = job.config
        self.job, self.world, self.config, self.timer = job, world, config, Timer(world)
        with ExitStack() as resources, world.watchdog.watching_activity("start"):
            parts = opener(job, world, resources)
            self._resources = resources.pop_all()
        self.tokenizer, self.feed, self.engines = parts.chat.tokenizer, parts.feed, parts.engines
        self.learners, self._parts = parts.learners, parts
        self.decode, loaded = decoder(self.tokenizer), parts.loaded
        keep = config.trainer.max_actor_ckpt_to_keep or 0
        self.saver = Saver(world, config.actor.checkpoint.async_save, keep, parts.chat.write_files)

        self.step = loaded.step if loaded else 0  # the number of finished steps
        if self.learners and not config.trainer.val_only:
            progress.steps.plan(self.step, self.total_steps)
        # A run may have resumed from a checkpoint that its own folder does not have.
        saved = world.broadcast_from_rank0(lambda: checkpoints(root(config.trainer)))
        self._saved_step = self.step if self.step in saved else None
        self.changes = parts.changes
        self.between_rounds: Callable[[], None] = lambda: None  # of generation, within a step
        self.checkpoint_bytes = 0
        self._resources.callback(self.saver.close)
        if self.learners:
            self._remember_the_step()
        if self.learners and not config.trainer.val_only:
            roles = [each.engine.role for each in self.learners.values()]
            with world.watchdog.watching_activity("start"):
                base_files = self.saver.prepare(roles, root(config.trainer))
            self.checkpoint_bytes = state_bytes(roles) + base_files.size
        control = config.algorithm.kl_ctrl
        adapted = loaded and control.type == "adaptive"
        self.kl_coefficient = loaded.kl_coefficient if loaded and adapted else control.kl_coef

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if failure is None:  # else the other ranks may be anywhere, so no collective is safe
                self.saver.finish()
                self.saver.close()  # Once one rank has ended, a launcher may kill the others.
                self.world.barrier()

    def close(self) -> None:
        """Finish any save, and stop the reward function's processes."""
        self.__exit__(None)

    @property
    def collector(self) -> Collector:
        assert self._parts.collector, "this session does not generate"
        return self._parts.collector

    @property
    def experiment(self) -> Experiment:
        assert self._parts.experiment, "this session does not train"
        return self._parts.experiment

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def total_steps(self) -> int:
        """The number of steps that `trainer.total_epochs` and `total_training_steps` allow."""
        return self.feed.order.total_steps

    def generate(self, prompts: Sequence[Prompt] | None = None) -> Batch | None:
        """Sample `rollout.n` responses to each prompt, and start scoring them in the background.

        Without `prompts` it takes the next ones of the data, and returns None after the last epoch.
        """
        with self.timer("gen"):
            if prompts is None:
                trajectories = self.collector.collect(
                    self.feed.draw, self.step, self.between_rounds
                )
            else:
                trajectories = self.collector.generate(prompts, self.step)
            self.saver.finish(wait=False)
            return None if trajectories is None else Batch.of(trajectories, self.world)

    def score(self, batch: Batch) -> Tensor:
        """Wait for the rewards, and return the score of every response of the batch."""
        assert self._parts.scorer, "this session does not score"
        with self.timer("reward"):
            self._parts.scorer.finish(batch.trajectories)
            return batch.scores

    def log_probs(self, batch: Batch) -> Tensor:
        """Return the actor's log-prob of each of this rank's tokens, under its current weights."""
        return self._forward("actor", "old_log_prob", batch)

    def reference_log_probs(self, batch: Batch) -> Tensor:
        """Return the reference model's log-prob of each of this rank's tokens."""
        if not self.job.actor.model.lora:
            return self._forward("ref", "ref", batch)
        with self.timer("ref"):
            return self._engine("actor").forward_as_reference(batch)[0]

    def teacher_log_probs(self, batch: Batch) -> Tensor:
        """Return the log-prob that its row's teacher gives to each of this rank's tokens."""
        return self._teachers_outputs(batch)[0]

    def add_teachers_outputs(self, batch: Batch) -> None:
        """Add the teachers' log-probs to the batch's columns, and any top k that the loss needs."""
        outputs, tokens = self._teachers_outputs(batch), batch.tokens
        tokens.teacher_log_probs = outputs[0]
        if self.config.distillation.top_k:
            log_probs, ids = outputs[2:].T.chunk(2, dim=1)
            tokens.teacher_top_log_probs, tokens.teacher_ids = log_probs, ids.long()

    def _teachers_outputs(self, batch: Batch) -> Tensor:
        distillation = self.config.distillation
        if not (teachers := distillation.teachers):
            raise InputError("this session has no teacher; set distillation.enabled=true")
        outputs = torch.zeros(2 + 2 * distillation.top_k, len(batch.responses.run))
        with self.timer("teacher"):
            for name, teacher in teachers.items():
                keys = (each.prompt.teacher_key for each in batch.trajectories)
                if own := [i for i, key in enumerate(keys) if key in (None, teacher.key)]:
                    outputs[:, batch.tokens_of(own)] = self._engine(name).forward(batch.select(own))
        return outputs

    def values(self, batch: Batch) -> Tensor:
        """Return the critic's value of the state before each of this rank's response tokens."""
        return self._forward("critic", "values", batch)

    def update(self, batch: Batch, loss: Loss, **columns: Tensor) -> Metrics:
        """Update the actor on each mini-batch, count the step as finished, and return metrics.

        `loss` maps a micro-batch's per-token tensors, which include `columns`, to one loss per
        token.
        """
        metrics = self._update("actor", batch, loss, columns)
        self.finish_step()
        self.timer.take_spans()
        return metrics | self.timer.take_phases()

    def update_critic(self, batch: Batch, loss: Loss, **columns: Tensor) -> Metrics:
        """Update the critic on each of the batch's mini-batches, and return the metrics."""
        return self._update("critic", batch, loss, columns)

    def finish_step(self) -> None:
        """Count a step as finished, so that a checkpoint resumes after its prompts."""
        self.step += 1
        progress.steps.finish_one()
        self._remember_the_step()

    def skip_step(self) -> None:
        """Count a step that had nothing to train on.

        Until a later step is finished, checkpoints stay before it, so a resumed run tries it again.
        """
        self.step += 1
        progress.steps.finish_one()

    def _remember_the_step(self) -> None:
        groups = self.collector.pending if self.config.generates else []
        pending = [list(map(as_saved, group)) for group in groups]
        self._finished = Finished(self.step, self.feed.order.position, pending, self._updates())

    def _updates(self) -> int:
        return sum(learner.updates_applied for learner in self.learners.values())

    @property
    def finished_step(self) -> int:
        """The last step that was not skipped, which is the one that a save would store."""
        return self._finished.step

    @property
    def has_unsaved_steps(self) -> bool:
        return self.finished_step not in (0, self._saved_step)

    @property
    def is_amid_updates(self) -> bool:
        """Whether an unfinished step has already changed some weights."""
        return self._updates() != self._finished.updates_applied

    def performance(self, batch: Batch) -> Metrics:
        """End the step's timing, and return its times, throughput, memory and place in the run."""
        flops = {name: learner.flops for name, learner in self.learners.items()}
        metrics = self.job.fallbacks.metrics() | self.timer.metrics(batch.trajectories, flops)
        epoch = self.feed.order.position.epoch
        return metrics | {"training/global_step": self.step, "training/epoch": epoch}

    def validate(self) -> Metrics:
        """Generate and score responses to `data.val_files`, and return the metrics."""
        return validation_metrics(self.held_out_responses(), self.config.rollout.val_kwargs.n)

    def held_out_responses(self) -> list[Trajectory]:
        """Generate, score and return responses to `data.val_files`.

        They are also written to `trainer.validation_data_dir`, if that is set.
        """
        if not self.feed.validation_size:
            raise InputError("validation needs data.val_files")
        trainer = self.config.trainer
        with self.world.watchdog.watching("testing"):
            trajectories = self.collector.validate(self.feed.validation_batches(), self.step)
            self.collector.replicas.take_metrics()  # a step's figures are about its own generation
            if folder := trainer.validation_data_dir:
                dump(folder, self.step, trajectories, self.decode, self.world, not trainer.val_only)
        return trajectories

    def save(self, wait: bool = True) -> Path:
        """Save a checkpoint of the finished steps, unless there is one, and return its folder."""
        assert self.learners, "this session does not train"
        if self.finished_step != self._saved_step:
            self.start_saving(Save())
        if wait:
            self.saver.finish()
        return self._checkpoint_folder()

    def _checkpoint_folder(self) -> Path:
        return root(self.config.trainer) / f"global_step_{self.finished_step}"

    def start_saving(self, save: Save) -> None:
        """Save the finished steps. Under `async_save`, `saver.finish` completes the checkpoint."""
        run = {
            "step": self.finished_step,
            "dtype": self.config.model.dtype,
            "model_path": self.config.model.path,
            "data": self._finished.position.model_dump(),
            "kl_coefficient": self.kl_coefficient,
            "schedule_steps": {name: each.steps_done for name, each in self.learners.items()},
            "origin": self.experiment.origin.model_dump(),
            "inputs": self.experiment.inputs,
            "timed": save.timed,
        }
        if adapters := self._parts.adapters:
            run["lora"] = adapters.model_dump()
        pending = None
        if groups := self._finished.pending:
            places = self.feed.places_of([group[0].prompt for group in groups])
            pending = Rollouts(groups, places, settings_of(self.config))
        engines = [each.engine for each in self.learners.values()]
        folder = self._checkpoint_folder()
        self.saver.save(folder, engines, run, pending, self.experiment.config, save.keep_timed)
        self._saved_step = self.finished_step
        self.job.fallbacks.note_saved(self.world)

    def export(self, folder: str | Path, merge: bool = False) -> None:
        """Save a checkpoint, and write the actor from it as `hybrid3d export` does."""
        checkpoint, target = self.save(), Path(folder).expanduser()
        self.world.broadcast_from_rank0(lambda: export(checkpoint, target, merge))

    def _engine(self, role: str) -> Any:
        if engine := (self.engines.trained | self.engines.frozen).get(role):
            return engine
        raise InputError(f"this session has no {role} model; set {ENABLED_BY[role]}=true")

    def _forward(self, role: str, phase: str, batch: Batch) -> Tensor:
        with self.timer(phase):
            return self._engine(role).forward(batch)[0]

    def _update(
        self, role: str, batch: Batch, loss: Loss, columns: Mapping[str, Tensor]
    ) -> Metrics:
        self._engine(role)
        learner, outputs_named = self.learners[role], OUTPUTS[role]
        if not len(batch):
            raise ValueError("the batch has no response to train on")
        if taken := sorted(columns.keys() & {*outputs_named, "responses", "weights"}):
            raise ValueError(f"the loss already gets `{taken[0]}`; give your column another name")
        batch = batch.with_columns(columns)
        unchecked = role == "actor"

        def objective(outputs: Tensor, tokens: PerToken, responses: Ragged) -> Terms:
            named = dict(zip(outputs_named, outputs, strict=True))
            result = loss(PerToken(**vars(tokens) | named, responses=responses))
            terms, means = result if isinstance(result, tuple) else (result, {})
            if terms.shape != tokens.weights.shape:
                raise ValueError("the loss must have one item per token; hybrid3d aggregates them")
            if outputs.requires_grad and not terms.requires_grad:
                raise ValueError(f"the loss has no gradient: compute it from `{outputs_named[0]}`")
            means = {name: torch.as_tensor(value) for name, value in means.items()}
            return Terms(tokens.weights * terms, {"loss": tokens.weights * terms}, means)

        def check_the_first(mini: Batch, outputs: Tensor) -> None:
            nonlocal unchecked
            if unchecked:
                check_log_probs(mini, outputs[0], self.step, self.config)
            unchecked = False

        with self.timer(f"update_{role}"):
            each = learner.mini_batches(batch, self.step + 1)
            mini_batches = (learner.weighted(batch, indices) for indices in each)
            return learner.train(mini_batches, objective, check_the_first)
