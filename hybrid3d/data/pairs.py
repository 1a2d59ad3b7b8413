"""Turns TRL's preference rows into the two token sequences of DPO or of a reward model."""

from abc import ABC, abstractmethod
from os.path import commonprefix
from typing import Any

import numpy as np

from hybrid3d.chat.answers import Answer
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.labels import Labelled, LabelledSequence
from hybrid3d.chat.messages import Message, standard_messages
from hybrid3d.config.schema import Data
from hybrid3d.data.conversations import ConversationReader, as_context, messages_in
from hybrid3d.data.images import column_images, with_images
from hybrid3d.data.marks import refuse_marked_parts
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import InputError
from hybrid3d.models.classifier import without_padding
from hybrid3d.vision.image import Image

SIDES = "chosen", "rejected"
KEY = "of a preference row"
# Other trainers put these columns into the conversation, or into the loss.
UNREAD_COLUMNS = {"system", "system_prompt", "documents", "margin"}


class PairReader(ConversationReader, ABC):
    """Reads rows whose `labelled` has two sequences: the chosen one, and then the rejected one.

    Until a row is tokenized, its `columns` have each side's whole conversation, or its whole text.
    """

    def parse(self, where: str, row: dict[str, Any], parquet: bool, index: int) -> Prompt | None:
        for name in row.keys() & UNREAD_COLUMNS:
            if row[name] not in (None, ""):
                self.notices[
                    f"no effect (a preference row has no use for it): the column {name}"
                ] += 1
        chosen, rejected = (messages_in(where, row, s, parquet, KEY, "assistant") for s in SIDES)
        if chosen == rejected:
            self.notices["chosen and rejected are the same, so the row is left out"] += 1
            return None
        images = column_images(row, self._config.image_key)
        if row.get("prompt") is None and all(isinstance(row[side], str) for side in SIDES):
            if images:
                raise InputError(f"{where}: a row with images needs a prompt, or messages")
            self.notices["text without a prompt is trained as it is, with no chat template"] += 1
            texts = {side: row[side] for side in SIDES}
            return Prompt(where, chosen + rejected, "", None, {}, row=index, columns=texts)

        for side in SIDES:
            refuse_marked_parts(where, row[side])
        shared = len(commonprefix([[repr(m) for m in side] for side in (chosen, rejected)]))
        if row.get("prompt") is None or _repeats_the_prompt(where, row, parquet, chosen[:shared]):
            prompt = chosen[:shared]
            chosen = chosen[shared:]
            rejected = rejected[shared:]
        else:
            prompt = messages_in(where, row, "prompt", parquet, KEY)
        self._check_messages(where, prompt, chosen, rejected)
        length = len(prompt)
        whole = with_images(where, prompt + chosen, images)
        rejected = with_images(where, prompt + rejected, images)[length:]
        prompt, chosen = whole[:length], whole[length:]
        context = [as_context(message) for message in prompt]
        sides = {
            "chosen": standard_messages(where, context + chosen),
            "rejected": standard_messages(where, context + rejected),
        }
        options = self._template_options(where, row, parquet)
        return Prompt(
            where, prompt + chosen + rejected, "", None, options, row=index, columns=sides
        )

    def _check_messages(
        self, where: str, prompt: list[Message], chosen: list[Message], rejected: list[Message]
    ) -> None:
        for side, messages in zip(SIDES, (chosen, rejected), strict=True):
            if not any(message["role"] == "assistant" for message in messages):
                raise InputError(f"{where}: {side} has no assistant's message after the prompt")

    def labelled(self, row: Prompt) -> tuple[LabelledSequence, ...]:
        if isinstance(row.columns["chosen"], str):
            sequences = self._of_texts(row.where, [row.columns[side] for side in SIDES])
        else:
            sides = [row._replace(messages=row.columns[side]) for side in SIDES]
            sequences = [self._of_conversation(side) for side in sides]
            self.notices.update(self._unused_in(sides[0]) | self._unused_in(sides[1]))
        chosen, rejected = sequences
        if not (chosen and rejected):
            return ()
        if np.array_equal(chosen.ids, rejected.ids) and chosen.images == rejected.images:
            return ()  # A cut has left nothing to compare.
        return chosen, rejected

    def _encode_text(self, text: str) -> list[int]:
        """Tokenize a text that no template has written, as TRL does."""
        return self._chat.tokenizer(text, verbose=False)["input_ids"]

    def _with_eos(self, text: str) -> str:
        eos = self._chat.tokenizer.eos_token or ""
        return text.removesuffix(eos) + eos

    @abstractmethod
    def _of_texts(self, where: str, texts: list[str]) -> list[LabelledSequence | None]: ...

    @abstractmethod
    def _of_conversation(self, side: Prompt) -> LabelledSequence | None: ...


