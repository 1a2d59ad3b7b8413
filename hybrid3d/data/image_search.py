"""Tells whether data files have any image, without reading the rows of those that plainly lack one.

Parquet's statistics and a search of JSON's bytes rule most text files out. Any other file is read
up to its first image, since a tool's schema, for one, may also have a field named "image".
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid3d.config.hub_names import is_on_the_hub
from hybrid3d.data.hub import hub_files
from hybrid3d.data.images import MARKER, SINGLE_COLUMN, USUAL_COLUMN, RowImages
from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError
from hybrid3d.vision.sources import IMAGE_TYPES

CHUNK_BYTES = 2**24
OVERLAP_BYTES = 1024  # of two chunks, for a name that lies across their border


def has_images(name: str, reader: RowImages) -> bool:
    """Tell whether any row of a data file has an image.

    A file that is missing or broken has none. Its reader will say what is wrong with it.
    """
    image_columns = {reader.key, USUAL_COLUMN, SINGLE_COLUMN}
    message_columns = set(reader.message_columns)
    try:
        if not any(_may_have_images(path, image_columns, message_columns) for path in _files(name)):
            return False
        return any(reader.finds_images(row) for _, row in read_rows(name))
    except (InputError, OSError, ValueError, EOFError, zlib.error):
        return False


def _files(name: str) -> list[Path]:
    if is_on_the_hub(name):
        return hub_files(name).paths
    path = Path(name).expanduser()
    if path.is_dir():
        return [each for each in path.rglob("*") if _is_parquet(each) and each.is_file()]
    return [path] if path.is_file() else []  # A pipe could be read only once.


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _may_have_images(path: Path, image_columns: set[str], message_columns: set[str]) -> bool:
    if not _is_parquet(path):
        return _json_has_name(path, {*image_columns, *IMAGE_TYPES})
    try:
        return any(
            _is_under(leaf, image_columns)
            or (_is_under(leaf, message_columns) and _of_image(leaf))
            or leaf.path_in_schema.endswith(".bytes")  # under a name that the reader will refuse
            for leaf in _leaves_with_values(path)
        )
    except ValueError:  # In a folder, the reader passes over hidden and temporary files.
        return True


def _leaves_with_values(path: Path) -> Iterator[Any]:
    """Yield the metadata of each column chunk that has more than nulls and empty lists."""
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    types = [each.logical_type for each in metadata.schema]
    typed = [index for index, each in enumerate(types) if str(each) != "Null"]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for leaf in map(group.column, typed):
            if not (leaf.statistics and leaf.statistics.null_count == leaf.num_values):
                yield leaf


def _is_under(leaf: Any, columns: set[str]) -> bool:
    return any(f"{leaf.path_in_schema}.".startswith(f"{column}.") for column in columns)


def _of_image(leaf: Any) -> bool:
    """Tell whether a field of messages may belong to an image part."""
    fields = leaf.path_in_schema.split(".")
    if "content" in fields and fields[-1] == "type":
        known = leaf.statistics and leaf.statistics.has_min_max
        return not (known and leaf.statistics.min == leaf.statistics.max == "text")
    return any(name in fields for name in IMAGE_TYPES)


def _json_has_name(path: Path, names: set[str]) -> bool:
    """Tell whether a JSON file has a marker, or one of these strings except as an empty key."""
    spellings = {json.dumps(name, ensure_ascii=each) for name in names for each in (True, False)}
    alternatives = "|".join(map(re.escape, spellings))
    pattern = re.compile(rf"(?:{alternatives})(?!\s*:\s*(?:null|\[\s*\]))|{MARKER}".encode())
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        text = file.read(CHUNK_BYTES)
        if not json.detect_encoding(text).startswith("utf-8"):
            return True
        while not pattern.search(text):
            if not (chunk := file.read(CHUNK_BYTES)):
                return False
            text = text[-OVERLAP_BYTES:] + chunk
    return True
