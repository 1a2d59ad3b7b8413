"""Loads a model's tokenizer and chat template."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.hub import NAMED_TEMPLATES

TEMPLATE_KEY = "actor_rollout_ref.model.custom_chat_template"
TEMPLATE_FILE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
PROCESSORS_TEMPLATE = "chat_template.json"  # where a multimodal model may have its only one
MAX_TEMPLATE_BYTES = 16 * 2**20  # a tokenizer_config.json, too, is far smaller
SAMPLE_TEXT = "What's 12345 + 6.78?  I'LL say:\n\n\tf(x_1) = cafe\u0301, 你好 🙂 \r\n"


def load_tokenizer(
    folder: Path,
    trust_remote_code: bool,
    chat_template: str | None = None,
    adapters: Path | None = None,
    processors_template: str | dict[str, str] | None = None,
) -> Any:
    """Load a model's tokenizer, following its tokenizer.json exactly if there is one.

    `chat_template`, which is Jinja text or a file name, replaces the tokenizer's own template.
    So does one in the folder of the model's `adapters`, or else that of its image processor.
    """
    custom = read_chat_template(chat_template)
    _, tokenizer = _load_both(tokenizer_folder(folder, adapters), trust_remote_code)
    adapted = adapters and template_in(adapters)
    own = processors_template or tokenizer.chat_template
    tokenizer.chat_template = custom or adapted or own or template_in(folder)
    if not tokenizer.chat_template:
        raise InputError(
            f"{folder}: the tokenizer has no chat template; the actor's can be given as "
            f"{TEMPLATE_KEY}"
        )
    return tokenizer


def tokenizer_folder(folder: Path, adapters: Path | None) -> Path:
    """Return the adapters' folder if a tokenizer was saved with them, and else the model's."""
    return adapters if adapters and (adapters / "tokenizer.json").exists() else folder


def template_in(folder: Path) -> str | dict[str, str] | None:
    """Return a folder's chat template, or its templates by name, wherever it keeps them."""
    if (folder / TEMPLATE_FILE).exists():
        paths = {path.stem: path for path in (folder / NAMED_TEMPLATES).glob("*.jinja")}
        paths["default"] = folder / TEMPLATE_FILE
        named = {name: path.read_text("utf-8") for name, path in paths.items()}
        return named if len(named) > 1 else named["default"]
    for path in filter(Path.exists, [folder / TOKENIZER_CONFIG, folder / PROCESSORS_TEMPLATE]):
        if isinstance(template := read_json(path).get("chat_template"), list):
            return {each["name"]: each["template"] for each in template}
        if template:
            return template
    return None


def _load_both(folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    """Return the tokenizer that AutoTokenizer builds, and the one that tokenizer.json describes.

    Classes such as LlamaTokenizer take only the vocabulary from that file, and put their own
    pre-tokenizer and decoder around it. A class from the model's own code is trusted as it is.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        built_in = type(auto).__module__.startswith("transformers.")
        if not (built_in and (folder / "tokenizer.json").exists()):
            return auto, auto
        exact = PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # many kinds, from transformers and from tokenizers
        raise InputError(f"{folder}: cannot load the tokenizer: {error}") from error
    for name, token in auto.special_tokens_map.items():  # a class has defaults for these
        if getattr(exact, name) is None and exact.backend_tokenizer.token_to_id(token) is not None:
            setattr(exact, name, token)
    return auto, exact


def correct_tokenizer_class(folder: Path) -> None:
    """Make AutoTokenizer follow tokenizer.json when it loads an exported folder.

    If the class named in tokenizer_config.json encodes or decodes a sample differently, it is
    replaced there by PreTrainedTokenizerFast.
    """
    path = folder / TOKENIZER_CONFIG
    if not path.exists() or "auto_map" in (config := read_json(path)):
        return
    auto, exact = _load_both(folder, trust_remote_code=False)
    text = SAMPLE_TEXT + exact.decode(list(range(0, len(exact), 7))) + SAMPLE_TEXT
    rebuilt, wanted = (each.encode(text, add_special_tokens=False) for each in (auto, exact))
    if rebuilt != wanted or auto.decode(wanted) != exact.decode(wanted):
        config |= {name: t for name, t in exact.special_tokens_map.items() if not config.get(name)}
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]  # for transformers 4
        path.write_text(json.dumps(config, indent=2))


def read_chat_template(value: str | None) -> str | None:
    """Return the Jinja text that `custom_chat_template` holds, or that the file it names holds."""
    if not value or _is_jinja(value):
        return value or None
    try:
        with (path := Path(value).expanduser()).open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is larger than {MAX_TEMPLATE_BYTES // 2**20} MiB")
        text: Any = data.decode(json.detect_encoding(data))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{TEMPLATE_KEY}: {value!r:.200} is neither a Jinja template nor a readable file "
            f"({getattr(error, 'strerror', None) or error})"
        ) from error
    if path.suffix.lower() == ".json":
        text = read_json(path).get("chat_template")
    if not (isinstance(text, str) and _is_jinja(text)):
        raise InputError(f"{TEMPLATE_KEY}: {value} does not hold one Jinja chat template")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def decoder(tokenizer: Any) -> Callable[[Any], str]:
    """Return a function from an array of ids to their text, without special tokens."""
    known = len(tokenizer)  # an embedding may have more rows than this, and those have no text
    return lambda ids: tokenizer.decode(ids[ids < known], skip_special_tokens=True)


def batch_decoder(tokenizer: Any) -> Callable[[list[Any]], list[str]]:
    """Return a function that is `decoder`'s for many arrays, and uses all cores where it can."""
    from transformers import PreTrainedTokenizerFast

    if type(tokenizer) is not PreTrainedTokenizerFast or tokenizer.clean_up_tokenization_spaces:
        decode = decoder(tokenizer)  # Its Python code may change the text.
        return lambda arrays: list(map(decode, arrays))
    backend = tokenizer.backend_tokenizer
    return lambda arrays: backend.decode_batch([ids.tolist() for ids in arrays])
