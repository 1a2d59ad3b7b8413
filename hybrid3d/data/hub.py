"""Finds the files of a data set on the Hugging Face Hub, and downloads only those."""

import re
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config.hub_names import HubName, parse_hub_name
from hybrid3d.errors import InputError
from hybrid3d.models.hub import download

CARD = "README.md"
SUFFIXES = ".parquet", ".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz"
METADATA = "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json"
# Without a list in its card, these words in a file's path tell its split.
SPLIT_WORDS = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "val", "dev"],
    "test": ["test", "testing", "eval", "evaluation"],
}


class HubFiles(NamedTuple):
    repository: str
    paths: list[Path]  # in the library's cache


@cache
def hub_files(text: str) -> HubFiles:
    """Download the files that a name beginning with hf:// stands for."""
    name = parse_hub_name(text)
    try:
        paths = _find(name)
    except InputError as error:
        raise InputError(f"{text}: {error}") from error
    if len({path.suffix == ".parquet" for path in paths}) > 1:
        raise InputError(f"{text}: it has both parquet and JSON files; add a path with a pattern")
    return HubFiles(name.repository, paths)


def _find(name: HubName) -> list[Path]:
    if name.path:
        patterns = [name.path, f"{name.path}/**/*"]
    else:
        folder = _download(name, [CARD])
        name = name._replace(revision=folder.name)  # This is the commit that the card is of.
        subsets = _subsets_in(folder / CARD)
        if not subsets:
            return _by_file_names(name)
        patterns = _patterns_of(name, subsets)
    # The library's `*` also matches a slash, so it downloads all that the patterns match here.
    folder = _download(name, [pattern.replace("**/", "*") for pattern in patterns])
    found = [path for pattern in patterns for path in sorted(folder.glob(_glob(pattern)))]
    if not (paths := list(dict.fromkeys(filter(_has_rows, found)))):
        raise InputError(f"no parquet or JSON file matches {patterns[0]}")
    if name.path and len({_split_of(path.relative_to(folder)) for path in paths}) > 1:
        raise InputError("its files seem to be of different splits; name those of one")
    return paths


def _download(name: HubName, patterns: list[str]) -> Path:
    return download(
        name.repository, repo_type="dataset", revision=name.revision, allow_patterns=patterns
    )


def _glob(pattern: str) -> str:
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise InputError(f"the path {pattern!r:.200} leaves the data set")
    whole_parts = re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", pattern)  # as pathlib needs them
    return re.sub(r"\*\*$", "**/*", whole_parts)


def _has_rows(path: Path) -> bool:
    return path.is_file() and path.name.endswith(SUFFIXES) and path.name not in METADATA


def _subsets_in(card: Path) -> list[dict[str, Any]]:
    """Return the `configs` of a data set's card, which list each subset's files."""
    from huggingface_hub import metadata_load  # slow to import

    try:
        subsets = (metadata_load(card) or {}).get("configs") if card.is_file() else None
    except Exception as error:  # The YAML parser and the library raise several kinds.
        raise InputError(f"its {CARD} cannot be read: {error}") from error
    if not isinstance(subsets, list | None) or not all(isinstance(x, dict) for x in subsets or []):
        raise InputError(f"the `configs` in its {CARD} are no list of subsets")
    return subsets or []


def _patterns_of(name: HubName, subsets: list[dict[str, Any]]) -> list[str]:
    by_name = {str(each.get("config_name", "default")): each for each in subsets}
    defaults = [key for key, each in by_name.items() if each.get("default") or key == "default"]
    chosen = name.subset or next(iter(defaults or (by_name if len(by_name) == 1 else [])), None)
    if chosen not in by_name:
        raise InputError(f"add :SUBSET/SPLIT, with one of its subsets {', '.join(by_name):.500}")
    subset = by_name[chosen]
    splits = _splits_of(subset.get("data_files"))
    if not splits:
        raise InputError(f"its {CARD} lists no files for {chosen}; add the path of the files")
    if name.split not in splits:
        raise InputError(f"it has no split {name.split}, but only {', '.join(splits)}")
    folder = Path(str(subset.get("data_dir") or ""))
    return [str(folder / str(pattern)) for pattern in splits[name.split]]


def _splits_of(files: Any) -> dict[str, list[Any]]:
    """Return each split's patterns. Patterns that stand alone are those of `train`."""
    splits: dict[str, list[Any]] = {}
    for entry in files if isinstance(files, list) else [files]:
        match entry:
            case {"split": split, "path": path}:
                splits[str(split)] = path if isinstance(path, list) else [path]
            case str():
                splits.setdefault("train", []).append(entry)
    return splits


def _by_file_names(name: HubName) -> list[Path]:
    """Return a split's files by their names. If no name shows a split, all are for training."""
    if name.subset:
        raise InputError(f"its {CARD} lists no subsets; name a split alone, or a path")
    words = SPLIT_WORDS.get(name.split, [name.split])
    folder = _download(name, [f"*{escape(word)}*{suffix}" for word in words for suffix in SUFFIXES])
    paths = [path for path in _files_in(folder) if _has_word(path.relative_to(folder), words)]
    if not paths and name.split == "train":
        folder = _download(name, [f"*{suffix}" for suffix in SUFFIXES])
        paths = _files_in(folder)
        if any(_split_of(path.relative_to(folder)) for path in paths):
            paths = []
    if not paths:
        raise InputError(f"no parquet or JSON file is of the split {name.split}; add a path")
    return paths


def _files_in(folder: Path) -> list[Path]:
    return sorted(filter(_has_rows, folder.rglob("*")))


def _has_word(path: Path, words: list[str]) -> bool:
    return any(
        re.search(rf"(?<![A-Za-z]){re.escape(word)}(?![A-Za-z])", str(path)) for word in words
    )


def _split_of(path: Path) -> str | None:
    return next((split for split, words in SPLIT_WORDS.items() if _has_word(path, words)), None)
