"""Create the components of a `Session`, checking the input before the slow model loading."""

import logging
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid3d import progress
from hybrid3d.chat.format import ChatFormat
from hybrid3d.checkpoint.format import KINDS, Adapters, Summary, checkpoint_files, read_summary
from hybrid3d.checkpoint.weights import MergedFiles, describe_adapters
from hybrid3d.config.copies import with_resolved
from hybrid3d.data.feed import PromptFeed
from hybrid3d.errors import InputError
from hybrid3d.garbage import collecting_rarely
from hybrid3d.job.decoding import asks_for_flashinfer
from hybrid3d.job.job import Job, sequences_at_once
from hybrid3d.job.summary import summarize
from hybrid3d.models.hub import checkpoint_of
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.responses import ResponseReader
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.rollout.collector import Collector
from hybrid3d.runs.reading import reading
from hybrid3d.startup.experiment import (
    NO_CHANGES,
    Changes,
    Experiment,
    check_starting_weights,
    describe_experiment,
    find_changes,
)
from hybrid3d.startup.inputs import Inputs, find_weights, read_inputs
from hybrid3d.startup.libraries import prepare_libraries
from hybrid3d.startup.output import START_AFRESH, claim_output, clear_output
from hybrid3d.startup.pending import restore_pending
from hybrid3d.startup.read_ahead import reading_ahead
from hybrid3d.training.learner import Learner

if TYPE_CHECKING:
    from hybrid3d.startup.models import Engines

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """The components of a `Session`, and the summary of the checkpoint that it loaded, if any."""

    job: Job  # with the precision and the output folder that opening has settled
    chat: ChatFormat
    feed: PromptFeed
    engines: "Engines"
    learners: dict[str, Learner]  # by role
    loaded: Summary | None  # of the checkpoint that the weights came from
    adapters: Adapters | None = None
    scorer: Scorer | None = None  # This and the collector are None if nothing generates.
    collector: Collector | None = None
    experiment: Experiment | None = None  # This is None in a session that only generates.
    changes: Changes = NO_CHANGES


def open_for_training(job: Job, world: World, resources: ExitStack) -> Parts:
    """Lock the output folder, load the data and models, and resume from a checkpoint if due.

    Return the session's components. Every rank must call this.
    """
    job = _with_dtype(job, world)
    pool = _begin(job, world, resources)
    for line in summarize(job, world.device_name, str(job.config.model.dtype)):
        log.info(line)
    job, start = claim_output(job, world)
    with reading(start) if start else nullcontext():
        return _load_for_training(job, world, resources, pool, start)


def _load_for_training(
    job: Job, world: World, resources: ExitStack, pool: RewardPool | None, start: Path | None
) -> Parts:
    config = job.config
    loaded = read_summary(start) if start else None
    inputs = read_inputs(job, world, resources, trains=True)
    feed = inputs.feed
    has_pending = False
    if loaded and not config.trainer.val_only:
        pending = loaded.rollouts.groups if loaded.rollouts else 0
        has_pending = feed.order.resume(loaded.data, loaded.step, pending) and pending > 0
    unit = "prompts" if config.generates else "rows"
    sizes = f"{feed.training_size} training and {feed.validation_size} validation {unit}"
    log.info(f"{'data':<14}{sizes}; {feed.order.total_steps} steps")
    for line in feed.order.shares:
        log.info(f"{'':<14}{line}")
    find_weights(job, world)
    actor = job.actor.folder, job.actor.model, config.model.path
    adapters = world.broadcast_from_rank0(lambda: describe_adapters(*actor))
    if adapters and loaded and loaded.lora and adapters.base_crc32 != loaded.lora.base_crc32:
        raise InputError(
            f"{start} has adapters for other weights than those of {config.model.path}"
            f"{START_AFRESH}"
        )
    experiment = describe_experiment(job, world, inputs.chat.tokenizer, feed)
    changes = NO_CHANGES
    if start and loaded:
        check_starting_weights(start, loaded, job, experiment.origin, world)
        changes = world.broadcast_from_rank0(lambda: find_changes(start, loaded, experiment))

    if pool:
        module = _import("engines", job, world, pool)
        _match_rows_to_reward(job, feed, pool)
        engines = module.load_for_training(job, world, inputs)
    else:
        engines = _import("models", job, world, pool).load_models(job, world)
    learners = {}
    for name, engine in engines.trained.items():
        section = name if config.generates else "train"
        learners[name] = Learner(engine, engine.role.training, feed.order.total_steps, section)
    if start and loaded:  # the reference stays the model as it was loaded
        for name, learner in learners.items():
            files = {kind: checkpoint_files(start, name, kind) for kind in KINDS}
            learner.engine.load_state(files, loaded.models[name]["updates"])
            learner.steps_done = loaded.schedule_steps[name]
        log.info(f"resumed from {start}")
    step = loaded.step if loaded else 0
    finished = step >= feed.order.total_steps
    world.broadcast_from_rank0(job.fallbacks.tidy)
    clear_output(config.trainer, world, start, step, changes, finished)
    parts = Parts(job, inputs.chat, feed, engines, learners, loaded, adapters)
    parts = parts._replace(experiment=experiment, changes=changes)
    if not pool:
        return parts
    scorer = _scorer(job, world, pool, inputs, engines)
    collector = Collector(
        config, engines.replicas, scorer, feed.training_size, feed.order.note_solved
    )
    if start and loaded and has_pending:
        restore_pending(start, loaded.step, job, world.rank, feed, collector, scorer)
    return parts._replace(scorer=scorer, collector=collector)


