"""Describes a trained reward model to transformers, as a sequence-classification model."""

import json
from pathlib import Path
from typing import Any

from hybrid3d.models.hf_config import read_json
from hybrid3d.models.spec import ModelSpec


def pad_token_id(model: ModelSpec, tokenizer: Any) -> int | None:
    """Return the id that transformers skips at a sequence's end, to find the token it scores."""
    configured = model.text_config.get("pad_token_id")
    return tokenizer.pad_token_id if configured is None else configured


def without_padding(ids: list[int], pad_id: int | None) -> list[int]:
    """Return the ids up to the one that a classifier is read at."""
    end = len(ids)
    while end > 1 and ids[end - 1] == pad_id:
        end -= 1
    return ids[:end]


def write_classifier_config(folder: Path, model: ModelSpec, pad_id: int | None) -> None:
    """Make the config.json in a copy of a language model's files that of its classifier."""
    config = read_json(folder / "config.json")
    language_model, *_ = config.get("architectures") or [model.family.causal_class]
    config["architectures"] = [f"{language_model.partition('For')[0]}ForSequenceClassification"]
    config["id2label"] = {"0": "LABEL_0"}
    config["label2id"] = {"LABEL_0": 0}
    config.get("text_config", config)["pad_token_id"] = pad_id
    (folder / "config.json").write_text(json.dumps(config, indent=2))
