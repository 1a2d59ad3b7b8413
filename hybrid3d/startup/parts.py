"""Create the components of a `Session`, checking the input before the slow model loading."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid3d.checkpoint.format import KINDS, Summary, checkpoint_files, read_summary
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.tokenizer import batch_decoder
from hybrid3d.job.job import Job, sequences_at_once
from hybrid3d.job.summary import summarize
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.rollout.collector import Collector
from hybrid3d.startup.inputs import Inputs, find_weights, read_inputs
from hybrid3d.startup.output import claim_output, clear_output
from hybrid3d.startup.pending import restore_pending
from hybrid3d.startup.rank import import_libraries
from hybrid3d.training.learner import Learner

if TYPE_CHECKING:
    from hybrid3d.startup.engines import Engines

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """The components of a `Session`, and the summary of the checkpoint that it loaded, if any."""

    tokenizer: Any
    feed: PromptFeed
    engines: "Engines"
    learners: dict[str, Learner]  # by role
    scorer: Scorer
    collector: Collector
    loaded: Summary | None  # of the checkpoint that the weights came from


def open_for_training(job: Job, world: World, resources: ExitStack) -> Parts:
    """Lock the output folder, load the data and models, and resume from a checkpoint if due.

    Return the session's components. Every rank must call this.
    """
    config, pool = job.config, _begin(job, world, resources)
    for line in summarize(job, world.device_name, str(config.model.dtype)):
        log.info(line)
    start = claim_output(job, world)
    loaded, inputs = (
        read_summary(start) if start else None,
        _inputs(job, world, pool, resources, trains=True),
    )
    feed = inputs.feed
    has_pending = False
    if loaded and not config.trainer.val_only:
        pending = loaded.rollouts.groups if loaded.rollouts else 0
        has_pending = feed.order.resume(loaded.data, loaded.step, pending) and pending > 0
    sizes = f"{feed.training_size} training and {feed.validation_size} validation prompts"
    log.info(f"{'data':<14}{sizes}; {feed.order.total_steps} steps")
    find_weights(job, world)

    engines = _engines_module(world).load_for_training(job, world, inputs)
    learners = {
        name: Learner(engine, engine.role.training, config, feed.order.total_steps)
        for name, engine in engines.trained.items()
    }
    if start and loaded:  # the reference stays the model as it was loaded
        for name, learner in learners.items():
            files = {kind: checkpoint_files(start, name, kind) for kind in KINDS}
            learner.engine.load_state(files, loaded.models[name]["updates"])
            learner.steps_done = loaded.schedule_steps[name]
        log.info(f"resumed from {start}")
    clear_output(job, world, start, loaded.step if loaded else 0)
    scorer = _scorer(job, world, pool, inputs, engines)
    collector = Collector(config, engines.replicas, scorer)
    if start and loaded and has_pending:
        restore_pending(start, loaded.step, job, world.rank, feed, collector, scorer)
    return Parts(inputs.tokenizer, feed, engines, learners, scorer, collector, loaded)


def open_for_generation(
    job: Job, world: World, resources: ExitStack, checkpoint: Path | None
) -> Parts:
    """Load the actor for vLLM alone, from `checkpoint` if there is one. A collective."""
    pool = _begin(job, world, resources)
    inputs = _inputs(job, world, pool, resources, trains=False)
    files = find_weights(job, world, checkpoint)
    responses = inputs.feed.validation_size * job.config.rollout.val_kwargs.n
    job = replace(job, max_sequences=sequences_at_once(job.config, job.generation, responses))
    engines = _engines_module(world).load_for_generation(job, world, inputs, files)
    scorer = _scorer(job, world, pool, inputs, engines)
    collector = Collector(job.config, engines.replicas, scorer)
    loaded = read_summary(checkpoint) if checkpoint else None
    return Parts(inputs.tokenizer, inputs.feed, engines, {}, scorer, collector, loaded)


def _begin(job: Job, world: World, resources: ExitStack) -> RewardPool:
    """Fill in the default dtype, and start and return the pool of reward workers.

    The workers import the reward function in the background.
    """
    model = job.config.model
    model.fill("dtype", str(world.dtype(model.dtype)).removeprefix("torch."))
    return resources.enter_context(closing(RewardPool(job.config, world.local_size)))


def _inputs(job: Job, world: World, pool: RewardPool, resources: ExitStack, trains: bool) -> Inputs:
    with world.watchdog.waiting():
        pool.wait_until_ready()
    return read_inputs(job, world, resources, trains)


def _engines_module(world: World) -> Any:
    """Import and return `startup.engines`, which is slow as it loads megatron-core and vLLM."""
    log.info("loading the models and starting vLLM")
    import_libraries(world.device.type == "cuda")
    from hybrid3d.startup import engines

    return engines


def _scorer(job: Job, world: World, pool: RewardPool, inputs: Inputs, engines: "Engines") -> Scorer:
    model = None
    if engine := engines.frozen.get("reward_model"):
        limit = job.config.reward.reward_model.max_length
        model = RewardModel(engine, inputs.reward_tokenizer, limit)
    return Scorer(job.config, pool, model, batch_decoder(inputs.tokenizer), world)
