"""Reading the rows of a parquet, JSON Lines or JSON file, each with its own column types."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid3d.data import sums
from hybrid3d.errors import InputError

Row = tuple[str, dict[str, Any]]  # where it stands, for messages, and its columns


def read_rows(name: str) -> Iterator[Row]:
    path = Path(name).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if name in sums.SPLITS:
            rows = _numbered(sums.rows(name))
        elif suffix == ".parquet":
            rows = _numbered(_parquet(path))
        elif suffix in (".json", ".jsonl", ".ndjson"):
            rows = _json(path)
        else:
            raise InputError(f"{name}: expected a .parquet, .jsonl or .json file")
        for place, row in rows:
            if not isinstance(row, dict):
                raise InputError(f"{name}, {place}: expected an object with named columns")
            yield f"{name}, {place}", row
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def _numbered(rows: Any) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        for batch in ParquetFile(file).iter_batches():
            yield from batch.to_pylist()


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """One array, or values one after another, usually a line each."""
    data = path.read_bytes()
    data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding}; save the file as UTF-8") from None
    decoder, line, done = json.JSONDecoder(), 1, 0
    while (start := _skip_space(text, done)) < len(text):
        line += text.count("\n", done, start)
        try:
            value, done = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"the row that starts on line {line} is not JSON: {error}") from None
        yield from _numbered(value) if isinstance(value, list) else [(f"line {line}", value)]
        line += text.count("\n", start, done)


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
        position += 1  # a BOM stands in the middle of files that were joined
    return position
