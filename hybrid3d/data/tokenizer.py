"""A model's tokenizer, and the ids that end a response."""

from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.families import read_json


def load_tokenizer(folder: Path, trust_remote_code: bool, chat_template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # many kinds, from transformers and from tokenizers
        raise InputError(f"{folder}: cannot load the tokenizer: {error}") from error
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise InputError(
            f"{folder}: the tokenizer has no chat template; the actor's can be given as "
            "actor_rollout_ref.model.custom_chat_template"
        )
    return tokenizer


def stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    """The only thing that is taken from generation_config.json."""
    path = folder / "generation_config.json"
    listed = read_json(path if path.exists() else folder / "config.json").get("eos_token_id")
    ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return sorted(ids - {None})
