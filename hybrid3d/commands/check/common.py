"""What the checks of an RL job and of a supervised job both do and print."""

import json
import re
import textwrap
from collections.abc import Sequence

import numpy as np

from hybrid3d.chat.format import ChatFormat
from hybrid3d.config import Config, load_config
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.messages import Refusals
from hybrid3d.config.programs import Program
from hybrid3d.data.prompts import Prompt
from hybrid3d.job.roles import read_model
from hybrid3d.job.tower_choice import with_tower_for_data
from hybrid3d.monitor.console import send_logs_to_console
from hybrid3d.terminal import print_error, printable
from hybrid3d.vision.image import Images


def read_config(arguments: Sequence[str], program: Program) -> Config:
    send_logs_to_console(0)
    config = load_config(arguments, notices := list[str](), program)
    for notice in notices:
        print_error(f"notice: {notice}")
    Refusals(contradictions(config)).check(config.spelt)
    return with_tower_for_data(config, read_model)


def show(title: str, text: str) -> None:
    print(printable(f"{title:<9}{textwrap.indent(text, ' ' * 9, bool).lstrip(' ')}"), flush=True)


def show_format(chat: ChatFormat) -> None:
    stops = " ".join(chat.decode([token]) for token in chat.stop_ids)
    calls = f"calls are read as {chat.call_format}"
    if chat.writes_calls and not chat.reads_its_calls:
        calls = "no format reads the template's calls"
    show("format", f"{calls}; generation stops at {stops}")


def spread(lengths: Sequence[int]) -> str:
    quantiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="higher")
    return "least {}, median {}, 90% {}, 99% {}, most {}".format(*quantiles)


def show_images(sequences: Sequence[Images]) -> None:
    if sizes := [each.image.tokens.total for images in sequences for each in images]:
        count = f"{len(sizes)}, in {sum(map(bool, sequences))} of {len(sequences)} sequences"
        show("images", f"{count}\ntheir tokens: {spread(sizes)}")


def with_short_images(chat: ChatFormat, text: str) -> str:
    """Return a text with a count in place of each run of image tokens."""
    if not chat.processor:
        return text
    token = chat.decode([chat.processor.settings.token_id])
    runs = f"(?:{re.escape(token)}){{2,}}"
    return re.sub(runs, lambda run: f"[{run[0].count(token)} x {token}]", text)


def leaks(training: Sequence[Prompt], validation: Sequence[Prompt]) -> list[str]:
    """Return a warning if validation has rows that are also trained on."""

    def key(row: Prompt) -> str:
        return json.dumps([row.messages, row.ground_truth], sort_keys=True, default=str)

    trained = set(map(key, training if validation else []))
    if not (seen := [row for row in validation if key(row) in trained]):
        return []
    return [
        f"{len(seen)} of {len(validation)} validation rows are also training rows, so validation "
        f"will flatter the model. The first is {seen[0].where}."
    ]


def conclude(warnings: Sequence[str], plan: str) -> None:
    for warning in warnings:
        show("warning", warning)
    if warnings:
        show("next", f"Read the warnings above. Then `{plan}` says whether the job fits.")
    else:
        show("ok", f"Next, `{plan}` says whether the job fits.")
