"""Read the rows of a parquet, JSON Lines or JSON file. Files need not share column types."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hybrid3d.config.environments import FILE_PREFIX
from hybrid3d.config.hub_names import is_on_the_hub
from hybrid3d.data import builtin
from hybrid3d.data.hub import hub_files
from hybrid3d.data.json_files import json_rows
from hybrid3d.data.limits import MAX_ROW_SIZE, check_limits
from hybrid3d.errors import InputError

Row = tuple[str, dict[str, Any]]  # where it stands, for messages, and its columns
Rows = Iterator[tuple[str, Any]]  # not yet checked
Generated = Mapping[str, Callable[[], Iterable[dict[str, Any]]]]  # by a name that stands for a file
NOTHING_GENERATED: Generated = {}

PARQUET_BATCH = 2**31 // MAX_ROW_SIZE  # Arrow cannot read over 2 GiB of a nested column at once
SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def read_rows(name: str, generated: Generated = NOTHING_GENERATED) -> Iterator[Row]:
    """Yield the rows of a file, a folder of parquet parts, a named data set or an environment."""
    path = Path(name).expanduser()
    try:
        if name in builtin.SPLITS:
            rows = _numbered(name, builtin.SPLITS[name]())
        elif name in generated:
            rows = _numbered(name, generated[name]())
        elif name.startswith(FILE_PREFIX):
            raise InputError(f"{name}: the environments have {', '.join(generated) or 'no rows'}")
        elif is_on_the_hub(name):
            rows = _hub(name)
        elif path.is_dir():
            rows = _parquet_folder(name, path)
        elif _suffix(path) == ".parquet":
            rows = _numbered(name, _parquet(name, path))
        elif _suffix(path) in (".json", ".jsonl", ".ndjson"):
            rows = json_rows(name, path)
        elif not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w-][\w.-]*", name):
            raise InputError(
                f"{name}: there is no such .parquet, .jsonl or .json file, or folder; a data set "
                f"on the Hugging Face Hub would be hf://datasets/{name}"
            )
        else:
            raise InputError(
                f"{name}: expected a .parquet, .jsonl or .json file, or a folder of .parquet files"
            )
        for where, row in rows:
            if not isinstance(row, dict):
                raise InputError(f"{where}: expected an object with named columns")
            check_limits(where, row)
            yield where, row
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def is_parquet(name: str) -> bool:
    """Tell whether `read_rows` reads this name as parquet."""
    path = hub_files(name).paths[0] if is_on_the_hub(name) else Path(name).expanduser()
    return path.is_dir() or _suffix(path) == ".parquet"


def folder_of(name: str) -> Path | None:
    """Return the folder of a data file on a disk, where its rows' relative paths may start."""
    if is_on_the_hub(name) or not (path := Path(name).expanduser()).exists():
        return None
    return path if path.is_dir() else path.parent


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _numbered(name: str, rows: Iterable[Any]) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _hub(name: str) -> Rows:
    """Yield the rows of a data set on the Hub, whose name is their default `data_source`."""
    repository, paths = hub_files(name)
    for path in sorted(paths, key=_natural_order):
        own_name = f"{name}, {path.name}"
        if _suffix(path) == ".parquet":
            rows = _numbered(own_name, _parquet(own_name, path))
        else:
            rows = json_rows(own_name, path)
        for where, row in rows:
            yield where, {"data_source": repository} | row if isinstance(row, dict) else row


def _parquet(name: str, path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            # Without these options, Arrow holds whole row groups, with all their images.
            parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            # This option makes the conversion five times slower, even where there is no map.
            maps = "strict" if any("map<" in str(x) for x in parquet.schema_arrow.types) else None
            for batch in parquet.iter_batches(PARQUET_BATCH, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts=maps)
    except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def _parquet_folder(name: str, folder: Path) -> Rows:
    """Yield the rows of all parquet files under a folder, in the natural order of their names.

    As in Hive partitioning, a subfolder named `column=value` gives its rows that column.
    """
    from pyarrow import dataset

    found = (path.relative_to(folder) for path in folder.rglob("*") if _suffix(path) == ".parquet")
    parts = [
        part
        for part in sorted(found, key=_natural_order)
        if not (folder / part).is_dir() and not any(x.startswith((".", "_")) for x in part.parts)
    ]
    if not parts:
        raise InputError(f"{name}: the folder has no .parquet files")
    by_split = {tuple(SPLIT.findall(str(part).lower())): part for part in parts}
    if len(by_split) > 1:
        first, second, *_ = by_split.values()
        raise InputError(
            f"{name}: {first} and {second} seem to be of different splits; list the files to use"
        )
    paths = [str(folder / part) for part in parts]
    hive = dataset.dataset(paths, partitioning="hive", partition_base_dir=str(folder))
    for part, fragment in zip(parts, hive.get_fragments(), strict=True):
        columns = dataset.get_partition_keys(fragment.partition_expression)
        own_name = str(Path(name, part))
        yield from _numbered(own_name, (columns | row for row in _parquet(own_name, folder / part)))


def _natural_order(path: Path) -> str:
    """Make a sort key under which part-2 comes before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
