"""Reading and checking all of a job's input, before any model is loaded."""

import logging
from contextlib import ExitStack, closing
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d import progress
from hybrid3d.agents.runner import Runner
from hybrid3d.chat.files import actors_chat_format, load_chat_format
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.tokenizer import load_tokenizer
from hybrid3d.checkpoint.weights import open_weights
from hybrid3d.config.keys import path_key
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import NO_AGENTS, Prompt
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.job.roles import model_path
from hybrid3d.models.classifier import pad_token_id
from hybrid3d.models.files import ModelFiles
from hybrid3d.models.hub import checkpoint_of, shared_model_folder
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.models.tensor_files import TensorFiles
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.builtin import why_unscorable
from hybrid3d.rewards.model import prompt_check
from hybrid3d.runs.folder import root
from hybrid3d.startup.output import first_damage
from hybrid3d.vision.pack import ImagePack

log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """The chat formats, the prompts and the agents of a job."""

    chat: ChatFormat
    reward_chat: ChatFormat | None  # a reward model's
    feed: PromptFeed
    agents: Runner | None  # on the first rank of each generation replica


def read_inputs(job: Job, world: World, resources: ExitStack, trains: bool) -> Inputs:
    """Load the tokenizers and prompts, and refuse rows that could not be scored. A collective."""
    config = job.config
    chat = actors_chat_format(job.actor.folder, config, job.actor.processor)
    vocab_size = job.actor.model.vocab_size
    pack = _open_pack(job, world, resources, trains) if chat.processor else None
    if not config.generates:
        pad_id = pad_token_id(job.actor.model, chat.tokenizer)
        feed = PromptFeed(config, chat, vocab_size, world, pad_id=pad_id, pack=pack)
        return Inputs(chat, None, feed, None)
    _check_teachers_vocabulary(job, chat.tokenizer)
    if unknown := [token for token in config.rollout.stop_token_ids if token >= vocab_size]:
        raise InputError(f"actor_rollout_ref.rollout.stop_token_ids: the model lacks {unknown[0]}")
    runner = _load_agents(job, world, resources, chat)
    agents = runner.agents if runner else NO_AGENTS
    feed = PromptFeed(config, chat, vocab_size, world, trains, agents, pack=pack)
    if config.needs_rule_reward and config.reward.uses_built_in:
        feed.check_each(check_scorable)
    reward_chat = None
    if judge := job.roles.get("reward_model"):
        reward_chat = load_chat_format(judge.folder, config.reward.reward_model.trust_remote_code)
        feed.check_each(prompt_check(reward_chat))
    return Inputs(chat, reward_chat, feed, runner)


def _open_pack(job: Job, world: World, resources: ExitStack, trains: bool) -> ImagePack:
    """Return the store of the rows' pictures, in a folder that all nodes see.

    `hybrid3d eval` must leave the output folder alone, so several nodes use the working one.
    """
    if trains:
        pack = ImagePack(root(job.config.trainer))
        world.broadcast_from_rank0(pack.remove_leftovers)
    else:
        pack = ImagePack(Path.cwd() if world.size > world.local_size else None)
    return resources.enter_context(closing(pack))


def _load_agents(job: Job, world: World, resources: ExitStack, chat: ChatFormat) -> Runner | None:
    """Load the job's loops and tools, if it has any, on each replica's first rank. A collective."""
    if not job.config.rollout.has_agents:
        return None
    runner, problem = None, ""
    if world.rank in (ranks[0] for ranks in job.generation.groups()):
        try:
            with world.watchdog.waiting(), progress.phase("loading the agents and tools"):
                runner = Runner(job.config, chat, job.actor.model.vocab_size)
            resources.callback(runner.close)
        except InputError as error:
            problem = str(error)
    if problem := max(world.gather(problem)):
        raise InputError(problem)
    return runner


def check_scorable(prompt: Prompt) -> None:
    """Refuse a row that no built-in scorer can score."""
    if prompt.agent not in (None, "tool_agent"):  # It may give the score itself.
        return
    if problem := why_unscorable(prompt.data_source, prompt.ground_truth):
        raise InputError(f"{prompt.where}: {problem}")


def _check_teachers_vocabulary(job: Job, tokenizer: Any) -> None:
    for name in job.config.distillation.teachers:
        theirs = load_tokenizer(job.roles[name].folder, job.config.model.trust_remote_code)
        vocabulary = theirs.get_vocab()
        for token, index in sorted(tokenizer.get_vocab().items(), key=itemgetter(1)):
            if vocabulary.get(token) != index:
                raise InputError(
                    f"{path_key(name)}: the teacher has another vocabulary than the actor, whose "
                    f"token {index} is {token!r}"
                )


def find_weights(job: Job, world: World) -> TensorFiles:
    """Download and check every model's weight files, and return the actor's. A collective."""
    found, timeout = {}, job.config.actor_rollout_ref.nccl_timeout
    for name, role in job.roles.items():
        with world.watchdog.waiting():
            shared_model_folder(world.place, timeout, model_path(job.config, name), path_key(name))
        checkpoint = checkpoint_of(role.folder)
        if checkpoint and (damage := first_damage(checkpoint, "actor", world, ["weight"])):
            raise InputError(damage)
        found[name] = open_weights(role.folder, role.model, role.optional_tensors)
    if folder := job.actor.adapter_init.folder:
        adapter_files(folder, job.actor.model)
    if isinstance(files := found["actor"], ModelFiles) and (untrained := files.untrained()):
        log.warning(
            f"{len(untrained)} tensors, such as {untrained[0]}, are not used or trained; "
            "they pass through to exports"
        )
    return files
