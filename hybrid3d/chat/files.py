"""Reads a model's chat format from its files, and says what a checkpoint must write to keep it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid3d.chat.format import AUTO, ChatFormat
from hybrid3d.chat.tokenizer import (
    PROCESSORS_TEMPLATE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    load_tokenizer,
    template_in,
    tokenizer_folder,
)
from hybrid3d.config import Config
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.hub import NAMED_TEMPLATES
from hybrid3d.vision.options import IMAGES_CONFIG, PROCESSOR_CONFIG, changed_configs
from hybrid3d.vision.processor import ImageProcessor, ProcessorSettings, image_processor

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)


def actors_chat_format(
    folder: Path, config: Config, processor: ProcessorSettings | None = None
) -> ChatFormat:
    """Return the chat format of the actor in `folder`, and of any adapters that it starts from."""
    model = config.model
    return load_chat_format(
        folder,
        model.trust_remote_code,
        model.custom_chat_template,
        config.adapter_folder,
        config.data.apply_chat_template_kwargs,
        config.rollout.multi_turn.format,
        image_processor(processor) if processor else None,
    )


def load_chat_format(
    folder: Path,
    trust_remote_code: bool = False,
    custom_template: str | None = None,
    adapters: Path | None = None,
    options: dict[str, Any] | None = None,
    call_format: str = AUTO,
    processor: ImageProcessor | None = None,
) -> ChatFormat:
    """Return a model's chat format. What its `adapters` were saved with wins over the base's."""
    for_images = processor.chat_template if processor else None
    tokenizer = load_tokenizer(folder, trust_remote_code, custom_template, adapters, for_images)
    stop_ids = _listed_stop_ids(folder) + (_listed_stop_ids(adapters) if adapters else [])
    chat = ChatFormat(tokenizer, stop_ids, options, call_format, processor)
    source = tokenizer_folder(folder, adapters)
    if source != folder:
        chat.files |= dict.fromkeys(path.name for path in _tokenizer_files(folder))
        chat.files |= {path.name: path.read_bytes() for path in _tokenizer_files(source)}
    chat.files |= _template_files(folder, source, tokenizer.chat_template)
    chat.files |= _generation_files(folder, chat)
    if processor:
        chat.files |= _processor_files(folder, chat, processor)
    return chat


def complete_stop_tokens(folder: Path) -> None:
    """Add the template's stop tokens to an export's, which its checkpoint may not have listed.

    A tokenizer that needs the model's own code is not loaded.
    """
    config = folder / TOKENIZER_CONFIG
    if config.exists() and "auto_map" not in read_json(config) and template_in(folder):
        load_chat_format(folder).write_files(folder)


def _tokenizer_files(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, (path for name in TOKENIZER_FILES for path in folder.glob(name)))


def _listed_stop_ids(folder: Path) -> list[int]:
    """Return the EOS ids of generation_config.json, or else of config.json.

    No other setting in generation_config.json is used.
    """
    paths = [
        path for name in (GENERATION_CONFIG, "config.json") if (path := folder / name).exists()
    ]
    settings = read_json(paths[0]) if paths else {}
    listed = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
    return [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]


def _template_files(folder: Path, source: Path, template: Any) -> dict[str, bytes | None]:
    """Return the files of the template in use, and do away with every other in the folder."""
    named = template if isinstance(template, dict) else {"default": template}
    others = (folder / NAMED_TEMPLATES).glob("*.jinja")
    files: dict[str, bytes | None] = {f"{NAMED_TEMPLATES}/{path.name}": None for path in others}
    for name, text in named.items():
        path = TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja"
        files[path] = text.encode()
    for older in source / TOKENIZER_CONFIG, folder / PROCESSORS_TEMPLATE:
        settings = read_json(older) if older.exists() else {}
        if settings.get("chat_template", template) != template:
            del settings["chat_template"]
            files[older.name] = _as_json(settings) if settings else None
    return files


def _processor_files(
    folder: Path, chat: ChatFormat, processor: ImageProcessor
) -> dict[str, bytes | None]:
    """Return the files with which AutoProcessor sees pictures as the job does."""
    source = processor.settings.folder
    files: dict[str, bytes | None] = {}
    if source != folder:  # It is that of the adapters.
        paths = source / PROCESSOR_CONFIG, source / IMAGES_CONFIG
        files = {path.name: path.read_bytes() if path.exists() else None for path in paths}
    configs = changed_configs(source, processor.options, chat.tokenizer.chat_template)
    if processor.changed_defaults:
        changed = chat.files.get(TOKENIZER_CONFIG)
        settings = json.loads(changed) if changed else read_json(folder / TOKENIZER_CONFIG)
        configs[TOKENIZER_CONFIG] = settings | processor.changed_defaults
    return files | {name: _as_json(settings) for name, settings in configs.items()}


def _generation_files(folder: Path, chat: ChatFormat) -> dict[str, bytes | None]:
    """Return a generation_config.json with all the stop tokens, unless the folder's has them."""
    listed = _listed_stop_ids(folder)
    if (path := folder / GENERATION_CONFIG).exists():
        settings = read_json(path)
        if set(listed) >= set(chat.stop_ids):
            return {}
    else:
        ids = {name: getattr(chat.tokenizer, name) for name in ("bos_token_id", "pad_token_id")}
        settings = {name: value for name, value in ids.items() if value is not None}
    settings.pop("_from_model_config", None)  # It lets transformers prefer config.json.
    settings["eos_token_id"] = list(dict.fromkeys(listed + chat.stop_ids))
    return {GENERATION_CONFIG: _as_json(settings)}


def _as_json(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode()
