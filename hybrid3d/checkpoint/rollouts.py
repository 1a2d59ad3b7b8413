"""Saves and reads the responses that partial rollouts have started but not yet trained on."""

import zlib
from collections.abc import Iterator, Mapping
from copy import copy
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt
from safetensors import safe_open

from hybrid3d.batch.trajectory import Group, Progress, Status, Trajectory
from hybrid3d.batch.turn import FinishReason, SamplingParams, Tokens
from hybrid3d.checkpoint import format as checkpoint
from hybrid3d.config import Config
from hybrid3d.config.keys import full
from hybrid3d.data.prompts import Prompt
from hybrid3d.job.schedule import schedule_of

FOLDER = "rollouts"
KEPT_KEYS = full(
    "trainer.v1.trainer_mode trainer.v1.colocate_async.num_warmup_batches "
    "trainer.v1.sampler.max_off_policy_threshold trainer.v1.sampler.max_off_policy_strategy "
    "@rollout.n @rollout.temperature @rollout.top_p @rollout.top_k @rollout.ignore_eos "
    "@actor.router_replay.mode data.max_response_length algorithm.filter_groups.enable"
).split()


class StoredProgress(NamedTuple):
    """A saved trajectory's `Progress`, which is a list of these five values in the index."""

    length: int
    trained_length: int
    version: int
    last_version: int
    finish_reason: FinishReason | None

    @classmethod
    def of(cls, each: Trajectory) -> "StoredProgress":
        return cls(
            each.length, each.trained_length, each.version, each.last_version, each.finish_reason
        )

    def restored(self) -> Progress:
        status = Status.of(self.finish_reason, self.length)
        return Progress(self.length, self.trained_length, self.version, self.last_version, status)


class StoredTrajectory(BaseModel):
    """A saved trajectory's metadata. Any tokens are in the file that rank `owner` wrote."""

    sampling: SamplingParams
    progress: StoredProgress
    owner: NonNegativeInt


class StoredGroup(BaseModel):
    prompt: NonNegativeInt  # its place among the training prompts
    prompt_crc32: int  # of its token ids and its images
    scored: bool
    trajectories: list[StoredTrajectory]


class Index(BaseModel):
    """This is the schema of rollouts/index.json."""

    settings: dict[str, Any]
    groups: list[StoredGroup]


class Rollouts(NamedTuple):
    """The groups of responses not yet trained on, and each one's index in the training prompts."""

    groups: list[Group]
    prompts: list[int]
    settings: dict[str, Any]

    def write(self, folder: Path, rank: int) -> dict[str, int]:
        """Write the tokens that this rank owns, and on rank 0 the index. Returns the checksums."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / _file(rank)]
        checkpoint.write_tensors(dict(self._tensors(rank)), paths[0])
        checkpoint.flush(paths[0])
        if rank == 0:
            paths.append(folder / "index.json")
            groups = list(map(_describe, self.groups, self.prompts))
            paths[1].write_text(Index(settings=self.settings, groups=groups).model_dump_json())
        return {path.name: checkpoint.checksum(path) for path in paths}

    def _tensors(self, rank: int) -> Iterator[tuple[str, torch.Tensor]]:
        for number, group in enumerate(self.groups):
            for place, each in enumerate(group):
                if each.owner != rank or not each.length:
                    continue
                arrays = each.tokens._asdict() | {"routing": each.routing}
                for name, array in arrays.items():
                    if array is not None:
                        yield f"{number}.{place}.{name}", torch.tensor(array)


def as_saved(trajectory: Trajectory) -> Trajectory:
    """Return a copy of a trajectory for a checkpoint. An agent's is saved without its tokens.

    An episode's state is in its agent's code, so a resumed run starts it again.
    """
    if trajectory.prompt.agent:
        return Trajectory(trajectory.prompt, trajectory.group, trajectory.sampling)
    return copy(trajectory)


def _file(rank: int) -> str:
    return f"tokens-{rank:05}.safetensors"


def prompt_crc32(prompt: Prompt) -> int:
    if prompt.agent:
        return 0
    digests = "".join(each.image.digest for each in prompt.images)
    return zlib.crc32(prompt.ids.tobytes() + digests.encode())


def _describe(group: Group, prompt: int) -> StoredGroup:
    return StoredGroup(
        prompt=prompt,
        prompt_crc32=prompt_crc32(group[0].prompt),
        scored=group[0].scored,
        trajectories=[
            StoredTrajectory(
                sampling=each.sampling, progress=StoredProgress.of(each), owner=each.owner
            )
            for each in group
        ],
    )


def settings_of(config: Config) -> dict[str, Any]:
    """Return the settings that must be unchanged on resume for saved responses to be reused."""
    settings = {key: attrgetter(key)(config) for key in KEPT_KEYS}
    if config.model_len_cuts_responses:
        settings["max_model_len"] = config.rollout.max_model_len
    return settings | {
        "batch_size": schedule_of(config).per_round,
        "adv_estimator=remax": config.algorithm.adv_estimator == "remax",
    }


def read_index(folder: Path) -> Index:
    return Index.model_validate_json((folder / "index.json").read_bytes())


def read_tokens(
    folder: Path, owner: int, trajectories: Mapping[tuple[int, int], Trajectory], rank: int
) -> None:
    """Load the tokens of `trajectories` from the file that rank `owner` saved.

    The keys are (group index, index within the group). Only the trajectories that `rank` now owns
    also get their expert routing.
    """
    with safe_open(folder / _file(owner), "numpy") as file:
        names = set(file.keys())
        for (number, place), each in trajectories.items():
            key = f"{number}.{place}"
            arrays: list[np.ndarray] = [file.get_tensor(f"{key}.{name}") for name in Tokens._fields]
            each.tokens = Tokens(*arrays)
            if each.owner == rank and f"{key}.routing" in names:
                each.routing = file.get_tensor(f"{key}.routing")
