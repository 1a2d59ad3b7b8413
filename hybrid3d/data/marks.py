"""Reads the ways in which SFT data sets mark a message as not trained."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from hybrid3d.chat.messages import Message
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
FLAG = TypeAdapter(bool)


def with_the_rows_marks(where: str, row: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Give the messages the marks of a column that lists one per message, or one per answer."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for name in MARKS:
        if not isinstance(marks := row.get(name), list):
            continue
        if len(marks) not in (len(messages), len(answers)):
            raise InputError(
                f"{where}: {name} has {len(marks)} items, for {len(messages)} messages of which "
                f"{len(answers)} are the assistant's"
            )
        places = range(len(messages)) if len(marks) == len(messages) else answers
        marked = dict(zip(places, marks, strict=True))
        messages = [
            {name: marked[index]} | message if marked.get(index) is not None else message
            for index, message in enumerate(messages)
        ]
    return messages


def refuse_marked_parts(where: str, messages: Any) -> None:
    """Raise if a part of a message's content is marked as not trained, since all of it would be."""
    for number, message in enumerate(messages if isinstance(messages, list) else [], 1):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for part in parts if message["role"] == "assistant" else []:
            if (
                isinstance(part, dict)
                and says_to_train(f"{where}: message {number}", part) is False
            ):
                raise InputError(f"{where}: message {number} marks one of its parts; mark it whole")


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