def _repeats_the_prompt(
    where: str, row: dict[str, Any], parquet: bool, common: list[Message]
) -> bool:
    """Tell whether both sides are whole conversations, although the row has a prompt too."""
    if not common or common[0]["role"] == "assistant":
        return False
    if isinstance(row["prompt"], str):
        return True
    prompt = messages_in(where, row, "prompt", parquet, KEY)
    return common[: len(prompt)] == prompt


class DpoReader(PairReader):
    """Marks each side's answer. As in TRL, that includes what the template writes after it."""

    def _check_messages(
        self, where: str, prompt: list[Message], chosen: list[Message], rejected: list[Message]
    ) -> None:
        super()._check_messages(where, prompt, chosen, rejected)
        if not prompt or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
            raise InputError(
                f"{where}: chosen and rejected must be the assistant's answers to one prompt"
            )

    def _of_texts(self, where: str, texts: list[str]) -> list[LabelledSequence | None]:
        prompt_ids = self._encode_text(commonprefix(texts).removesuffix(" "))
        sides = [self._encode_text(self._with_eos(text)) for text in texts]
        prompt_length = len(commonprefix([prompt_ids, *sides]))
        if not prompt_length:
            raise InputError(
                f"{where}: there is no prompt, and chosen and rejected begin differently"
            )
        masks = [np.arange(len(ids)) >= prompt_length for ids in sides]
        whole = (
            Labelled(np.array(x, np.int32), mask) for x, mask in zip(sides, masks, strict=True)
        )
        return [self._fitted(where, sequence) for sequence in whole]

    def _of_conversation(self, side: Prompt) -> LabelledSequence | None:
        sequences = self._sequences(side)
        if len(sequences) > 1:
            raise InputError(
                f"{side.where}: the chat template rewrites the earlier messages of an answer, so "
                "they are not one sequence; move them into the prompt"
            )
        return sequences[0] if sequences else None

    def _label(self, where: str, answers: list[Answer], images: list[Image]) -> LabelledSequence:
        sequence = super()._label(where, answers, images)
        sequence.mask[np.flatnonzero(sequence.mask)[-1] :] = True
        return sequence


class RewardModelReader(PairReader):
    """Renders each side as RL does for its reward model, and marks the token that is scored."""

    def __init__(self, config: Data, chat: ChatFormat, vocab_size: int, pad_id: int | None) -> None:
        super().__init__(config, chat, vocab_size)
        self._pad_id = pad_id

    def _of_texts(self, where: str, texts: list[str]) -> list[LabelledSequence | None]:
        return [self._scored(where, self._encode_text(self._with_eos(text))) for text in texts]

    def _of_conversation(self, side: Prompt) -> LabelledSequence | None:
        chat = self._chat
        text = chat.render(side.where, chat.prepare(side.where, side.messages), **side.extra_info)
        (ids,) = chat.encode([text])
        return self._scored(side.where, ids)

    def _scored(self, where: str, ids: list[int]) -> LabelledSequence | None:
        ids = without_padding(ids, self._pad_id)
        sequence = self._fitted(where, Labelled(np.array(ids, np.int32), np.ones(len(ids), bool)))
        if sequence:
            sequence.mask[:-1] = False
        return sequence


def reader_for(
    command: str, config: Data, chat: ChatFormat, vocab_size: int, pad_id: int | None
) -> ConversationReader:
    """Return the reader of the rows of `hybrid3d sft`, `dpo` or `rm`."""
    if command == "dpo":
        return DpoReader(config, chat, vocab_size)
    if command == "rm":
        return RewardModelReader(config, chat, vocab_size, pad_id)
    return ConversationReader(config, chat, vocab_size)
