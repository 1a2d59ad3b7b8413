"""Turns a response's tokens into what a reward reads."""

from collections.abc import Sequence

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.chat.format import ChatFormat
from hybrid3d.config import Config
from hybrid3d.data.tokenizer import batch_decoder


class ResponseReader:
    def __init__(self, chat: ChatFormat, config: Config) -> None:
        self._decode = batch_decoder(chat.tokenizer)

    def read(self, trajectories: Sequence[Trajectory]) -> None:
        plain = [each for each in trajectories if not each.episode]  # An episode has its text.
        for each, text in zip(plain, self._decode([t.tokens.ids for t in plain]), strict=True):
            each.text = text
