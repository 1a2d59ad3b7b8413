"""Finds the text that a model must write for one message, and the context that it writes it in."""

import re
from os.path import commonprefix
from typing import Any, NamedTuple

from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import REASONING, Message, calls_of, texts
from hybrid3d.chat.reading import THINK
from hybrid3d.chat.spelling import INLINE, with_thought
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

Split = tuple[str, str]  # the text before a turn, and the text from its start on


class Answer(NamedTuple):
    """The text of a trained message, with the text around it."""

    context: str  # since the sequence's start, or since the answer before it
    body: str
    end: str  # up to its stop token
    rest: str  # what the template writes after that, while this is the last message

    @property
    def text(self) -> str:
        return self.context + self.body + self.end


class AnswerRenderer:
    """Renders a conversation's messages, and collects `notices` of what a user should know."""

    def __init__(
        self,
        chat: ChatFormat,
        where: str,
        messages: list[Message],
        options: dict[str, Any],
        allow_mismatch: bool,
    ) -> None:
        self._chat = chat
        self._where = where
        self._options = options
        self._allow_mismatch = allow_mismatch
        self._mode_is_set = "enable_thinking" in chat.template.options | options
        self.messages = chat.prepare(where, messages)
        self.notices: set[str] = set()

    def whole(self, messages: list[Message]) -> str:
        options = self._options | {"add_generation_prompt": False}
        return self._chat.template.apply(self._where, messages, **options)

    def prompt(self, messages: list[Message], **more: Any) -> str:
        options = self._options | {"add_generation_prompt": True} | more
        return self._chat.template.apply(self._where, messages, **options)

    def exact(self, index: int) -> Answer:
        """Return a message's answer after its whole history, all of which must be shown."""
        history = self.messages[:index]
        options = self._options | {"add_generation_prompt": True}
        return self.after(history, self._chat.render(self._where, history, **options), index)

    def after(self, history: list[Message], prompt: str, index: int) -> Answer:
        """Return the answer of a message after `history`, whose generation prompt is `prompt`."""
        message = self.messages[index]
        whole = self.whole([*history, message])
        split = (
            _split_after(prompt, whole)
            or self._where_history_changes(prompt, whole, message)
            or self._in_the_other_mode(history, prompt, whole, [True, False])
            or self._where_they_part(prompt, whole)
            or self._in_an_open_thought(history, prompt, whole, index)
        )
        if not split:
            raise self._mismatch(prompt, whole, index)
        context, turn = split
        if THINK.left_open_by(context) and turn.startswith(f"\n{THINK.closing}"):
            # Qwen3.5's empty thought has two newlines, which are not the prompt's token for one.
            self._in_the_other_mode(history, prompt, whole, [False])
        following = self.messages[index + 1 : index + 2]
        awaits_reply = calls_of(message) or any(each["role"] == "tool" for each in following)
        body, end, rest = self._chat.endings.split(turn, "tool" if awaits_reply else "user")
        if end == self._chat.tokenizer.eos_token and end not in turn:
            self.notices.add(NO_STOP)
        return Answer(context, body, end, rest)

    def _where_history_changes(self, prompt: str, whole: str, message: Message) -> Split | None:
        """Keep the prompt, if adding the message changes only what stands before it.

        gpt-oss's template drops the reasoning before calls as soon as there is a final answer, but
        the model has that reasoning in view while it writes the answer.
        """
        question = [{"role": "user", "content": "?"}]
        asking = self.prompt(question)
        opening = asking.removeprefix(self.whole(question))
        if not (alone := _split_after(asking, self.whole([*question, message]))):
            return None
        _, turn = alone
        return (
            (prompt, turn) if prompt.endswith(opening) and whole.endswith(opening + turn) else None
        )

    def _in_the_other_mode(
        self, history: list[Message], prompt: str, whole: str, modes: list[bool]
    ) -> Split | None:
        """Find the mode in which Qwen3.5 or GLM-4.7 writes a message with or without thought."""
        if self._mode_is_set:
            return None
        for thinks in modes:
            other = self.prompt(history, enable_thinking=thinks)
            if other != prompt and (split := _split_after(other, whole)):
                self.notices.add(OTHER_MODE.format(str(thinks).lower()))
                return split
        return None

    def _where_they_part(self, prompt: str, whole: str) -> Split | None:
        """Split where the two texts part, but not within a marker, if the user has allowed that."""
        if not self._allow_mismatch:
            return None
        return _split_after(re.sub(r"<[^\s<>]*\Z", "", commonprefix([prompt, whole])), whole)

    def _in_an_open_thought(
        self, history: list[Message], prompt: str, whole: str, index: int
    ) -> Split | None:
        """Deal with a thought that the prompt opens, as DeepSeek-R1's and OLMo 3 Think's do."""
        if not THINK.left_open_by(prompt):
            return None
        if split := _split_after(prompt.rstrip(), whole) or self._closed(history, prompt, index):
            return split
        if split := _split_after(prompt.rstrip().removesuffix(THINK.opening), whole):
            self.notices.add(NO_THOUGHT)
        return split

    def _closed(self, history: list[Message], prompt: str, index: int) -> Split | None:
        """Begin a message's content with the open thought, if the template then still shows it all.

        The message stays so, since later turns have that thought in their context in an episode.
        """
        message = self.messages[index]
        if self._chat.template.spelling.reasoning_field != INLINE or message.get(REASONING):
            return None
        content = "\n".join(texts(message))
        if THINK.closing in content:
            message = message | {"content": f"{THINK.opening}\n{content}"}
        else:
            message = message | {"content": with_thought("", content)}
        split = _split_after(prompt, self.whole([*history, message]))
        if not (split and all(call["function"]["name"] in split[1] for call in calls_of(message))):
            return None
        self.messages[index] = message
        return split

    def _mismatch(self, prompt: str, whole: str, index: int) -> InputError:
        same = len(commonprefix([prompt, whole]))
        mode = ", under this enable_thinking" if self._mode_is_set else ""
        return InputError(
            f"{self._where}: the chat template does not begin message {index + 1} with its "
            f"generation prompt, but has {whole[same:]!r:.60} for {prompt[same:]!r:.60}{mode}; "
            "data.ignore_input_ids_mismatch=true trains from where they part"
        )


def _split_after(context: str, whole: str) -> Split | None:
    return (context, whole[len(context) :]) if whole.startswith(context) else None
