"""The run's prompts. Rank 0 alone reads the files, and hands out one batch at a time."""

import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.labels import LabelledSequence
from hybrid3d.chat.messages import images_in
from hybrid3d.config import Config
from hybrid3d.data.conversations import ConversationReader
from hybrid3d.data.images import RowImages
from hybrid3d.data.order import Order
from hybrid3d.data.pairs import reader_for
from hybrid3d.data.prompts import (
    NO_AGENTS,
    Agents,
    Prompt,
    load_prompts,
    parse_prompt,
    tokenize_prompts,
)
from hybrid3d.data.reasoning_gym import gym_files, warn_if_the_scorer_is_replaced
from hybrid3d.errors import Failure, InputError
from hybrid3d.parallel_state.world import World
from hybrid3d.vision.decoding import encoded_bytes
from hybrid3d.vision.image import Image
from hybrid3d.vision.pack import ImagePack, own_file

log = logging.getLogger(__name__)


class PromptFeed:
    """Holds the prompts on rank 0. Creating it is a collective, and so are most of its methods."""

    def __init__(
        self,
        config: Config,
        chat: ChatFormat,
        vocab_size: int,
        world: World,
        trains: bool = True,
        agents: Agents = NO_AGENTS,
        pad_id: int | None = None,
        pack: ImagePack | None = None,
    ) -> None:
        """Load the prompts on rank 0. If `trains` is false, only validation files are read.

        `pad_id` is that of a reward model that is to be trained. The `pack` takes the pictures
        that rows hold.
        """
        self._config = config
        self._data = config.data
        self._chat = chat
        self._vocab_size = vocab_size
        self._world = world
        generated = {**agents.generated, **gym_files(config.rollout.agent)}
        self._agents = agents._replace(generated=generated)
        self._pad_id = pad_id
        self._images = RowImages.of(config, chat.processor, pack)
        self._teacher_column = None
        if len(config.distillation.teachers) > 1:
            self._teacher_column = config.distillation.teacher_key
        self._keeps_columns = config.reward.has_own_function
        self._train: list[Prompt] = []
        self._validation: list[Prompt] = []
        self.training_size, crc32, self.validation_size = world.broadcast_from_rank0(
            lambda: self._load(trains)
        )
        if self._images.processor and world.size > world.local_size:
            self._check_nodes_see_images()
        if trains:
            files = world.broadcast_from_rank0(self._files) if config.data.train_weights else None
            self.order = Order(config, self.training_size, crc32, files)

    def _check_nodes_see_images(self) -> None:
        problem = ""
        try:
            for image in self._world.broadcast_from_rank0(self._some_images):
                encoded_bytes(image)
        except Failure as error:
            problem = f"rank {self._world.rank}: {error}"
        if problem := max(self._world.gather(problem)):
            raise InputError(problem)

    def _some_images(self) -> list[Image]:
        """Return, for each data file, an image that has its own file and one that has none."""
        found = {}
        for split, prompts in enumerate([self._train, self._validation]):
            for prompt in prompts:
                for image in images_in(prompt.messages):
                    found[split, prompt.file, own_file(image) is None] = image
        return list(found.values())

    def _files(self) -> np.ndarray:
        return np.array([prompt.file for prompt in self._train], np.int32)

    def _load(self, trains: bool) -> tuple[int, int, int]:
        data = self._data
        if trains and not data.train_files and not self._config.has_own_loop:
            raise InputError("data.train_files is required: one or more files of prompts")
        if trains:
            self._train = self._read(data.train_files, data.train_max_samples)
        self._validation = self._read(data.val_files, data.val_max_samples)
        self._check_teachers(self._train)
        rows = self._train + self._validation
        warn_if_the_scorer_is_replaced(self._config)
        if self._agents.names and rows and not any(prompt.agent for prompt in rows):
            log.warning(
                "no row uses an agent, so the tools and loops have no effect; set "
                "actor_rollout_ref.rollout.agent.default_agent_loop, to tool_agent for tools, or "
                "add an agent_name column"
            )
        return len(self._train), _checksum(p.messages for p in self._train), len(self._validation)

    def _read(self, files: list[str], max_samples: int) -> list[Prompt]:
        common = self._data, self._chat, self._vocab_size
        if self._config.generates:
            options = self._agents, self._teacher_column, self._keeps_columns
            return load_prompts(files, max_samples, *common, *options, self._images)
        reader = reader_for(self._config.command, *common, self._pad_id)
        return reader.load(files, max_samples, images=self._images)

    def _check_teachers(self, prompts: list[Prompt]) -> None:
        if not self._teacher_column:
            return
        keys = [each.key for each in self._config.distillation.teachers.values()]
        for prompt in prompts:
            if prompt.teacher_key not in keys:
                raise InputError(
                    f"{prompt.where}: {self._teacher_column}={prompt.teacher_key!r:.200} is the "
                    f"key of no teacher; they have {', '.join(map(str, keys))}"
                )

    def as_prompts(self, given: Sequence[Prompt | dict[str, Any]]) -> list[Prompt]:
        """Return the prompts that a program has given. A dict is read as a data file's row is."""
        prompts = [each for each in given if isinstance(each, Prompt)]
        if len(prompts) == len(given):
            return prompts
        return self._world.broadcast_from_rank0(lambda: self._read_given(given))

    def _read_given(self, given: Sequence[Prompt | dict[str, Any]]) -> list[Prompt]:
        prompts = []
        for index, row in enumerate(given):
            where = f"the given prompts, row {index + 1}"
            if isinstance(row, dict):
                options = self._agents, self._teacher_column, self._keeps_columns
                row = self._images._replace(pack=None).of_row(where, row)
                row = parse_prompt(where, row, False, index, self._data, *options)
            elif not isinstance(row, Prompt):
                raise InputError(f"{where}: expected an object with named columns")
            prompts.append(row)
        self._check_teachers(prompts)
        return tokenize_prompts(
            prompts, "the given prompts", self._data, self._chat, self._vocab_size, self._agents
        )

    def labelled(self, row: dict[str, Any]) -> tuple[LabelledSequence, ...]:
        """Return the sequences of a conversation that a program has given. It is no collective."""
        where = "the given conversation"
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected an object with named columns, such as messages")
        data = self._data
        if self._config.generates:
            limit = data.max_prompt_length + data.max_response_length
            data = data.model_copy(update={"max_length": limit})
        columns = data.messages_key, "prompt", "completion"
        row = self._images._replace(pack=None, message_columns=columns).of_row(where, row)
        reader = ConversationReader(data, self._chat, self._vocab_size)
        parsed = reader.parse(where, row, False, 0)
        return reader.labelled(parsed) if parsed else ()

    def checksums(self) -> dict[str, int]:
        """Return checksums of the parts of the rows that the data's position does not cover."""
        return self._world.broadcast_from_rank0(
            lambda: {
                "training_truths": _checksum(map(_truth, self._train)),
                "validation_rows": _checksum(prompt.messages for prompt in self._validation),
                "validation_truths": _checksum(map(_truth, self._validation)),
            }
        )

    def check_each(self, check: Callable[[Prompt], object]) -> None:
        """Call a function that may raise an InputError on every prompt. A collective."""

        def check_all() -> None:
            for prompt in self._train + self._validation:
                check(prompt)

        self._world.broadcast_from_rank0(check_all)

    def column_names(self) -> set[str]:
        """Return the columns that any row has, among those that are kept."""
        rows = self._train + self._validation
        return self._world.broadcast_from_rank0(lambda: {name for p in rows for name in p.columns})

    def drop_columns(self) -> None:
        """Free the rows that were kept for a reward, which has turned out not to ask for them."""
        if not self._keeps_columns:
            return
        self._keeps_columns = False
        no_columns: Mapping[str, Any] = {}
        for prompts in self._train, self._validation:
            prompts[:] = [p if p.agent else p._replace(columns=no_columns) for p in prompts]

    def draw(self) -> list[Prompt]:
        """Return the next batch of training prompts, which is empty after the last epoch."""
        return self.prompts_at(self.order.draw())

    def prompts_at(self, places: Iterable[int]) -> list[Prompt]:
        return self._world.broadcast_from_rank0(
            lambda: [self._train[place]._replace(place=int(place)) for place in places]
        )

    def places_of(self, prompts: list[Prompt]) -> list[int]:
        """Return each prompt's index in the list of training prompts.

        This can differ from its row number, since rows may have been filtered or subsampled.
        """

        def find() -> list[int]:
            places = {prompt.row: place for place, prompt in enumerate(self._train)}
            return [places[prompt.row] for prompt in prompts]

        return self._world.broadcast_from_rank0(find)

    def validation_batches(self) -> Iterator[list[Prompt]]:
        size = self._data.val_batch_size or max(1, self.validation_size)
        for start in range(0, self.validation_size, size):
            batch = self._validation[start : start + size]
            yield self._world.broadcast_from_rank0(batch.copy)


def _truth(prompt: Prompt) -> tuple[Any, ...]:
    """Return what a reward is told about a prompt's row."""
    return prompt.data_source, prompt.ground_truth, prompt.extra_info


def _checksum(items: Iterable[Any]) -> int:
    crc32 = 0
    for item in items:
        crc32 = zlib.crc32(json.dumps(item, sort_keys=True, default=str).encode(), crc32)
    return crc32
