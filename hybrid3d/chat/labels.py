"""Turns a conversation into sequences of tokens, and marks those that the model is to learn."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import REASONING, Message, calls_of, texts
from hybrid3d.chat.reading import THINK
from hybrid3d.chat.spelling import INLINE, with_thought
from hybrid3d.chat.trained_parts import TurnCheck
from hybrid3d.errors import InputError

NO_STOP = "the chat template ends some turns with no stop token, so the EOS is trained after them"
OTHER_MODE = (
    "the chat template writes some of these messages as it generates them with enable_thinking={}, "
    "which is not its default; set that in data.apply_chat_template_kwargs when you generate"
)
NO_THOUGHT = (
    "the chat template opens a thought when the model generates, but writes none for some of these "
    "messages, so they are trained without one, as the template writes them"
)


class Labelled(NamedTuple):
    """A sequence of a conversation for SFT, with a flag for each token that is trained on."""

    ids: np.ndarray
    mask: np.ndarray


class Answer(NamedTuple):
    """The text of a trained message, with the text around it."""

    context: str  # since the sequence's start, or since the answer before it
    body: str
    end: str  # up to its stop token
    rest: str  # what the template writes after that, while this is the last message

    @property
    def text(self) -> str:
        return self.context + self.body + self.end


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
        self._messages = chat.prepare(where, messages)
        self._options = options
        self._allow_mismatch = allow_mismatch
        self._following: dict[int, Answer | None] = {}
        self.notices: set[str] = set()

    def sequences(self, trained: list[int]) -> Iterator[list[Answer]]:
        """Yield the answers of each sequence. `trained` has the indices of assistant's messages."""
        while trained:
            answers = [self._exact(trained[0])]
            for earlier, index in pairwise(trained):
                if not (answer := self._after(earlier, answers[-1], index)):
                    break
                answers.append(answer)
            answers = answers[: self._count_confirmed(answers, trained)]
            for index, answer in zip(trained, answers, strict=False):
                check = TurnCheck(self._chat, self._where, index + 1, self._messages[index])
                check.check(answer.context, answer.body, self._options.get("tools"))
            yield answers
            trained = trained[len(answers) :]

    def _exact(self, index: int) -> Answer:
        history = self._messages[:index]
        prompt = self._chat.render(self._where, history, **self._prompting)
        return self._answer(history, prompt, index)

    def _after(self, earlier: int, last: Answer, index: int) -> Answer | None:
        """Return a message's answer as it follows the `earlier` one, unless it rewrites that."""
        if index not in self._following:
            try:
                self._following[index] = self._in_short_history(earlier, last, index)
            except InputError:  # The whole history will tell whether the message is at fault.
                self._following[index] = None
        return self._following[index]

    def _in_short_history(self, earlier: int, last: Answer, index: int) -> Answer | None:
        first = next(
            i for i, message in enumerate(self._messages) if message["role"] == "assistant"
        )
        start = self._messages[:first]
        before = self._apply([*start, self._messages[earlier]]).removesuffix(last.rest)
        before = before.removesuffix(last.end) + last.end
        history = start + self._messages[earlier:index]
        prompt = self._apply(history, **self._prompting)
        if not prompt.startswith(before):
            return None
        answer = self._answer(history, prompt, index)
        return answer._replace(context=answer.context.removeprefix(before))

    def _count_confirmed(self, answers: list[Answer], trained: list[int]) -> int:
        """Count the leading answers whose text is what the template makes of the whole history."""

        def differs(place: int) -> bool:
            text = "".join(answer.text for answer in answers[: place + 1])
            return place > 0 and text != self._exact(trained[place]).text

        if not differs(len(answers) - 1):
            return len(answers)
        return bisect_left(range(len(answers)), True, key=differs)

    @property
    def _prompting(self) -> dict[str, Any]:
        return self._options | {"add_generation_prompt": True}

    def _apply(self, messages: list[Message], **options: Any) -> str:
        options = self._options | {"add_generation_prompt": False} | options
        return self._chat.template.apply(self._where, messages, **options)

    def _answer(self, history: list[Message], prompt: str, index: int) -> Answer:
        """Return the answer of a message after `history`, whose generation prompt is `prompt`."""
        whole = self._apply([*history, self._messages[index]])
        if whole.startswith(prompt):
            context, turn = prompt, whole[len(prompt) :]
        else:
            context, turn = self._reconcile(history, prompt, whole, index)
        next_role = "tool" if calls_of(self._messages[index]) else "user"
        if index + 1 < len(self._messages):
            next_role = self._messages[index + 1]["role"]
        body, end, rest = self._chat.endings.split(turn, next_role)
        if end == self._chat.tokenizer.eos_token and end not in turn:
            self.notices.add(NO_STOP)
        return Answer(context, body, end, rest)

    def _reconcile(
        self, history: list[Message], prompt: str, whole: str, index: int
    ) -> tuple[str, str]:
        """Return the context and the text of a turn that does not follow its generation prompt."""
        if turn := self._turn_without_history(prompt, whole, index):
            return prompt, turn
        mode_is_set = "enable_thinking" in self._chat.template.options | self._options
        for thinks in () if mode_is_set else (True, False):
            other = self._apply(history, **self._prompting, enable_thinking=thinks)
            if whole.startswith(other):
                self.notices.add(OTHER_MODE.format(str(thinks).lower()))
                return other, whole[len(other) :]
        if self._allow_mismatch:
            context = re.sub(r"<[^\s<>]*\Z", "", commonprefix([prompt, whole]))
            return context, whole[len(context) :]
        if THINK.left_open_by(prompt):
            if whole.startswith(prompt.rstrip()):
                return prompt.rstrip(), whole[len(prompt.rstrip()) :]
            if turn := self._turn_with_thought(history, prompt, index):
                return prompt, turn
            unopened = prompt.rstrip().removesuffix(THINK.opening)
            if whole.startswith(unopened):
                self.notices.add(NO_THOUGHT)
                return unopened, whole[len(unopened) :]
        same = len(commonprefix([prompt, whole]))
        raise InputError(
            f"{self._where}: the chat template does not begin message {index + 1} with its "
            f"generation prompt, but has {whole[same:]!r:.60} for {prompt[same:]!r:.60}"
            + (", under this enable_thinking" if mode_is_set else "")
            + "; data.ignore_input_ids_mismatch=true trains from where they part"
        )

    def _turn_without_history(self, prompt: str, whole: str, index: int) -> str:
        """Return a turn's text, if the template changes only earlier turns once it is added.

        gpt-oss's template drops the reasoning before calls as soon as there is a final answer, but
        the model has that reasoning in view while it writes the answer.
        """
        question = [{"role": "user", "content": "?"}]
        asking = self._apply(question, **self._prompting)
        opening = asking.removeprefix(self._apply(question))
        answered = self._apply([*question, self._messages[index]])
        turn = answered.removeprefix(asking)
        fits = answered.startswith(asking) and prompt.endswith(opening)
        return turn if fits and whole.endswith(opening + turn) else ""

    def _turn_with_thought(self, history: list[Message], prompt: str, index: int) -> str:
        """Close the thought that the prompt has opened, if the template shows it in the content."""
        message = self._messages[index]
        if self._chat.template.spelling.reasoning_field != INLINE or message.get(REASONING):
            return ""
        content = "\n".join(texts(message))
        if THINK.closing in content:
            message = message | {"content": f"{THINK.opening}\n{content}"}
        else:
            message = message | {"content": with_thought("", content)}
        whole = self._apply([*history, message])
        turn = whole.removeprefix(prompt)
        shows_calls = all(call["function"]["name"] in turn for call in calls_of(message))
        if not (whole.startswith(prompt) and shows_calls):
            return ""
        self._messages[index] = message  # Later turns have it in their context, as in an episode.
        return turn


def label(chat: ChatFormat, where: str, answers: list[Answer]) -> Labelled:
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
    return Labelled(ids, mask)
