"""`hybrid3d.Session`: the only way to a job's models, data and rewards. See docs/api.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from hybrid3d import progress
from hybrid3d.batch.agreement import check_log_probs
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.batch.given import Given, batch_of, refuse_lost_images
from hybrid3d.batch.mini_batches import split_into_mini_batches
from hybrid3d.batch.sample import Sample
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.chat.tokenizer import decoder
from hybrid3d.checkpoint.export import export
from hybrid3d.config.programs import own_loop
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.timer import Timer
from hybrid3d.monitor.validation import validation_metrics
from hybrid3d.parallel_state.world import World
from hybrid3d.rollout.collector import Collector
from hybrid3d.saving import Checkpoints
from hybrid3d.startup.parts import Parts, open_for_generation, open_for_training
from hybrid3d.startup.rank import start_in_users_process
from hybrid3d.teachers import forward_teachers
from hybrid3d.training.learner import Learner
from hybrid3d.training.objective import Loss, Metrics, Objective, Per, token_weights
from hybrid3d.training.outputs import name_outputs

# The metrics name the time of each model's forward passes as verl does.
FORWARD_PHASES = {"actor": "old_log_prob", "ref": "ref", "critic": "values", "teacher": "teacher"}
ENABLED_BY = {
    "ref": "actor_rollout_ref.actor.use_kl_loss",
    "critic": "critic.enable",
    "teacher": "distillation.enabled",
}


class Observer(Protocol):
    """The loop that runs a session's steps, which the session tells of its generation."""

    def between_rounds(self) -> None: ...
    def generated(self, trajectories: list[Trajectory]) -> None: ...
    def validated(self, trajectories: list[Trajectory]) -> None: ...


