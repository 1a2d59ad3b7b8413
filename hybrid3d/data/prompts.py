"""From rows to tokenized prompts."""

import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.config.schema import Data
from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError

log = logging.getLogger(__name__)

MAX_CHARACTERS_PER_TOKEN = 256  # a longer text is over the limit without being tokenized
TOKENIZER_BATCH = 1024

TRUNCATIONS: dict[str, Callable[[list[int], int], list[int]]] = {
    "left": lambda ids, limit: ids[-limit:],
    "right": lambda ids, limit: ids[:limit],
    "middle": lambda ids, limit: ids[: limit // 2] + ids[limit // 2 - limit :],
}


class Prompt(NamedTuple):
    where: str  # file and row
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    ids: np.ndarray = np.empty(0, np.int32)
    limits: tuple[int, ...] = ()  # lower response limits, which its samples take in turn


def _parse(where: str, row: dict[str, Any], config: Data) -> Prompt:
    messages = row.get(config.prompt_key)
    if isinstance(messages, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", messages):
        raise InputError(
            f"{where}: column {config.prompt_key!r} is text that spells out messages; "
            "store the list itself"
        )
    if isinstance(messages, str) and messages:
        messages = [{"role": "user", "content": messages}]
    if not (
        isinstance(messages, list)
        and messages
        and all(isinstance(m, dict) and m.get("role") and _has_content(m) for m in messages)
    ):
        columns = f"the row has {', '.join(map(str, row))}"
        found = f"it is {messages!r:.200}" if config.prompt_key in row else columns
        raise InputError(
            f"{where}: column {config.prompt_key!r} (data.prompt_key) must be a list of "
            f"{{role, content}} messages of text; {found}"
        )
    for role in (message["role"] for message in messages):
        if role != str(role).strip().lower():
            raise InputError(f"{where}: the chat template would not know the role {role!r}")
    for column in "images", "videos":
        if row.get(column):
            raise InputError(f"{where}: hybrid3d does not support {column}")
    if row.get("agent_name") not in (None, "single_turn_agent"):
        raise InputError(f"{where}: hybrid3d does not support agent_name={row['agent_name']!r}")
    reward, extra = (row.get(column) or {} for column in ("reward_model", "extra_info"))
    if not (isinstance(reward, dict) and isinstance(extra, dict)):
        raise InputError(f"{where}: reward_model and extra_info must be objects with named fields")
    source = row.get(config.reward_fn_key)
    source = "unknown" if source is None else str(source)
    given = row.get("max_response_length")
    limits = () if given is None else tuple(given) if isinstance(given, list) else (given,)
    if not all(type(limit) is int and limit > 0 for limit in limits):
        raise InputError(
            f"{where}: max_response_length must be a positive integer, or a list of them"
        )
    return Prompt(where, messages, source, reward.get("ground_truth"), extra, limits=limits)


def _has_content(message: dict[str, Any]) -> bool:
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _render(prompt: Prompt, config: Data, tokenizer: Any) -> str:
    options = {
        "add_generation_prompt": True,
        **config.apply_chat_template_kwargs,
        "tokenize": False,
    }
    try:
        text = tokenizer.apply_chat_template(prompt.messages, **options)
        text.encode()  # JSON can hold half a surrogate pair, and the tokenizer cannot
    except Exception as error:  # a template can raise anything
        raise InputError(f"{prompt.where}: the chat template failed: {error}") from error
    return text


def load_prompts(
    files: list[str], max_samples: int, config: Data, tokenizer: Any, vocabulary: int
) -> list[Prompt]:
    prompts = []
    for name in files:
        if not (own := [_parse(where, row, config) for where, row in read_rows(name)]):
            raise InputError(f"{name} has no rows")
        prompts += own
    if 0 <= max_samples < len(prompts):
        order = np.random.default_rng(config.seed).permutation(len(prompts))
        prompts = [
            prompts[i] for i in (order[:max_samples] if config.shuffle else range(max_samples))
        ]

    limit, kept = config.max_prompt_length, []
    cut = None if config.filter_overlong_prompts else TRUNCATIONS.get(config.truncation)
    for start in range(0, len(prompts), TOKENIZER_BATCH):
        batch = prompts[start : start + TOKENIZER_BATCH]
        texts = [_render(prompt, config, tokenizer) for prompt in batch]
        if not cut:
            texts = [text[: (limit + 1) * MAX_CHARACTERS_PER_TOKEN] for text in texts]
        # The template has put in whatever special tokens the model wants.
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for prompt, ids in zip(batch, encoded, strict=True):
            if len(ids) > limit and cut:
                ids = cut(ids, limit)
            elif len(ids) > limit and config.filter_overlong_prompts:
                continue
            elif len(ids) > limit:
                raise InputError(
                    f"{prompt.where}: the prompt has {len(ids)} tokens or more, over "
                    f"data.max_prompt_length={limit}; raise that, or set "
                    "data.filter_overlong_prompts=true or data.truncation"
                )
            if not ids or max(ids) >= vocabulary:
                raise InputError(
                    f"{prompt.where}: the prompt is empty, or has ids that the model lacks"
                )
            kept.append(prompt._replace(ids=np.array(ids, np.int32)))

    dropped = len(prompts) - len(kept)
    note = f"{dropped} of {len(prompts)} prompts are over data.max_prompt_length={limit}"
    if dropped and not kept:
        raise InputError(f"{', '.join(files)}: {note}")
    if dropped:
        log.warning(f"{', '.join(files)}: {note}, and are left out")
    return kept
