"""Turns rows of conversations into the token sequences of supervised fine-tuning."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hybrid3d import progress
from hybrid3d.chat.answers import Answer
from hybrid3d.chat.calls import looks_like_a_call
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.labels import LabelledSequence, Labeller, label, labelled_with
from hybrid3d.chat.messages import REASONING, REASONING_FIELDS, Message, standard_messages, texts
from hybrid3d.chat.probes import reads_field
from hybrid3d.config.schema import Data
from hybrid3d.data.images import TEXT_ONLY, RowImages, column_images, handle_in, with_images
from hybrid3d.data.limits import json_errors
from hybrid3d.data.marks import (
    COLUMNS,
    MARKS,
    listed_marks,
    refuse_marked_parts,
    says_to_train,
    with_the_rows_marks,
)
from hybrid3d.data.messages import read_messages, without_nulls
from hybrid3d.data.prompts import MAX_CHARACTERS_PER_TOKEN, NOT_READ, Prompt, read_prompts, stop
from hybrid3d.data.truncation import end_between_images, kept_places
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Image

log = logging.getLogger(__name__)

ROLES = "system", "developer", "user", "assistant", "tool"
FIELDS = {"role", "content", REASONING, "tool_calls", "tool_call_id", "name", *MARKS}
# Other trainers put these columns into the conversation, or weigh its row by them.
UNREAD_COLUMNS = {"system", "system_prompt", "documents", *REASONING_FIELDS, *COLUMNS}
MANY_SEQUENCES = 5  # of one row
REWRITTEN = (
    f"the chat template rewrites earlier turns, so a row becomes {MANY_SEQUENCES} or more "
    "sequences; a template that keeps those turns, given as model.custom_chat_template, "
    "trains faster"
)
CUT_IMAGES = "data.truncation=right drops whole images, with all that follows them"

messages_in = partial(read_messages, read_image=handle_in)


def load_conversations(
    files: list[str],
    max_samples: int,
    config: Data,
    chat: ChatFormat,
    vocab_size: int,
    refuse: Callable[[InputError], None] = stop,
) -> list[Prompt]:
    """Read, template and tokenize the files' rows, or `max_samples` of them.

    `refuse` gets the error of each row that cannot be trained as it is.
    """
    return ConversationReader(config, chat, vocab_size).load(files, max_samples, refuse)


class ConversationReader:
    """Reads rows, and counts in `notices` those with something that the model does not get."""

    def __init__(self, config: Data, chat: ChatFormat, vocab_size: int) -> None:
        self._config = config
        self._chat = chat
        self._vocab_size = vocab_size
        self._reads_field: dict[tuple[str, str], bool] = {}  # by role and name
        self.notices: Counter[str] = Counter()

    def load(
        self,
        files: list[str],
        max_samples: int,
        refuse: Callable[[InputError], None] = stop,
        images: RowImages = TEXT_ONLY,
    ) -> list[Prompt]:
        """Do as `load_conversations` does, with this reader's kind of rows."""

        def parse(where: str, row: dict[str, Any], parquet: bool, index: int) -> Prompt:
            return self.parse(where, row, parquet, index) or NOT_READ

        self.notices.clear()
        read = read_prompts(files, max_samples, self._config, parse, images=images, refuse=refuse)
        rows = [row for row in read if row.messages]
        kept = []
        too_long = 0
        with progress.phase("tokenizing", "rows", len(rows)) as shown:
            for row in shown.counting(rows):
                try:
                    if labelled := self.labelled(row):
                        kept.append(row._replace(labelled=labelled, columns={}))
                    else:
                        too_long += 1
                except InputError as error:
                    refuse(error)
        for notice, count in self.notices.items():
            log.warning(f"{', '.join(files)}: {notice} ({count} of {len(read)} rows)")
        note = f"{', '.join(files)}: {too_long} of {len(rows)} rows do not fit data.max_length"
        if too_long and too_long == len(rows):
            raise InputError(note)
        if too_long:
            log.warning(f"{note}, and are left out")
        return kept

    def parse(self, where: str, row: dict[str, Any], parquet: bool, index: int) -> Prompt | None:
        """Return a row with its messages in the standard form, and its options for the template."""
        column = self._config.messages_key
        if row.get(column) is None and row.get("completion") is not None:  # TRL's rows
            prompt = messages_in(where, row, "prompt", parquet, "beside completion")
            messages = [as_context(message) for message in prompt]
            column = "completion"
            messages += messages_in(where, row, column, parquet, "beside prompt", "assistant")
        else:
            messages = messages_in(where, row, column, parquet, "data.messages_key")
        messages = with_images(where, messages, column_images(row, self._config.image_key))
        refuse_marked_parts(where, row[column])
        for name in row.keys() & UNREAD_COLUMNS:
            is_read = name in COLUMNS and listed_marks(row[name]) is not None
            if row[name] not in (None, "") and not is_read:
                self.notices[f"no effect (SFT does not read it): the column {name}"] += 1
        messages = with_the_rows_marks(where, row, standard_messages(where, messages))
        options = self._template_options(where, row, parquet)
        return Prompt(where, messages, "", None, options, row=index)

    def _template_options(self, where: str, row: dict[str, Any], parquet: bool) -> dict[str, Any]:
        def column(name: str) -> Any:
            value = row.get(name)
            if value and isinstance(value, str):
                with json_errors(f"{where}: {name}"):
                    return json.loads(value)
            return without_nulls(value) if parquet else value

        config = self._config
        options = column("chat_template_kwargs") or {}  # TRL's
        if not isinstance(options, dict):
            raise InputError(f"{where}: chat_template_kwargs must be an object with named fields")
        name = config.tools_key if row.get(config.tools_key) else "functions"  # OpenAI's older name
        if tools := column(name):
            if isinstance(tools, list):
                with json_errors(f"{where}: {name}"):
                    tools = [json.loads(each) if isinstance(each, str) else each for each in tools]
            if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
                raise InputError(f"{where}: {name} must be a list of the tools' schemas")
            if name != config.tools_key:
                tools = [{"type": "function", "function": function} for function in tools]
            options = options | {"tools": tools}
        if (thinking := row.get(config.enable_thinking_key)) not in (None, True, False):
            raise InputError(f"{where}: {config.enable_thinking_key} must be true or false")
        return options if thinking is None else options | {"enable_thinking": bool(thinking)}

    def labelled(self, row: Prompt) -> tuple[LabelledSequence, ...]:
        """Return a row's sequences, cut as the config says. A row that is dropped has none."""
        sequences = self._sequences(row)
        if len(sequences) >= MANY_SEQUENCES:
            self.notices[REWRITTEN] += 1
        if sequences:
            self.notices.update(self._unused_in(row))
        return sequences

    def _sequences(self, row: Prompt) -> tuple[LabelledSequence, ...]:
        config = self._config
        trained = _trained_messages(row)
        mismatch = config.ignore_input_ids_mismatch
        labeller = Labeller(self._chat, row.where, row.messages, row.extra_info, mismatch)
        sequences = []
        for answers, images in labeller.sequences(trained):
            characters = sum(len(answer.context) + len(answer.body) for answer in answers)
            if characters > config.max_length * MAX_CHARACTERS_PER_TOKEN and not self._cuts:
                self._refuse_unless_filtered(row.where)
                return ()
            if sequence := self._fitted(row.where, self._label(row.where, answers, images)):
                sequences.append(sequence)
            elif not self._cuts:
                return ()
        self.notices.update(labeller.notices)
        return tuple(sequences)

    def _label(self, where: str, answers: list[Answer], images: list[Image]) -> LabelledSequence:
        return label(self._chat, where, answers, images)

    @property
    def _cuts(self) -> bool:
        return self._config.truncation != "error" and not self._config.filter_overlong_prompts

    def _fitted(self, where: str, sequence: LabelledSequence) -> LabelledSequence | None:
        """Return a sequence within `data.max_length`, or None if nothing of it is to be trained."""
        config = self._config
        ids, mask, images = sequence.ids, sequence.mask, sequence.images
        if len(ids) > config.max_length:
            if not self._cuts:
                self._refuse_unless_filtered(where)
                return None
            limit = config.max_length
            if config.truncation == "right":  # No token that is kept depends on a later image.
                limit, images = end_between_images(limit, images)
                if images != sequence.images:
                    self.notices[CUT_IMAGES] += 1
                if not limit:
                    return None
            places, images = kept_places(where, config.truncation, len(ids), limit, images)
            ids = ids[places]
            mask = mask[places]
        mask[0] = False  # Nothing predicts the first token.
        if ids.max() >= self._vocab_size:
            raise InputError(f"{where}: the conversation has ids that the model lacks")
        return labelled_with(ids, mask, images) if mask.any() else None

    def _refuse_unless_filtered(self, where: str) -> None:
        if not self._config.filter_overlong_prompts:
            raise InputError(
                f"{where}: the conversation is over data.max_length={self._config.max_length}; "
                "raise that, or set data.filter_overlong_prompts=true or data.truncation"
            )

    def _unused_in(self, row: Prompt) -> set[str]:
        """Return a notice for each thing in a row that the model does not get as it is written."""
        chat = self._chat
        notices = set()
        if "tools" in row.extra_info and not chat.describes_tools:
            key = self._config.tools_key
            notices.add(f"no effect (the chat template does not describe tools): {key}")
        if row.messages[0]["role"] == "assistant":
            notices.add("an assistant's message that opens a conversation is context only")
        for message in row.messages:
            role = message["role"]
            for name in filter(message.get, message.keys() - FIELDS):
                if (role, name) not in self._reads_field:
                    self._reads_field[role, name] = reads_field(chat.template, message, name)
                if not self._reads_field[role, name]:
                    notices.add(f"no effect (the chat template does not read it): the field {name}")
            if role == "assistant" and "tools" in row.extra_info and self._has_odd_call(message):
                notices.add(
                    f"a message's text has a call that cannot be read as {chat.call_format}"
                )
            if role not in ROLES:
                notices.add(f"messages with the role {role!r:.200} are not trained")
            elif role != "assistant" and says_to_train(row.where, message):
                notices.add(
                    f"a {role}'s message is marked as trained, but only the assistant's are"
                )
            if role == "tool" and chat.reply_notice:
                notices.add(chat.reply_notice)
        return notices

    def _has_odd_call(self, message: Message) -> bool:
        text = "\n".join(texts(message))
        return looks_like_a_call(text, None) and not self._chat.read(text, "").calls


def as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def _trained_messages(row: Prompt) -> list[int]:
    """Return the indices of the assistant's messages that are not marked as context."""
    answers = [i for i, message in enumerate(row.messages) if message["role"] == "assistant" and i]
    if not answers:
        raise InputError(f"{row.where}: a conversation needs an assistant's message after another")
    marks = {i: says_to_train(f"{row.where}: message {i + 1}", row.messages[i]) for i in answers}
    if not (trained := [index for index in answers if marks[index] is not False]):
        raise InputError(f"{row.where}: each of the assistant's messages is marked as not trained")
    return trained
