"""Makes trajectories of a dump's lines again, with the rows that they were sampled for."""

import json
import logging
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.batch.trajectory import EpisodeFacts, Status, Trajectory
from hybrid3d.batch.turn import Tokens
from hybrid3d.chat.messages import images_in, join_parts
from hybrid3d.config.environments import FILE_PREFIX
from hybrid3d.config.schema import Data
from hybrid3d.data.images import RowImages
from hybrid3d.data.prompts import NO_AGENTS, Prompt, messages_checksum, parse_prompt, read_prompts
from hybrid3d.data.rows import Generated
from hybrid3d.errors import InputError

log = logging.getLogger(__name__)

FIELDS = {"score", "uid", "row", "data_source", "finish_reason", "prompt_ids", "response_ids"}

Record = dict[str, Any]


class Dumped(NamedTuple):
    """A response in a dump. An episode has a record for each of its segments."""

    where: str
    records: list[Record]

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def score(self) -> float:
        return number(self.first["score"])

    @property
    def is_episode(self) -> bool:
        return "segment" in self.first and "turns" in self.first

    @property
    def can_be_scored(self) -> bool:
        """A failed episode has nothing that a reward could read."""
        return not self.is_episode or bool(self.first.get("reward_inputs"))

    def has_other_images(self, prompt: Prompt) -> bool:
        """Tell whether it has seen an image that its row lacks, and that no dump keeps."""
        seen = {image["digest"] for record in self.records for image in record.get("images", [])}
        return bool(seen - {image.digest for image in images_in(prompt.messages)})

    @property
    def scored_itself(self) -> bool:
        """Whether its agent or environment gave the score, which no reward function replaces."""
        return self.is_episode and bool((self.first.get("reward_inputs") or {}).get("score"))


def number(dumped: Any) -> float:
    """Return a score from JSON, which has null for any number that is not finite."""
    return math.nan if dumped is None else float(dumped)


def dump_files(folder: Path, steps: range) -> list[Path]:
    """Return a folder's dumps by step, without those that a later run has displaced."""
    numbered = {int(path.stem): path for path in folder.glob("*.jsonl") if path.stem.isdecimal()}
    return [path for step, path in sorted(numbered.items()) if step in steps]


def read_dump(path: Path) -> list[Dumped]:
    responses: list[Dumped] = []
    for where, record in _records(path):
        response = Dumped(where, [record])
        if response.is_episode and record["segment"] and responses:
            responses[-1].records.append(record)
        else:
            responses.append(response)
    return responses


def _records(path: Path) -> Iterator[tuple[str, Record]]:
    try:
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                where = f"{path}, line {line_number}"
                try:
                    record = json.loads(line)
                except ValueError:
                    log.warning(f"{where} is damaged or still being written, and is left out")
                    continue
                if not (isinstance(record, dict) and record.keys() >= FIELDS):
                    raise InputError(f"{where} is no response that hybrid3d has dumped")
                yield where, record
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


class Rows:
    """Finds the row of a dumped response in the files under `data.KEY`, as they are now."""

    def __init__(self, config: Data, key: str, generated: Generated, images: RowImages) -> None:
        self._images = images
        self._config = config
        self._generated = generated
        self._key = key

    @cached_property
    def prompts(self) -> list[Prompt]:
        files = getattr(self._config, self._key)
        for name in files:
            if name.startswith(FILE_PREFIX) and name not in self._generated:
                raise InputError(f"data.{self._key}: rescore does not start {name}'s environment")
        return read_prompts(files, -1, self._config, self._parse, self._generated, self._images)

    def _parse(self, where: str, row: dict[str, Any], parquet: bool, index: int) -> Prompt:
        without_agent = row | {"agent_name": None}  # No agent is loaded, since none is run.
        prompt = parse_prompt(where, without_agent, parquet, index, self._config, NO_AGENTS, None)
        return prompt._replace(messages=list(map(join_parts, prompt.messages)), columns=row)

    def prompt_of(self, response: Dumped) -> Prompt:
        record = response.first
        if record["row"] in range(len(self.prompts)):
            prompt = self.prompts[record["row"]]
            if _is_of(record, prompt):
                return prompt
        raise InputError(
            f"{response.where} answers another prompt than row {record['row']} (from 0) of "
            f"data.{self._key}; name the files that the run read, with their rows in that order"
        )


def _is_of(record: Record, prompt: Prompt) -> bool:
    if "prompt_checksum" in record:
        return record["prompt_checksum"] == messages_checksum(prompt)
    truth = json.loads(json.dumps(prompt.ground_truth, default=str))
    return (record["data_source"], record.get("gts")) == (prompt.data_source, truth)


def as_trajectory(response: Dumped, group: int, rows: Rows) -> Trajectory:
    """Return a finished trajectory with all that a reward may read of a dumped response."""
    record = response.first
    inputs = record.get("reward_inputs") if response.is_episode else None
    if response.scored_itself:  # Its row is not needed.
        prompt = Prompt(response.where, [], record["data_source"], None, {})
    else:
        prompt = rows.prompt_of(response)
    prompt = prompt._replace(ids=np.array(record["prompt_ids"], np.int32))
    trajectory = Trajectory(prompt, group, status=Status.of(record["finish_reason"], 1))
    trajectory.set_tokens(Tokens.joined([_tokens(each) for each in response.records]))
    if inputs:
        score = inputs["score"] and inputs["score"] | {"score": number(inputs["score"]["score"])}
        trajectory.prompt = prompt._replace(agent=inputs["agent"])
        trajectory.episode = EpisodeFacts(record["num_turns"], {}, score=score)
        trajectory.text = inputs["text"]
        trajectory.extra_fields = inputs["extra_fields"]
    return trajectory


def _tokens(record: Record) -> Tokens:
    ids = np.array(record["response_ids"], np.int32)
    mask = np.array(record["response_mask"], bool)
    return Tokens(ids, mask, np.zeros(len(ids), np.float32), np.array(record["versions"], np.int32))
