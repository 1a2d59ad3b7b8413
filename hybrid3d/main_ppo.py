"""One rank of a training run: `torchrun ... -m hybrid3d.main_ppo [CONFIG.yaml] [key=value ...]`.

Imports stand inside the functions, so that bad input is refused before the slow ones.
"""

import logging
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid3d.config.keys import PATH_KEYS
from hybrid3d.errors import Disagreement, InputError, Restart, RunError
from hybrid3d.job.job import Job
from hybrid3d.job.summary import summarize
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.hub import shared_model_folder
from hybrid3d.monitor.boards import check_wandb
from hybrid3d.rank import import_libraries, run_rank
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.runs import folder

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World
    from hybrid3d.ppo.trainer import Trainer

log = logging.getLogger("hybrid3d")


def build(job: Job, world: "World", rewards: RewardPool) -> "Trainer":
    """Check all input, then load the models. A collective."""
    from hybrid3d.checkpoint.format import read_summary
    from hybrid3d.data.feed import PromptFeed
    from hybrid3d.data.tokenizer import load_tokenizer, stop_ids
    from hybrid3d.models.files import model_files
    from hybrid3d.ppo.algorithm import choose_algorithm
    from hybrid3d.rewards.model import prompt_check

    config = job.config
    dtype = world.dtype(config.model.dtype)
    config.model.fill("dtype", str(dtype).removeprefix("torch."))
    for line in summarize(job, world.device_name, str(config.model.dtype)):
        log.info(line)
    world.broadcast_from_rank0(lambda: folder.check_writable(config.trainer))
    root = folder.root(config.trainer)
    apart = config.trainer.val_only and world.broadcast_from_rank0(lambda: folder.holds_a_run(root))
    if not apart:
        world.broadcast_from_rank0(lambda: folder.lock(root.resolve()))
    start = world.broadcast_from_rank0(lambda: folder.starting_checkpoint(config.trainer))
    if apart:
        root = world.broadcast_from_rank0(lambda: folder.new_validation_folder(root))
        config.trainer.default_local_dir = str(root)
        job.fallbacks.write_to(root)
    if "wandb" in config.trainer.logger:
        world.broadcast_from_rank0(check_wandb)
    if start:
        _check_checkpoint(start, job, world)
    algorithm = choose_algorithm(config)
    with world.watchdog.waiting():
        rewards.wait_until_ready()
    model = config.model
    tokenizer = load_tokenizer(
        job.actor.folder, model.trust_remote_code, model.custom_chat_template
    )
    feed = PromptFeed(config, tokenizer, job.actor.model.vocab_size, world)
    if start and not config.trainer.val_only:
        feed.order.resume((run := read_summary(start)).data, run.step)
    sizes = f"{feed.training_size} training and {feed.validation_size} validation prompts"
    log.info(f"{'data':<14}{sizes}; {feed.order.total_steps} steps")
    if judge := job.roles.get("reward_model"):
        judge_tokenizer = load_tokenizer(judge.folder, config.reward.reward_model.trust_remote_code)
        feed.check_each(prompt_check(judge_tokenizer))
    for name, role in job.roles.items():
        path, timeout = attrgetter(PATH_KEYS[name])(config), config.actor_rollout_ref.nccl_timeout
        with world.watchdog.waiting():
            shared_model_folder(world.place, timeout, path, PATH_KEYS[name])
        model_files(role.folder, role.model, role.optional_tensors)
    if job.actor.model.prediction_layers:
        log.warning("the model's multi-token-prediction layer is left out, of exports too")

    log.info("loading the models and starting vLLM")
    import_libraries(world.device.type == "cuda")
    from hybrid3d.ppo.trainer import Trainer
    from hybrid3d.reshard.manager import MANAGERS
    from hybrid3d.rewards.model import RewardModel
    from hybrid3d.rewards.scoring import Scorer
    from hybrid3d.rollout.collector import Sampler
    from hybrid3d.rollout.engine import Settings, VllmRollout
    from hybrid3d.training.engine import MegatronEngine, TrainableEngine

    stops = stop_ids(job.actor.folder, tokenizer)
    settings = Settings(config.rollout, job.generation, job.max_sequences, stops)
    rollout = VllmRollout(job.actor, settings, dtype, world)
    common = dtype, world, job.fallbacks
    trained = {n: TrainableEngine(r, *common) for n, r in job.roles.items() if r.training}
    frozen = {n: MegatronEngine(r, *common) for n, r in job.roles.items() if not r.training}
    gradient_bytes = max(engine.contiguous_bytes() for engine in trained.values())
    outside = max(engine.bytes_outside_the_block() for engine in (trained | frozen).values())
    # Last, because it sizes the KV cache by the memory that all else has left.
    manager = MANAGERS[job.actor.strategy](
        trained["actor"], rollout, job.actor.model, job.generation, world, gradient_bytes, outside
    )
    reward_model = None
    if judge:
        limit = config.reward.reward_model.max_length
        reward_model = RewardModel(frozen["reward_model"], judge_tokenizer, limit)
    scorer = Scorer(config, rewards, reward_model, world)
    sampler = Sampler(config, manager, rollout, job.generation, tokenizer, scorer, world)
    trainer = Trainer(
        config,
        algorithm,
        feed,
        sampler,
        trained["actor"],
        frozen.get("ref"),
        trained.get("critic"),
        world,
    )
    if start:
        trainer.resume(start)
    elif folder.is_restart(config.trainer):
        log.warning("there is no checkpoint, so the run starts over; see trainer.save_freq")
    where = config.trainer, start, trainer.step
    world.broadcast_from_rank0(job.fallbacks.tidy)
    if aside := world.broadcast_from_rank0(lambda: folder.make_way(*where)):
        log.warning(f"output that does not lead up to this start has been moved to {aside}")
    return trainer


