"""Turn the rows of data files into tokenized prompts."""

import json
import logging
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveInt, TypeAdapter, ValidationError

from hybrid3d import progress
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.labels import LabelledSequence
from hybrid3d.chat.messages import images_in, join_parts
from hybrid3d.config.schema import Data
from hybrid3d.data.images import TEXT_ONLY, RowImages, column_images, handle_in, with_images
from hybrid3d.data.limits import check_limits, json_errors
from hybrid3d.data.messages import read_messages
from hybrid3d.data.rows import NOTHING_GENERATED, Generated, folder_of, is_parquet, read_rows
from hybrid3d.data.truncation import TRUNCATIONS, kept_places
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Images

log = logging.getLogger(__name__)

MAX_CHARACTERS_PER_TOKEN = 256  # a longer text is over the limit without being tokenized
TOKENIZER_BATCH = 1024
TOKENIZER_BATCH_WITH_IMAGES = 64  # A photo may be 16,000 tokens.
SINGLE_TURN, AGENT_FUNCTION = "single_turn_agent", "agent_function"  # names of agent loops
RESPONSE_LIMITS = TypeAdapter(tuple[PositiveInt, ...])


class Prompt(NamedTuple):
    where: str  # file and row
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    ids: np.ndarray = np.empty(0, np.int32)
    limits: tuple[int, ...] = ()  # lower response limits, which its samples take in turn
    row: int = 0  # its index over all rows of the files, before any are left out
    agent: str | None = None  # the name of its agent loop, unless it gets a single turn
    columns: Mapping[str, Any] = {}  # the whole row, if an agent or a reward may need it
    teacher_key: str | None = None  # the value that chooses among several teachers
    labelled: tuple[LabelledSequence, ...] = ()  # in SFT, in place of `ids`
    file: int = 0  # the number of its file among those that were read together
    place: int | None = None  # its index among the training prompts, once it has been drawn
    images: Images = ()  # in `ids`


class Agents(NamedTuple):
    """The agent loops that rows may name, and the tools that they may select."""

    default: str = SINGLE_TURN
    names: Collection[str] = ()
    tools: Mapping[str, dict[str, Any]] = {}  # each one's schema
    environments: Collection[str] = ()  # those of the loops whose rows need no prompt
    generated: Generated = NOTHING_GENERATED  # the environments' own rows


NO_AGENTS = Agents()
NOT_READ = Prompt("", [], "", None, {})


def stop(error: InputError) -> None:
    raise error


def messages_checksum(prompt: Prompt) -> str:
    """Identify a prompt's messages, so that a dumped response can be matched with its row."""
    return f"{zlib.crc32(json.dumps(prompt.messages, sort_keys=True, default=str).encode()):08x}"


