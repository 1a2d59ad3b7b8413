"""The run's prompts. Rank 0 alone reads the files, and hands out one batch at a time."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid3d.config import Config
from hybrid3d.data.prompts import Prompt, load_prompts
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.builtin import why_unscorable

log = logging.getLogger(__name__)


class PromptFeed:
    """Creating it, `draw` and `validation_batches` are collectives."""

    def __init__(self, config: Config, tokenizer: Any, vocabulary: int, world: World) -> None:
        self._data, self._epochs, self._world = config.data, config.trainer.total_epochs, world
        filtering = config.algorithm.filter_groups.enable
        self._size_key = "gen_batch_size" if filtering else "train_batch_size"
        self._size: int = getattr(config.data, self._size_key)
        self._train: list[Prompt] = []
        self._validation: list[Prompt] = []
        self._rows, self.validation_size = world.from_first(
            lambda: self._load(config, tokenizer, vocabulary)
        )
        self.epoch, self.drawn = 0, 0  # prompts drawn in this epoch
        self._order = self._shuffled()
        steps = self._epochs * (self._rows // self._size)
        self.total_steps = min(steps, config.trainer.total_training_steps or steps)
        log.info(
            f"{'data':<14}{self._rows} training and {self.validation_size} validation prompts; "
            f"{self.total_steps} steps"
        )

    def _load(self, config: Config, tokenizer: Any, vocabulary: int) -> tuple[int, int]:
        data = self._data
        if not data.train_files:
            raise InputError("data.train_files is required: one or more files of prompts")
        common = data, tokenizer, vocabulary
        self._train = load_prompts(data.train_files, data.train_max_samples, *common)
        self._validation = load_prompts(data.val_files, data.val_max_samples, *common)
        if len(self._train) < self._size:
            raise InputError(
                f"data.{self._size_key}={self._size} is more than the {len(self._train)} prompts "
                "of data.train_files"
            )
        if config.needs_rule_reward and not config.reward.custom_reward_function.path:
            for prompt in self._train + self._validation:
                if problem := why_unscorable(prompt.data_source, prompt.ground_truth):
                    raise InputError(f"{prompt.where}: {problem}")
        return len(self._train), len(self._validation)

    @property
    def position(self) -> dict[str, int]:
        return {"epoch": self.epoch, "drawn": self.drawn, "rows": self._rows}

    def seek(self, epoch: int, drawn: int, rows: int) -> None:
        if rows != self._rows:
            log.warning(
                f"the checkpoint was trained on {rows} prompts, and now there are {self._rows}: "
                f"the run goes on after the first {drawn} of a different order"
            )
        self.epoch, self.drawn = epoch, drawn
        self._order = self._shuffled()

    def _shuffled(self) -> np.ndarray:
        order = np.arange(len(self._train))
        if self._data.shuffle:
            np.random.default_rng([self._data.seed, self.epoch]).shuffle(order)
        return order

    def draw(self) -> list[Prompt]:
        """The next batch, or none after the last epoch. An epoch's partial batch is dropped."""
        if self.drawn + self._size > self._rows:
            if self.epoch + 1 >= self._epochs:
                return []
            self.epoch, self.drawn = self.epoch + 1, 0
            self._order = self._shuffled()
        self.drawn += self._size
        chosen = self._order[self.drawn - self._size : self.drawn]
        return self._world.from_first(lambda: [self._train[index] for index in chosen])

    def validation_batches(self) -> Iterator[list[Prompt]]:
        size = self._data.val_batch_size or max(1, self.validation_size)
        for start in range(0, self.validation_size, size):
            batch = self._validation[start : start + size]
            yield self._world.from_first(batch.copy)
