"""Shows which tokens of its data `sft`, `dpo` or `rm` trains on, and which rows it refuses."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from hybrid3d.chat.files import actors_chat_format
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.labels import LabelledSequence
from hybrid3d.chat.messages import calls_of, images_in
from hybrid3d.commands.check.common import (
    conclude,
    leaks,
    read_config,
    show,
    show_format,
    show_images,
    spread,
    with_short_images,
)
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.data.images import RowImages
from hybrid3d.data.pairs import SIDES, reader_for
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import InputError
from hybrid3d.job.roles import read_model, read_role
from hybrid3d.job.vision import actors_processor
from hybrid3d.models.classifier import pad_token_id
from hybrid3d.vision.pack import ImagePack

OPENING, CLOSING = "⟦", "⟧"  # around trained tokens
MAX_SEQUENCES, MAX_CAUSES = 4, 10  # that are printed


def check_supervised(command: str, arguments: Sequence[str]) -> int:
    """Print a row with its trained tokens marked, and raise an InputError if any row is refused."""
    config = read_config(arguments, PROGRAMS[command])
    data = config.data
    if not data.train_files:
        raise InputError("data.train_files is required: one or more files of conversations")
    folder, model = read_role(config, "actor", read_model)
    chat = actors_chat_format(folder, config, actors_processor(config, folder, model))
    refused: list[InputError] = []
    reader = reader_for(command, data, chat, model.vocab_size, pad_token_id(model, chat.tokenizer))
    with closing(ImagePack()) as pack:
        images = RowImages.of(config, chat.processor, pack)
        training = reader.load(data.train_files, data.train_max_samples, refused.append, images)
        validation = reader.load(data.val_files, data.val_max_samples, refused.append, images)
    counts = f"{len(training)} training and {len(validation)} validation rows"
    show("data", f"{counts}; {len(refused)} refused")
    show_format(chat)
    if training:
        _show_tokens(training, data.max_length)
        with_calls = (row for row in training if any(map(calls_of, row.messages)))
        with_images = (row for row in training if images_in(row.messages))
        examples = [training[0], next(with_calls, None), next(with_images, None)]
        for row in {row.row: row for row in examples if row}.values():
            _show_row(chat, row, config.has_pairs)
    if refused:
        _show_refusals(refused)
        raise InputError(
            f"`hybrid3d {command}` would refuse {len(refused)} rows; the first is {refused[0]}"
        )
    conclude(leaks(training, validation), f"hybrid3d plan --{command}")
    return 0


def _show_tokens(rows: list[Prompt], max_length: int) -> None:
    sequences = [sequence for row in rows for sequence in row.labelled]
    lengths = [len(sequence.ids) for sequence in sequences]
    trained = sum(int(sequence.mask.sum()) for sequence in sequences)
    show(
        "tokens",
        f"{trained} of {sum(lengths)} are trained, in {len(sequences)} sequences\n"
        f"{spread(lengths)}; data.max_length is {max_length}",
    )
    show_images([sequence.images for sequence in sequences])


def _show_row(chat: ChatFormat, row: Prompt, is_pair: bool) -> None:
    for number, sequence in enumerate(row.labelled[:MAX_SEQUENCES], 1):
        which = f"{row.where}, sequence {number} of {len(row.labelled)}"
        if is_pair:
            which = f"{row.where}, {SIDES[number - 1]}"
        show("row", f"{which}, with its trained tokens in brackets:\n{_marked(chat, sequence)}")


def _marked(chat: ChatFormat, sequence: LabelledSequence) -> str:
    edges = np.flatnonzero(np.diff(sequence.mask)) + 1
    texts = [chat.decode(run) for run in np.split(sequence.ids, edges)]
    texts[1::2] = [
        f"{OPENING}{text}{CLOSING}" for text in texts[1::2]
    ]  # No first token is trained.
    return with_short_images(chat, "".join(texts))


def _show_refusals(errors: list[InputError]) -> None:
    """Print the first error of each kind, with the number of its like."""
    kinds = defaultdict(list)
    for error in errors:
        cause = re.sub(r"^.*?, (?:line|row) \d+", "", str(error))
        kinds[re.sub(r"\d+|['\"{].*", "", cause, flags=re.DOTALL)].append(error)
    for alike in sorted(kinds.values(), key=len, reverse=True)[:MAX_CAUSES]:
        show("refused", f"{len(alike)} like {alike[0]}")
