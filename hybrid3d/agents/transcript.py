"""Keeps the messages that an episode's tokens stand for, which a reward is given."""

from collections.abc import Hashable, Sequence
from itertools import count, groupby

import numpy as np

from hybrid3d.agents.assembly import images_of
from hybrid3d.agents.image_places import Context
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.batch.turn import Turn
from hybrid3d.chat.calls import looks_like_a_call
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import Message, Tools
from hybrid3d.chat.reading import Parsed
from hybrid3d.chat.splicing import ids_after_turn, images_after_turn
from hybrid3d.vision.image import between as images_between
from hybrid3d.vision.image import moved


class Transcript:
    """Reads an episode's turns and writes what follows them, and remembers the messages of both."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._known: dict[tuple[Hashable, ...], list[Message]] = {}  # by place, ids and images
        self._call_numbers = count()

    def read(
        self, context: Sequence[int] | np.ndarray, turn: Sequence[int], tools: Tools
    ) -> Parsed:
        """Split a sampled turn into its parts, and give each of its calls an id.

        A turn with no call but with the looks of one, in whatever format, counts as broken.
        """
        text = self._chat.text(turn)
        parsed = self._chat.read(text, self._chat.end_of(context), tools)
        calls = [{"id": f"call_{next(self._call_numbers)}"} | call for call in parsed.calls]
        broken = parsed.broken or int(not calls and looks_like_a_call(parsed.content, tools))
        parsed = parsed._replace(calls=calls, broken=broken)
        self._known[len(context), *turn] = [parsed.message]
        return parsed

    def after_turn(
        self, ids: Sequence[int], history: list[Message], new: list[Message], tools: Tools
    ) -> Context:
        """Return the ids of `new` messages after a history's `ids`. Places count from those."""
        between = ids_after_turn(self._chat, ids[-1], history, new, tools)
        images = moved(images_after_turn(self._chat, between, history, new), len(ids))
        self._known[len(ids), *between] = new
        if images:
            self._known[len(ids), *between, *images] = new
        return Context(between, images)

    def messages(self, outputs: Sequence[AgentLoopOutput], turns: Sequence[Turn]) -> list[Message]:
        """Return all that follows the outputs' prompts as messages."""
        messages = []
        for output in outputs:
            images = images_of(output, turns)
            ids = output.prompt_ids + output.response_ids
            start = len(output.prompt_ids)
            for sampled, flags in groupby(output.response_mask):
                run = ids[start : start + len(list(flags))]
                shown = images_between(images, start, start + len(run))
                if known := self._known.get((start, *run, *shown)):
                    messages += known
                elif sampled:
                    messages.append(self.read(ids[:start], run, None).message)
                else:  # A loop has made these ids itself.
                    text = self._chat.decode(run, skip_special_tokens=True)
                    messages.append({"role": "user", "content": text})
                start += len(run)
        return messages
