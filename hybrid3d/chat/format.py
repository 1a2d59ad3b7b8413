"""Defines `ChatFormat`, which knows how a model's conversations look as tokens."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hybrid3d.chat import probes
from hybrid3d.chat.calls import FORMATS
from hybrid3d.chat.context import ContextCheck
from hybrid3d.chat.endings import Endings, any_of
from hybrid3d.chat.messages import Message, Tools, images_in, standard_messages
from hybrid3d.chat.reading import Parsed, read_turn
from hybrid3d.chat.template import Template
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Images
from hybrid3d.vision.processor import ImageProcessor

AUTO = "auto"
FORMAT_KEY = "actor_rollout_ref.rollout.multi_turn.format"
CONTEXT_END = 16  # tokens, which show whether a generation prompt has opened a thought


class ChatFormat:
    """Says how a conversation renders, what ends a turn, and how calls and reasoning are read.

    `labels.py` and `splicing.py` build on it for SFT and for episodes.

    It learns all of this from the tokenizer's chat template. `own_stop_ids` are those of the
    model's files, and `options` go to the template. Only with a `processor` can it have images.
    """

    def __init__(
        self,
        tokenizer: Any,
        own_stop_ids: Collection[int] = (),
        options: Mapping[str, Any] | None = None,
        call_format: str = AUTO,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        plain = Template(tokenizer, dict(options or {}), processor=processor)
        self.template = probes.with_its_spelling(plain)
        self.endings = Endings(self.template, {*own_stop_ids, tokenizer.eos_token_id} - {None})
        self.think_tags = probes.think_tags(self.template)
        self.writes_calls = bool(probes.written_call(self.template))
        self.describes_tools = probes.describes_tools(self.template)
        self.writes_several_calls = probes.shows_several_calls(self.template)
        self._context_check = ContextCheck(self.template)
        self._named = call_format
        self._proven = probes.formats_that_read(self.template)
        self.call_format = self._choose_format()
        self.files: dict[str, bytes | None] = {}  # what `write_files` writes, or else removes

    @property
    def stop_ids(self) -> list[int]:
        return self.endings.stop_ids

    @property
    def knows_reasoning(self) -> bool:
        return self.template.spelling.reasoning_field is not None

    @property
    def reads_its_calls(self) -> bool:
        """Whether `call_format` has read back a call that the template wrote."""
        return bool(self._proven)

    @property
    def reply_notice(self) -> str:
        """What to tell a user whose template has no place for a tool's reply, if it has none."""
        if self.template.spelling.reply_role != "user":
            return ""
        return (
            "the chat template has no role for tools, so their replies are a user's message, "
            "within <tool_response> tags"
        )

    def write_files(self, folder: Path) -> None:
        """Put the tokenizer, template and stop tokens in use into a copy of the model's files."""
        for name, content in self.files.items():
            if content is None:
                (folder / name).unlink(missing_ok=True)
            else:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

    def _choose_format(self) -> str:
        if self._proven:
            return self._named if self._named in self._proven else self._proven[0]
        if self._named in FORMATS:
            return self._named
        source = self.template.source
        mentioned = (name for name, each in FORMATS.items() if re.search(each.opening, source))
        return next(mentioned, "hermes")

    def require_calls(self) -> None:
        """Raise an InputError unless the calls that the template writes can be read."""
        if self.writes_calls and not self._proven:
            raise InputError(
                f"{FORMAT_KEY}={self._named}: none of {', '.join(FORMATS)} reads a call as the "
                f"template writes it: {probes.written_call(self.template).strip()!r:.400}"
            )
        if self._named not in (AUTO, self.call_format):
            raise InputError(
                f"{FORMAT_KEY}={self._named} cannot read a call as the chat template writes it; "
                f"leave the key out, and {self.call_format} is used"
            )

    def prepare(self, where: str, messages: Sequence[Message]) -> list[Message]:
        """Return messages in the standard form, with each reply linked to its call."""
        return self.template.spelling.link(standard_messages(where, messages))

    def render(self, where: str, messages: list[Message], /, **options: Any) -> str:
        """Return the text of prepared messages, or raise if the template leaves a part out."""
        text = self.template.apply(where, messages, **options)
        self._context_check.check(where, messages, text, **options)
        return text

    def prompt(self, where: str, messages: Sequence[Message], tools: Tools = None) -> str:
        """Return the text of a conversation, up to where the model's next turn begins."""
        options = {"add_generation_prompt": True} | self.template.options
        if tools:
            options["tools"] = tools
        return self.render(where, self.prepare(where, messages), **options)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize rendered texts, in which the template has put all the special tokens."""
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def place_images(
        self, where: str, ids: Sequence[int] | np.ndarray, messages: Sequence[Message]
    ) -> Images:
        """Find a conversation's images in the ids of its whole text."""
        if not (self.processor and images_in(messages)):
            return ()
        in_order = self.prepare(where, messages)  # The tools' replies may change places.
        return self.processor.place(where, ids, images_in(in_order))

    @cached_property
    def added_token_start(self) -> re.Pattern[str]:
        return _starts_of(list(self.tokenizer.added_tokens_decoder.values()))

    @cached_property
    def special_token_start(self) -> re.Pattern[str]:
        return _starts_of([t for t in self.tokenizer.added_tokens_decoder.values() if t.special])

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def decode(self, ids: Iterable[int], **options: Any) -> str:
        """Return the exact text of ids. A model may have more ids than those with a text."""
        known = [int(token) for token in ids if token < self._vocabulary_size]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False, **options)

    def text(self, ids: Sequence[int]) -> str:
        """Return a turn's text without its stop token. The markers of its calls stay in it."""
        return self.decode(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)

    def end_of(self, context: Sequence[int] | np.ndarray) -> str:
        """Return as much of the text before a turn as `read` needs."""
        return self.decode(context[-CONTEXT_END:])

    def read(self, text: str, context: str, tools: Tools = None) -> Parsed:
        """Split a turn's text into its reasoning, its content and its calls."""
        tools = tools or self.template.options.get("tools")
        return read_turn(text, context, FORMATS[self.call_format], self.think_tags, tools)


def _starts_of(tokens: list[Any]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of any of these added tokens."""
    texts = (token.content for token in tokens if len(token.content) > 1 and token.content.strip())
    return re.compile(f"(?={any_of(texts)}).", re.DOTALL)