class Session:
    """Generates, scores and trains, from one copy of the weights.

    Every rank runs the same program, and must call the same methods in the same order.
    """

    _opened_by_user = False

    def __init__(self, *settings: str | Path, command: str = "train") -> None:
        """Start from the arguments of a `hybrid3d` command: a YAML file, then overrides."""
        if Session._opened_by_user:
            raise RuntimeError("a process can open only one Session, as vLLM keeps its memory")
        job, world = start_in_users_process([str(each) for each in settings], own_loop(command))
        self._open(job, world, open_for_training)
        self._resources.callback(world.watchdog.stop)
        Session._opened_by_user = True

    @classmethod
    def for_training(cls, job: Job, world: World) -> Self:
        """Open a session on a rank that has already joined its job."""
        session = cls.__new__(cls)
        session._open(job, world, open_for_training)
        return session

    @classmethod
    def for_generation(cls, job: Job, world: World, checkpoint: Path | None) -> Self:
        """Open a session that can only validate, and that leaves the output folder untouched."""
        session = cls.__new__(cls)
        session._open(job, world, partial(open_for_generation, checkpoint=checkpoint))
        return session

    def _open(
        self, job: Job, world: World, opener: Callable[[Job, World, ExitStack], Parts]
    ) -> None:
        self.world = world
        self.timer = Timer(world)
        self.observer: Observer | None = None
        # `forward_backward` opens this outside `updating`, and `optim_step` closes it.
        self._single_update: tuple[ExitStack, Metrics] | None = None
        with ExitStack() as resources, world.watchdog.watching_activity("start"):
            self.parts = opener(job, world, resources)
            self._resources = resources.pop_all()
        self.job = self.parts.job
        self.config = self.job.config
        self.tokenizer = self.parts.chat.tokenizer
        self.decode = decoder(self.tokenizer)

        loaded = self.parts.loaded
        self.step = loaded.step if loaded else 0  # the number of finished steps
        self.state: dict[str, Any] = dict(loaded.state) if loaded else {}
        control = self.config.algorithm.kl_ctrl
        self.kl_coefficient = control.kl_coef
        if loaded and control.type == "adaptive":
            self.kl_coefficient = loaded.kl_coefficient

        self.checkpoints = Checkpoints(self.config, self.parts, job.fallbacks, world)
        self._resources.callback(self.checkpoints.saver.close)
        self.remember_state()
        if self.parts.learners and not self.config.trainer.val_only:
            progress.steps.plan(self.step, self.total_steps)
            self.checkpoints.prepare()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if failure is None:  # else the other ranks may be anywhere, so no collective is safe
                self.checkpoints.saver.finish()
                # Once one rank has ended, a launcher may kill the others.
                self.checkpoints.saver.close()
                self.world.barrier()

    def close(self) -> None:
        """Finish any save, and stop the reward function's processes."""
        self.__exit__(None)

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def total_steps(self) -> int:
        """The number of steps that `trainer.total_epochs` and `total_training_steps` allow."""
        return self.parts.feed.order.total_steps

    # Data

    def next_rows(self) -> list[Prompt]:
        """Return the next batch of rows of `data.train_files`, or none after the last epoch."""
        with self.timer("data"):
            return self.parts.feed.draw()

    def validation_rows(self) -> Iterator[list[Prompt]]:
        """Yield the rows of `data.val_files`, `data.val_batch_size` at a time."""
        return self.parts.feed.validation_batches()

    def samples_of(self, row: dict[str, Any]) -> list[Sample]:
        """Return the samples that SFT would make of a conversation, with any images."""
        return [Sample.of(*sequence) for sequence in self.parts.feed.labelled(row)]

    def batch(self, samples: Given) -> Batch:
        """Return a batch of these samples. A list of samples among them is a group."""
        with self.timer("data"):
            if self.config.has_own_loop and (processor := self.job.actor.processor):
                refuse_lost_images(samples, processor.token_id)
            return batch_of(samples, self.job.actor.model.vocab_size, self.world)

    # Generation

    def generate(
        self, prompts: Sequence[Prompt | dict[str, Any]] | None = None
    ) -> GeneratedBatch | None:
        """Sample `rollout.n` responses to each prompt, and start scoring them in the background.

        Without `prompts` it takes the next ones of the data, and returns None after the last epoch.
        """
        collector = self._collector("generate")
        feed = self.parts.feed
        with self.timer("gen"):
            if prompts is None:
                between_rounds = self.observer.between_rounds if self.observer else lambda: None
                trajectories = collector.collect(feed.draw, self.step, between_rounds)
            else:
                trajectories = collector.generate(feed.as_prompts(prompts), self.step)
            self.checkpoints.saver.finish(wait=False)
            if trajectories is None:
                return None
            if self.observer:
                self.observer.generated(trajectories)
            return GeneratedBatch.of(trajectories, self.world)

    def score(self, batch: GeneratedBatch) -> Tensor:
        """Wait for the rewards, and return the score of every response of the batch."""
        self._refuse_during_update("score")
        if not (self.parts.scorer and isinstance(batch, GeneratedBatch)):
            raise ValueError("score needs a batch that generate has returned")
        with self.timer("reward"):
            self.parts.scorer.finish(batch.trajectories)
            self._collector("score").solved.after_scoring(batch.trajectories)
            return batch.scores

    def validate(self) -> Metrics:
        """Generate and score responses to `data.val_files`, and return the metrics."""
        return validation_metrics(self.held_out_responses(), self.config.rollout.val_kwargs.n)

    def held_out_responses(self) -> list[Trajectory]:
        """Generate, score and return responses to `data.val_files`.

        They are also written to `trainer.validation_data_dir`, if that is set.
        """
        collector = self._collector("validate")
        if not self.parts.feed.validation_size:
            raise InputError("validation needs data.val_files")
        trainer = self.config.trainer
        with self.world.watchdog.watching("testing"):
            trajectories = collector.validate(self.validation_rows(), self.step)
            collector.replicas.take_metrics()  # a step's figures are about its own generation
            if folder := trainer.validation_data_dir:
                dump(folder, self.step, trajectories, self.decode, self.world, not trainer.val_only)
        if self.observer:
            self.observer.validated(trajectories)
        return trajectories

    # Passes that change no weight

    def forward(self, batch: Batch, model: str = "actor") -> PerToken:
        """Run a model on the batch, and return its named outputs for this rank's tokens."""
        self._refuse_during_update("forward")
        batch.check_same_on_all_ranks()
        batch = batch.with_columns({})  # This checks those that it has.
        engines = self.parts.engines.trained | self.parts.engines.frozen
        teachers = self.config.distillation.teachers
        with self.timer(FORWARD_PHASES.get(model, model)):
            if model == "teacher" and teachers:
                return forward_teachers(batch, teachers, engines)
            if model == "ref" and self.job.actor.model.lora:
                rows = engines["actor"].forward_as_reference(batch)
                return name_outputs(rows, self.job.actor, backward=False)
            if model not in engines:
                raise self._no_such_model(model)
            return name_outputs(engines[model].forward(batch), engines[model].role, backward=False)

    def log_probs(self, batch: Batch) -> Tensor:
        """Return the actor's log-prob of each of this rank's tokens, under its current weights."""
        return self.forward(batch).log_probs

    def reference_log_probs(self, batch: Batch) -> Tensor:
        """Return the reference model's log-prob of each of this rank's tokens."""
        return self.forward(batch, "ref").log_probs

    def teacher_log_probs(self, batch: Batch) -> Tensor:
        """Return the log-prob that its row's teacher gives to each of this rank's tokens."""
        return self.forward(batch, "teacher").log_probs

    def values(self, batch: Batch) -> Tensor:
        """Return the critic's value of the state before each of this rank's response tokens."""
        return self.forward(batch, "critic").values

    def evaluate(
        self,
        batch: Batch,
        loss: Loss,
        model: str = "actor",
        per: Per = "token",
        grad_norm: bool = False,
        **columns: Tensor,
    ) -> Metrics:
        """Return what a loss logs on the batch, under `val/`. `grad_norm` costs a backward pass."""
        objective = self._objective(batch, loss, model, per, columns, "val")
        if not grad_norm:
            return objective.metrics(self.forward(objective.batch, model))
        self._refuse_during_update("evaluate")
        with self.timer("testing"):
            metrics, norm = self._learner(model).measure(objective)
        return metrics | {"val/grad_norm": norm}

    def check_log_probs(self, batch: GeneratedBatch, log_probs: Tensor) -> None:
        """Raise if the actor's log-probs, from before this step's updates, are far from vLLM's."""
        check_log_probs(batch, log_probs, self.step, self.config.model, self.config.rollout)

    # Updates

    def forward_backward(
        self, batch: Batch, loss: Loss, model: str = "actor", per: Per = "token", **columns: Tensor
    ) -> PerToken:
        """Compute the gradient of a loss over the batch, and return the model's named outputs."""
        learner = self._learner(model)
        objective = self._objective(batch, loss, model, per, columns, learner.section)
        if learner.is_updating:
            return learner.forward_backward(objective)
        with ExitStack() as update:
            metrics = update.enter_context(self.updating(model, 1))
            outputs = learner.forward_backward(objective)
            self._single_update = update.pop_all(), metrics
        return outputs

    def optim_step(self, model: str = "actor") -> Metrics:
        """Apply the gradient of `forward_backward`, and return the update's metrics."""
        learner = self._learner(model)
        if not (self._single_update and learner.is_updating):
            return learner.optim_step()
        update, metrics = self._single_update
        self._single_update = None
        with update:
            learner.optim_step()
        return metrics

    @contextmanager
    def updating(self, model: str = "actor", updates: int | None = None) -> Iterator[Metrics]:
        """Keep a model's gradient and optimizer in GPU memory over several updates.

        On exit, the dict that it yields gets the means of their metrics. The number of `updates` is
        only for the progress display.
        """
        learner = self._learner(model)
        self._refuse_during_update("another update")
        with self.timer(f"update_{model}"), learner.updating(updates) as metrics:
            yield metrics

    def mini_batches(self, batch: Batch, model: str = "actor") -> list[list[int]]:
        """Return the response indices of each of this step's mini-batches, over all PPO epochs."""
        seed = [self.config.data.seed, self.step + 1]
        return split_into_mini_batches(batch, self._learner(model).settings, seed)

    def loss_weights(self, batch: Batch, model: str = "actor", mode: str | None = None) -> Tensor:
        """Return each token's weight in the batch's loss, under `mode` or else `loss_agg_mode`."""
        settings = self._learner(model).settings
        scale = settings.loss_scale_factor or self.config.data.max_response_length
        return token_weights(batch, mode or settings.loss_agg_mode, scale)

    def update(self, batch: Batch, loss: Loss, **columns: Tensor) -> Metrics:
        """Update the actor on each mini-batch, count the step as finished, and return metrics."""
        metrics = self._update_on_mini_batches(batch, loss, "actor", columns)
        return metrics | self.finish_step()

    def update_critic(self, batch: Batch, loss: Loss, **columns: Tensor) -> Metrics:
        """Update the critic on each of the batch's mini-batches, and return the metrics."""
        metrics = self._update_on_mini_batches(batch, loss, "critic", columns)
        self._learner("critic").finish_step()
        return metrics

    def _update_on_mini_batches(
        self, batch: Batch, loss: Loss, model: str, columns: Mapping[str, Tensor]
    ) -> Metrics:
        batch = self._with_columns(batch, model, columns)
        mini_batches = self.mini_batches(batch, model)
        with self.updating(model, len(mini_batches)) as metrics:
            for number, indices in enumerate(mini_batches):
                mini = batch.select(indices)
                outputs = self.forward_backward(mini, loss, model)
                if number == 0 and model == "actor" and isinstance(mini, GeneratedBatch):
                    self.check_log_probs(mini, outputs.log_probs)
                self.optim_step(model)
        return metrics

    def _objective(
        self,
        batch: Batch,
        loss: Loss,
        model: str,
        per: Per,
        columns: Mapping[str, Tensor],
        section: str,
    ) -> Objective:
        batch.check_same_on_all_ranks()
        batch = self._with_columns(batch, model, columns)
        if per == "token" and not hasattr(batch.tokens, "weights"):
            batch.tokens.weights = self.loss_weights(batch, model)
        return Objective(loss, per, batch, self._learner(model).engine.role, section)

    def _with_columns(self, batch: Batch, model: str, columns: Mapping[str, Tensor]) -> Batch:
        has_tokens = self._learner(model).engine.role.model.head == "tokens"
        outputs = ["log_probs", "entropy"] if has_tokens else ["values"]
        if not len(batch):
            raise ValueError("the batch has no response to train on")
        if taken := sorted(columns.keys() & {*outputs, "responses", "weights"}):
            raise ValueError(f"the loss already gets `{taken[0]}`; give your column another name")
        return batch.with_columns(columns)

    # Steps and checkpoints

    def finish_step(self) -> Metrics:
        """Count a step as finished, so that learning rates move on and a checkpoint follows it.

        It returns the seconds of the step's phases, unless `hybrid3d.run` logs those.
        """
        self._refuse_during_update("finish_step")
        for learner in self.parts.learners.values():
            learner.finish_step()
        self._count_step()
        self.checkpoints.remember_step(self.step)
        self.remember_state()
        if self.observer:
            return {}
        self.timer.take_spans()
        return self.timer.take_phases()

    def skip_step(self) -> None:
        """Count a step that had nothing to train on.

        Until a later step is finished, checkpoints stay before it, so a resumed run tries it again.
        """
        self._refuse_after_update("skip_step")
        self._count_step()

    def _count_step(self) -> None:
        self.step += 1
        progress.steps.finish_one()

    @property
    def skipped_steps(self) -> int:
        """The number of steps that have been skipped since the last finished one."""
        return self.step - self.checkpoints.finished_step

    def remember_state(self) -> None:
        """Let the next checkpoint have `state` and `kl_coefficient` as they are now."""
        self.checkpoints.remember_state(self.kl_coefficient, self.state)

    def save(self, wait: bool = True) -> Path:
        """Save a checkpoint of the finished steps, unless there is one, and return its folder."""
        self._refuse_during_update("save")
        self._refuse_after_update("save")
        self.remember_state()
        return self.checkpoints.save(wait)

    def export(self, folder: str | Path, merge: bool = False) -> None:
        """Save a checkpoint, and write the actor from it as `hybrid3d export` does."""
        checkpoint = self.save()
        target = Path(folder).expanduser()
        self.world.broadcast_from_rank0(lambda: export(checkpoint, target, merge))

    def _collector(self, call: str) -> Collector:
        self._refuse_during_update(call)
        if not self.parts.collector:
            raise ValueError(f'{call} needs vLLM, which only a session of command="train" starts')
        return self.parts.collector

    def _learner(self, model: str) -> Learner:
        if model in self.parts.learners:
            return self.parts.learners[model]
        if model in ("ref", "teacher"):
            raise ValueError(f"the {model} model is not trained")
        raise self._no_such_model(model)

    def _no_such_model(self, model: str) -> Exception:
        if model not in ENABLED_BY:
            return ValueError(f"model must be one of {', '.join(FORWARD_PHASES)}, not {model!r}")
        if not self.config.generates:
            return InputError(f"a session of `hybrid3d {self.config.command}` has no {model} model")
        return InputError(f"this session has no {model} model; set {ENABLED_BY[model]}=true")

    def _refuse_after_update(self, call: str) -> None:
        """Refuse to give a finished step's number to weights that a later one has changed."""
        if any(learner.has_stepped for learner in self.parts.learners.values()):
            raise ValueError(f"this step has had an optim_step, so call finish_step before {call}")

    def _refuse_during_update(self, call: str) -> None:
        for name, learner in self.parts.learners.items():
            if learner.is_updating:
                raise ValueError(
                    f"{call} must wait until the {name}'s update has ended, with optim_step and "
                    "the end of any `updating` block"
                )