def selected_tools(
    prompt: Prompt, tools: Mapping[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return the schemas of the tools that a row may use: all, unless it has a `tool_selection`."""
    if (names := prompt.extra_info.get("tool_selection")) is None:
        return dict(tools)
    if not (isinstance(names, list) and all(isinstance(n, str) and n in tools for n in names)):
        raise InputError(
            f"{prompt.where}: extra_info.tool_selection is {names!r:.200}; it must be a list of "
            f"the tools {', '.join(tools)}"
        )
    return {name: tools[name] for name in names}


def _agent_of(where: str, row: dict[str, Any], agents: Agents) -> str | None:
    name = row.get("agent_name") or agents.default
    if name == "tool_agent" and not agents.tools:
        raise InputError(
            f"{where}: its agent_name is tool_agent, which needs tool_config_path, "
            "function_tool_path or mcp_config_path under actor_rollout_ref.rollout.multi_turn"
        )
    if name not in (known := [SINGLE_TURN, *agents.names]):
        raise InputError(f"{where}: agent_name={name!r:.200} is not one of {', '.join(known)}")
    return None if name == SINGLE_TURN else name


def _parse(
    where: str, row: dict[str, Any], config: Data, parquet: bool, index: int, agents: Agents
) -> Prompt:
    agent = _agent_of(where, row, agents)
    if agent in agents.environments and row.get(config.prompt_key) is None:
        messages = [{"role": "user", "content": ""}]  # The environment's `reset` writes it.
    else:
        messages = read_messages(where, row, config.prompt_key, parquet, read_image=handle_in)
        messages = with_images(where, messages, column_images(row, config.image_key))
    reward, extra = (_fields(where, row, column) for column in ("reward_model", "extra_info"))
    source = row.get(config.reward_fn_key)
    source = "unknown" if source is None else str(source)
    limits = _response_limits(where, row.get("max_response_length"))
    truth = reward.get("ground_truth")
    prompt = Prompt(where, messages, source, truth, extra, limits=limits, row=index)
    return prompt._replace(agent=agent, columns=row) if agent else prompt


def _fields(where: str, row: dict[str, Any], column: str) -> dict[str, Any]:
    """Return a row's column, such as `extra_info`, as a dict, parsing it if it is JSON text."""
    value, where = row.get(column), f"{where}: {column}"
    if value and isinstance(value, str | bytes):
        with json_errors(where):
            value = json.loads(value)
        check_limits(where, value)
    if value and not isinstance(value, dict):
        raise InputError(f"{where} must be an object with named fields; it is {value!r:.200}")
    return value or {}


def _response_limits(where: str, given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    limits = given if isinstance(given, list) else [given]
    with suppress(ValidationError):
        if bool not in map(type, limits):
            return RESPONSE_LIMITS.validate_python(limits)
    raise InputError(
        f"{where}: max_response_length must be a positive integer, or a list of them; "
        f"it is {given!r:.200}"
    )


def _ends(text: str, length: int) -> str:
    """Return the first and last `length` characters of a text, or all of it if it is that short."""
    return text if len(text) <= 2 * length else text[:length] + text[-length:]


def _render(chat: ChatFormat, prompt: Prompt, agents: Agents, enough: int) -> str:
    tools = selected_tools(prompt, agents.tools) if prompt.agent else {}
    described = list(tools.values()) if prompt.agent == "tool_agent" else None
    text = chat.prompt(prompt.where, prompt.messages, described)
    return text if images_in(prompt.messages) else _ends(text, enough)


def _tokenized(
    prompts: list[Prompt], chat: ChatFormat, agents: Agents, limit: int
) -> Iterator[tuple[Prompt, list[int]]]:
    """Yield each prompt with its ids. A text that is far over `limit` tokens loses its middle."""
    enough = (limit + 1) * MAX_CHARACTERS_PER_TOKEN
    size = TOKENIZER_BATCH_WITH_IMAGES if chat.processor else TOKENIZER_BATCH
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        texts = [_render(chat, prompt, agents, enough) for prompt in batch]
        yield from zip(batch, chat.encode(texts), strict=True)


def read_prompts(
    files: list[str],
    max_samples: int,
    config: Data,
    parse: Callable[[str, dict[str, Any], bool, int], Prompt],
    generated: Generated = NOTHING_GENERATED,
    images: RowImages = TEXT_ONLY,
    refuse: Callable[[InputError], None] = stop,
) -> list[Prompt]:
    """Return the files' rows, or `max_samples` of them.

    `parse` gets a row's place, its columns, whether it is from parquet, and its index. `refuse`
    gets the error of each row that cannot be read, and that row then has no messages.
    """
    wanted = None
    if images.processor and max_samples >= 0:  # Counting the rows is cheaper than decoding them.
        with progress.phase("counting", "rows") as shown:
            total = sum(1 for name in files for _ in shown.counting(read_rows(name, generated)))
        wanted = set(_chosen(total, max_samples, config))
    prompts: list[Prompt] = []
    for file, name in enumerate(files):
        first, parquet = len(prompts), is_parquet(name)
        rows = (
            (where, _without_nan(row) if wanted is None or index in wanted else {})
            for index, (where, row) in enumerate(read_rows(name, generated), first)
        )
        with (
            progress.phase(f"reading {name}", "rows") as shown,
            closing(images.of_rows(rows, folder_of(name))) as checked,
        ):
            for where, row in shown.counting(checked):
                prompt = NOT_READ
                try:
                    if isinstance(row, InputError):
                        raise row
                    if wanted is None or len(prompts) in wanted:
                        prompt = parse(where, row, parquet, len(prompts))
                except InputError as error:
                    refuse(error)
                prompts.append(prompt._replace(file=file) if file else prompt)
        if len(prompts) == first:
            raise InputError(f"{name} has no rows")
    return [prompts[index] for index in _chosen(len(prompts), max_samples, config)]


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    # pandas writes NaN where a row lacks a column, and only NaN differs from itself.
    return {key: None if value != value else value for key, value in row.items()}


def _chosen(total: int, max_samples: int, config: Data) -> Iterable[int]:
    """Return the indices of the rows that are used."""
    if not 0 <= max_samples < total:
        return range(total)
    if not config.shuffle:
        return range(max_samples)
    return np.random.default_rng(config.seed).permutation(total)[:max_samples].tolist()


def parse_prompt(
    where: str,
    row: dict[str, Any],
    parquet: bool,
    index: int,
    config: Data,
    agents: Agents,
    teacher_key: str | None,
    keeps_columns: bool = False,
) -> Prompt:
    """Return a row as a prompt that has yet to be tokenized."""
    prompt = _parse(where, row, config, parquet, index, agents)
    if keeps_columns:
        prompt = prompt._replace(columns=row)
    if teacher_key:
        return prompt._replace(teacher_key=str(row.get(teacher_key)))
    return prompt


def load_prompts(
    files: list[str],
    max_samples: int,
    config: Data,
    chat: ChatFormat,
    vocab_size: int,
    agents: Agents = NO_AGENTS,
    teacher_key: str | None = None,
    keeps_columns: bool = False,
    images: RowImages = TEXT_ONLY,
) -> list[Prompt]:
    """Read, template and tokenize the files' rows, or `max_samples` of them."""
    parse = partial(
        parse_prompt,
        config=config,
        agents=agents,
        teacher_key=teacher_key,
        keeps_columns=keeps_columns,
    )
    prompts = read_prompts(files, max_samples, config, parse, agents.generated, images)
    return tokenize_prompts(prompts, ", ".join(files), config, chat, vocab_size, agents)


def tokenize_prompts(
    prompts: list[Prompt],
    source: str,
    config: Data,
    chat: ChatFormat,
    vocab_size: int,
    agents: Agents,
) -> list[Prompt]:
    """Return the prompts with their ids, cut or left out as the config says."""
    limit = config.max_prompt_length
    kept = []
    with progress.phase("tokenizing", "rows", len(prompts)) as shown:
        for prompt, ids in shown.counting(_tokenized(prompts, chat, agents, limit)):
            if len(ids) > limit and config.filter_overlong_prompts:
                continue
            images = chat.place_images(prompt.where, ids, prompt.messages)
            if len(ids) > limit and config.truncation in TRUNCATIONS:
                side = config.truncation
                places, images = kept_places(prompt.where, side, len(ids), limit, images)
                ids = np.array(ids)[places].tolist()
            elif len(ids) > limit:
                size = f"{len(ids)} tokens or more"
                cure = "data.filter_overlong_prompts=true or data.truncation"
                if images:
                    cure = "a smaller size for images in data.mm_processor_kwargs"
                    of_images = sum(each.image.tokens.total for each in images)
                    size = f"{len(ids)} tokens, {of_images} of them for images"
                raise InputError(
                    f"{prompt.where}: the prompt has {size}, over "
                    f"data.max_prompt_length={limit}; raise that, or set {cure}"
                )
            if not ids or max(ids) >= vocab_size:
                raise InputError(
                    f"{prompt.where}: the prompt is empty, or has ids that the model lacks"
                )
            messages = list(map(join_parts, prompt.messages))  # as an agent is given them
            own_ids = np.array(ids, np.int32)
            kept.append(prompt._replace(messages=messages, ids=own_ids, images=images))

    dropped = len(prompts) - len(kept)
    note = f"{dropped} of {len(prompts)} prompts are over data.max_prompt_length={limit}"
    if with_images := sum(bool(images_in(each.messages)) for each in prompts if chat.processor):
        left_out = with_images - sum(bool(each.images) for each in kept)
        note += f", among them {left_out} of the {with_images} with images"
    if dropped and not kept:
        raise InputError(f"{source}: {note}")
    if dropped:
        log.warning(f"{source}: {note}, and are left out")
    return kept