def _check_checkpoint(start: Path, job: Job, world: "World") -> None:
    """A collective, in which each rank reads a share of the files."""
    from hybrid3d.checkpoint.format import find_damage, read_summary

    run, trained = read_summary(start), {n: r for n, r in job.roles.items() if r.training}
    advice = "; to start afresh, set trainer.resume_mode=disable"
    if not trained.keys() == run.models.keys() == run.schedule_steps.keys():
        have, want = (" and ".join(names) for names in (run.models, trained))
        raise InputError(f"{start} holds the {have}, and this run trains the {want}{advice}")
    for name, role in trained.items():
        own = find_damage(start, name, share=slice(world.rank, None, world.size))
        if damage := next(filter(None, world.gather(own)), None):
            raise InputError(f"{damage}; delete {start}, or name another in resume_from_path")
        saved = read_model_spec(start / name / "huggingface", role.model.head)
        if replace(saved, max_positions=role.model.max_positions) != role.model:
            raise InputError(f"{start / name} is not of the model in {PATH_KEYS[name]}{advice}")
    if run.model_path not in (None, path := job.config.model.path):
        log.warning(f"{start} was trained from {run.model_path}, not from {path}{advice}")


def _first_difference(trainer: Any, job: Job, world: "World") -> str | None:
    from hybrid3d.reshard.compare import checksums, first_difference

    engine, manager = trainer.actor.engine, trainer.sampler.switch
    trained = checksums(((r, tensors["weight"]) for r, tensors in engine.state()), engine.dtype)
    with manager:
        weights = dict(trainer.sampler.rollout.internals.model.named_parameters())
        generating = checksums(manager.generation_pieces(weights), engine.dtype)
    names, groups = job.actor.model.shapes(), job.generation.groups()
    return first_difference(names, trained, generating, groups, world)


def train(job: Job, world: "World") -> int:
    with closing(RewardPool(job.config, world.local_size)) as rewards:
        with world.watchdog.watching_activity("start"):
            trainer = build(job, world, rewards)
        try:
            with job.fallbacks.catching_aborts() if world.size > 1 else nullcontext():
                status = trainer.fit()
            world.barrier()
            return status
        except Disagreement as error:
            fault = f"at step {trainer.step + 1}, before its update, {error}"
    trainer.saver.finish()
    if job.could_generate_at_training_tp:
        raise Restart(job.fallbacks.record("logprob_mismatch", fault))
    if tensor := _first_difference(trainer, job, world):
        raise RunError(f"{fault}. The first tensor that differs is {tensor}")
    raise RunError(f"{fault}. All weights are equal, so the two differ in how they compute")


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(str(__doc__).splitlines()[0])
        sys.exit()
    run_rank(train, sys.argv[1:])
