"""Reads the ways in which SFT data sets mark a message as not trained."""

import json
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hybrid3d.chat.messages import Message, has_parts
from hybrid3d.errors import InputError

# Each field, and the value with which it says that a message is trained.
MARKS = {
    "weight": True,  # OpenAI, Mistral and OpenChat
    "loss_weight": True,
    "loss_mask": True,  # verl
    "step_loss_mask": True,  # slime
    "loss": True,  # ms-swift
    "loss_scale": True,
    "train": True,  # axolotl
    "training": True,
    "trainable": True,  # tinker-cookbook
    "masked": False,  # torchtune
}
# These mark a message's characters or parts, or are read both ways.
UNSUPPORTED = "train_detail", "training_detail", "mask"
COLUMNS = {name: name for name in [*MARKS, *UNSUPPORTED]} | {
    "weights": "weight"
}  # and their fields
FLAG = TypeAdapter(bool)


def listed_marks(value: Any) -> list[Any] | None:
    """Return a column's list, which may be JSON text, or None if it holds something else."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, list) else None


def with_the_rows_marks(where: str, row: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Give the messages the marks of a column that lists one per message, or one per answer."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if row.get("label") is False:  # KTO's rows
        raise InputError(f"{where}: its label is false, so it is no example; leave such rows out")
    for column in row.keys() & COLUMNS:
        name = COLUMNS[column]
        if (marks := listed_marks(row[column])) is None:
            if row[column] in (0, 1) and row[column] != MARKS.get(name, row[column]):
                raise InputError(
                    f"{where}: {column} says that it is not trained; leave such rows out"
                )
            continue
        if len(marks) not in (len(messages), len(answers)):
            raise InputError(
                f"{where}: {column} has {len(marks)} items, for {len(messages)} messages of which "
                f"{len(answers)} are the assistant's"
            )
        places = range(len(messages)) if len(marks) == len(messages) else answers
        marked = dict(zip(places, marks, strict=True))
        messages = [
            {name: marked[index]} | message if marked.get(index) is not None else message
            for index, message in enumerate(messages)
        ]
    return messages


def refuse_marked_parts(where: str, given: Any) -> None:
    """Raise if a part of an answer is marked as not trained, since all of the answer would be."""
    if not isinstance(given, list):
        return
    for number, message in enumerate(given, 1):
        if message["role"] != "assistant" or not has_parts(message):
            continue
        name = f"{where}: message {number}"
        parts = [part for part in message["content"] if isinstance(part, dict)]
        if any(says_to_train(name, part) is False for part in parts):
            raise InputError(f"{name} marks one of its parts; mark it whole")


def says_to_train(where: str, message: Message) -> bool | None:
    """Return whether a message's marks say that it is trained, or None if it has none."""
    for name in UNSUPPORTED:
        if message.get(name) is not None:
            raise InputError(f"{where} has {name}; mark a whole message with weight 0 or 1 instead")
    verdicts = []
    for name, trained in MARKS.items():
        if (value := message.get(name)) is not None:
            try:
                verdicts.append(FLAG.validate_python(value) == trained)
            except ValidationError:
                raise InputError(f"{where}: {name} must be 0 or 1; it is {value!r:.200}") from None
    return all(verdicts) if verdicts else None
