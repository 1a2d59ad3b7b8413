"""Turns rows of conversations into the token sequences of supervised fine-tuning."""

import json
import logging
from typing import Any

import numpy as np

from hybrid3d.config.schema import Data
from hybrid3d.data.limits import json_errors
from hybrid3d.data.messages import read_messages, texts, with_parsed_arguments, without_nulls
from hybrid3d.data.prompts import (
    MAX_CHARACTERS_PER_TOKEN,
    TRUNCATIONS,
    Labelled,
    Prompt,
    read_prompts,
)
from hybrid3d.data.template import ChatTemplate, contains
from hybrid3d.errors import InputError

log = logging.getLogger(__name__)

Turn = tuple[str, str]  # the text before an assistant's message, and the text up to its end


def load_conversations(
    files: list[str], max_samples: int, config: Data, tokenizer: Any, vocab_size: int
) -> list[Prompt]:
    """Read, template and tokenize the files' rows, or `max_samples` of them."""

    def parse(where: str, row: dict[str, Any], parquet: bool, index: int) -> Prompt:
        messages = read_messages(where, row, config.messages_key, parquet, "data.messages_key")
        options = _template_options(where, row, config, parquet)
        return Prompt(
            where, list(map(with_parsed_arguments, messages)), "", None, options, row=index
        )

    template, kept = ChatTemplate(tokenizer, config.apply_chat_template_kwargs), []
    for row in (rows := read_prompts(files, max_samples, config, parse)):
        sequences = [_labelled(turns, tokenizer) for turns in _sequences(row, template, config)]
        if any(each.ids.max() >= vocab_size for each in sequences):
            raise InputError(f"{row.where}: the conversation has ids that the model lacks")
        if labelled := _within_the_limit(row.where, sequences, config):
            kept.append(row._replace(labelled=labelled))
    if with_tools := next((row for row in rows if "tools" in row.extra_info), None):
        where, messages, tools = (
            with_tools.where,
            with_tools.messages,
            with_tools.extra_info["tools"],
        )
        if template.render(where, messages, tools) == template.render(where, messages):
            log.warning(
                f"no effect (the chat template does not describe tools): {config.tools_key}"
            )
    note = f"{len(rows) - len(kept)} of {len(rows)} rows do not fit data.max_length"
    if rows and not kept:
        raise InputError(f"{', '.join(files)}: {note}")
    if len(kept) < len(rows):
        log.warning(f"{', '.join(files)}: {note}, and are left out")
    return kept


def _template_options(
    where: str, row: dict[str, Any], config: Data, parquet: bool
) -> dict[str, Any]:
    tools, thinking = row.get(config.tools_key), row.get(config.enable_thinking_key)
    if tools and isinstance(tools, str):
        with json_errors(f"{where}: {config.tools_key}"):
            tools = json.loads(tools)
    if tools and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
        raise InputError(f"{where}: {config.tools_key} must be a list of the tools' schemas")
    if thinking not in (None, True, False):
        raise InputError(f"{where}: {config.enable_thinking_key} must be true or false")
    options = {"tools": without_nulls(tools) if parquet else tools} if tools else {}
    return options | ({} if thinking is None else {"enable_thinking": bool(thinking)})


def _sequences(row: Prompt, template: ChatTemplate, config: Data) -> list[list[Turn]]:
    """Group a row's assistant messages into sequences, each with the context it would generate in.

    A new sequence begins where the template rewrites earlier turns, as Qwen3's drops reasoning.
    """
    sequences: list[list[Turn]] = []
    places = [i for i, message in enumerate(row.messages) if message["role"] == "assistant"]
    if not places or places[0] == 0:
        raise InputError(f"{row.where}: a conversation needs an assistant's message after another")
    for index in places:
        chats = {True: row.messages[:index], False: row.messages[: index + 1]}
        before, whole = (
            template.render(row.where, chat, add_generation_prompt=prompted, **row.extra_info)
            for prompted, chat in chats.items()
        )
        if len(whole) > config.max_length * MAX_CHARACTERS_PER_TOKEN and _refuses_long_rows(config):
            raise _too_long(row.where, config)
        if not all(contains(whole, part) for part in _reasoning(row.messages[index])):
            raise InputError(
                f"{row.where}: the chat template leaves out the reasoning of message {index + 1}; "
                "give one that keeps it as model.custom_chat_template"
            )
        if not whole.startswith(before) and not config.ignore_input_ids_mismatch:
            raise InputError(
                f"{row.where}: the chat template does not begin message {index + 1} with its "
                "generation prompt; data.ignore_input_ids_mismatch=true trains from where they part"
            )
        if not (sequences and before.startswith(sequences[-1][-1][1])):
            sequences.append([])
        sequences[-1].append((before, whole))
    return sequences


def _reasoning(message: dict[str, Any]) -> list[str]:
    """Return the texts in which a message may have its reasoning, without the tags around them."""
    inline = (text.rpartition("</think>")[0].rpartition("<think>")[2] for text in texts(message))
    return [*inline, str(message.get("reasoning_content") or "")]


def _labelled(turns: list[Turn], tokenizer: Any) -> Labelled:
    """Tokenize a sequence as a whole, and mark the tokens of its assistant's messages."""
    prefixes = [text for turn in turns for text in turn]
    encoded = tokenizer(prefixes, add_special_tokens=False, verbose=False)["input_ids"]
    ids, mask = encoded[-1], np.zeros(len(encoded[-1]), bool)
    bounds = [_common_length(each, ids) for each in encoded]
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        mask[start:end] = True
    return Labelled(np.array(ids, np.int32), mask)


def _common_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    return int(np.append(np.not_equal(a[:length], b[:length]), True).argmax())


def _refuses_long_rows(config: Data) -> bool:
    return config.truncation == "error" and not config.filter_overlong_prompts


def _too_long(where: str, config: Data) -> InputError:
    return InputError(
        f"{where}: the conversation is over data.max_length={config.max_length}; raise that, or "
        "set data.filter_overlong_prompts=true or data.truncation"
    )


def _within_the_limit(where: str, sequences: list[Labelled], config: Data) -> tuple[Labelled, ...]:
    """Return a row's sequences, cut as the config says, without those that train nothing."""
    kept = []
    for ids, mask in sequences:
        if len(ids) > config.max_length:
            if _refuses_long_rows(config):
                raise _too_long(where, config)
            if config.filter_overlong_prompts:
                return ()
            places = TRUNCATIONS[config.truncation](list(range(len(ids))), config.max_length)
            ids, mask = ids[places], mask[places]
        mask[0] = False  # Nothing predicts the first token.
        kept += [Labelled(ids, mask)] * bool(mask.any())
    return tuple(kept)