def open_for_generation(
    job: Job, world: World, resources: ExitStack, checkpoint: Path | None
) -> Parts:
    """Load the actor for vLLM alone, from `checkpoint` if there is one. A collective."""
    if not world.agrees_on(checkpoint):
        raise InputError("--checkpoint: the run has saved meanwhile; name one global_step_N of it")
    job = _with_dtype(job, world)
    pool = _begin(job, world, resources)
    assert pool
    inputs = read_inputs(job, world, resources, trains=False)
    files, actor, adapters = find_weights(job, world), job.actor, None
    if folder := actor.adapter_init.folder:
        adapters = adapter_files(folder, actor.model)
    elif isinstance(files, MergedFiles):  # Merging would round small adapters away.
        actor = replace(actor, model=replace(actor.model, lora=files.lora))
        job = replace(job, roles=job.roles | {"actor": actor})
        adapters, files = files.adapters, files.base
    responses = inputs.feed.validation_size * job.config.rollout.val_kwargs.n
    max_sequences = sequences_at_once(job.config.rollout, job.generation, responses)
    job = replace(job, max_sequences=max_sequences)
    module = _import("engines", job, world, pool)
    _match_rows_to_reward(job, inputs.feed, pool)
    engines = module.load_for_generation(job, world, inputs, files, adapters)
    scorer = _scorer(job, world, pool, inputs, engines)
    collector = Collector(job.config, engines.replicas, scorer, inputs.feed.training_size)
    loaded = read_summary(checkpoint) if checkpoint else None
    return Parts(job, inputs.chat, inputs.feed, engines, {}, loaded, None, scorer, collector)


def _with_dtype(job: Job, world: World) -> Job:
    """Return the job with a precision, whose default depends on the device."""
    dtype = str(world.dtype(job.config.model.dtype)).removeprefix("torch.")
    return replace(job, config=with_resolved(job.config, {"actor_rollout_ref.model.dtype": dtype}))


def _begin(job: Job, world: World, resources: ExitStack) -> RewardPool | None:
    """Start and return any pool of reward workers.

    The workers import the reward function in the background. Models that are checkpoints of
    another run are protected from its pruning until the session ends.
    """
    for role in job.roles.values():
        if checkpoint := checkpoint_of(role.folder):
            resources.enter_context(reading(checkpoint))
    if not job.config.generates:
        return None
    return resources.enter_context(closing(RewardPool(job.config, world.local_size, world.store)))


def _import(module: str, job: Job, world: World, pool: RewardPool | None) -> Any:
    """Import `startup.models` or `startup.engines`, and return it once the reward's workers run.

    The import is slow. The workers start and the weights are read from disk in the meantime.
    """
    if pool:
        pool.check_start()
    folders = [role.folder for role in job.roles.values()]
    with (
        progress.phase("importing the engines"),
        reading_ahead(folders, world.place),
        collecting_rarely(),
    ):
        prepare_libraries(world.device.type == "cuda", asks_for_flashinfer(job.config.rollout))
        imported = import_module(f"hybrid3d.startup.{module}")
    if pool:
        with world.watchdog.waiting(), progress.phase("importing the reward function"):
            pool.wait_until_ready()
    log.info("loading the models and starting vLLM" if pool else "loading the models")
    return imported


def _match_rows_to_reward(job: Job, feed: PromptFeed, pool: RewardPool) -> None:
    """Keep the rows' columns only if a reward asks for them, and then check them. A collective."""
    if not pool.needs_rows:
        feed.drop_columns()
    elif not job.config.has_own_loop:  # A program may bring rows with other columns.
        pool.check_columns(feed.column_names())


def _scorer(job: Job, world: World, pool: RewardPool, inputs: Inputs, engines: "Engines") -> Scorer:
    model = None
    if inputs.reward_chat:
        limit = job.config.reward.reward_model.max_length
        model = RewardModel(engines.frozen["reward_model"], inputs.reward_chat, limit)
    return Scorer(job.config, pool, model, ResponseReader(inputs.chat).read, world)
