"""Turns a conversation into sequences of tokens, and marks those that the model is to learn."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.chat.answers import Answer, AnswerRenderer
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import Message, calls_of, images_in, opening_length
from hybrid3d.chat.trained_parts import TurnCheck
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Image, Images


class Labelled(NamedTuple):
    """A sequence of a conversation for SFT, with a flag for each token that is trained on."""

    ids: np.ndarray
    mask: np.ndarray

    @property
    def images(self) -> Images:
        return ()


class LabelledWithImages(NamedTuple):
    """This has a third item, so that a loop which unpacks two fails instead of training blind."""

    ids: np.ndarray
    mask: np.ndarray
    images: Images


LabelledSequence = Labelled | LabelledWithImages


def labelled_with(ids: np.ndarray, mask: np.ndarray, images: Images) -> LabelledSequence:
    return LabelledWithImages(ids, mask, images) if images else Labelled(ids, mask)


class Labeller:
    """Renders each trained message of one conversation in the context it would be generated in.

    Messages share a sequence until the template rewrites an earlier turn, as Qwen3's drops their
    reasoning. Rendering every prefix would take quadratic time. So a message is rendered after
    only the conversation's start and the trained message before it, and each whole sequence is then
    compared with the template's own text.
    """

    def __init__(
        self,
        chat: ChatFormat,
        where: str,
        messages: list[Message],
        options: dict[str, Any],
        allow_mismatch: bool = False,
    ) -> None:
        self._chat = chat
        self._where = where
        self._tools = options.get("tools")
        self._renderer = AnswerRenderer(chat, where, messages, options, allow_mismatch)
        self._following: dict[int, Answer | None] = {}
        self.notices = self._renderer.notices

    def sequences(self, trained: list[int]) -> Iterator[tuple[list[Answer], list[Image]]]:
        """Yield each sequence's answers and images. `trained` indexes the assistant's messages."""
        self._check_calls_are_answered_in_turn()
        messages = self._renderer.messages
        for index in trained:
            if images_in([messages[index]]):
                raise InputError(
                    f"{self._where}: message {index + 1} has an image, which a model cannot learn "
                    "to write; mark that message with weight 0"
                )
        while trained:
            answers = [self._renderer.exact(trained[0])]
            for earlier, index in pairwise(trained):
                if not (answer := self._after(earlier, answers[-1], index)):
                    break
                answers.append(answer)
            answers = answers[: self._count_confirmed(answers, trained)]
            for index, answer in zip(trained, answers, strict=False):
                check = TurnCheck(self._chat, self._where, index + 1, messages[index])
                check.check(answer.context, answer.body, self._tools)
            yield answers, images_in(messages[: trained[len(answers) - 1]])
            trained = trained[len(answers) :]

    def _check_calls_are_answered_in_turn(self) -> None:
        """Refuse two turns of calls in a row, if the template gives all replies to the last."""
        if self._chat.writes_calls and not self._chat.writes_several_calls:
            for number, pair in enumerate(pairwise(self._renderer.messages), 1):
                if all(map(calls_of, pair)):
                    raise InputError(
                        f"{self._where}: the chat template has one call at a time, but message "
                        f"{number + 1} calls a tool before message {number} has its reply"
                    )

    def _after(self, earlier: int, last: Answer, index: int) -> Answer | None:
        """Return a message's answer as it follows the `earlier` one, unless it rewrites that."""
        if index not in self._following:
            try:
                self._following[index] = self._in_short_history(earlier, last, index)
            except InputError:  # The whole history will tell whether the message is at fault.
                self._following[index] = None
        return self._following[index]

    def _in_short_history(self, earlier: int, last: Answer, index: int) -> Answer | None:
        renderer = self._renderer
        messages = renderer.messages
        start = messages[: min(opening_length(messages), earlier)]
        before = renderer.whole([*start, messages[earlier]]).removesuffix(last.rest)
        before = before.removesuffix(last.end) + last.end
        history = start + messages[earlier:index]
        prompt = renderer.prompt(history)
        if not prompt.startswith(before):
            return None
        answer = renderer.after(history, prompt, index)
        return answer._replace(context=answer.context.removeprefix(before))

    def _count_confirmed(self, answers: list[Answer], trained: list[int]) -> int:
        """Count the leading answers whose text is what the template makes of the whole history."""

        def differs(place: int) -> bool:
            text = "".join(answer.text for answer in answers[: place + 1])
            return place > 0 and text != self._renderer.exact(trained[place]).text

        if not differs(len(answers) - 1):
            return len(answers)
        return bisect_left(range(len(answers)), True, key=differs)


def label(
    chat: ChatFormat, where: str, answers: list[Answer], images: list[Image]
) -> LabelledSequence:
    """Tokenize a sequence as a whole, and mark each answer up to its stop token.

    A token that spans the end of a generation prompt counts as the answer's.
    """
    whole = "".join(answer.text for answer in answers) + answers[-1].rest
    # Each context begins at a stop token, so it has the ids that it has in the whole.
    stops = ["", *(answer.end.lstrip() for answer in answers)]
    contexts = [stop + answer.context for stop, answer in zip(stops, answers, strict=False)]
    encoded, *context_ids = chat.encode([whole, *contexts])
    ids = np.array(encoded, np.int32)
    mask = np.zeros(len(ids), bool)
    stop_places = np.flatnonzero(np.isin(ids, list(chat.endings.marker_ids)))
    end = 0
    for context in context_ids:
        same = len(commonprefix([context, encoded[end : end + len(context)]]))
        start = end + same
        next_stop = stop_places.searchsorted(start)
        if next_stop == len(stop_places) or not chat.endings.marker_ids.isdisjoint(context[same:]):
            raise InputError(
                f"{where}: the tokenizer does not keep the token that ends a turn whole"
            )
        end = int(stop_places[next_stop])
        mask[start : end + 1] = True
    placed = chat.processor.place(where, ids, images) if chat.processor else ()
    return labelled_with(ids, mask, placed)
