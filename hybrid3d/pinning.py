"""Keeps a worker on the version of the user's code that its run started with.

The first worker reads the user's modules as it imports them, and then those that their functions
import later. Workers that start afterwards are given this snapshot, and import from it.
"""

import ast
import importlib.util
import linecache
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


class CodeChanged(BaseException):
    """A module that is not in the snapshot has been edited since the run began.

    It is no `Exception`, so that a user's `except Exception` cannot turn it into a score.
    """


class Snapshot(NamedTuple):
    sources: dict[Path, bytes]
    # This has the names that each of the user's folders on `sys.path` held at the start.
    folders: dict[Path, set[str]]
    taken_at: float  # in seconds since 1970


def module_files(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths at which the module of this dotted name could lie."""
    for folder in folders:
        base = folder.joinpath(*name.split("."))
        yield base / "__init__.py"
        yield base.with_name(f"{base.name}.py")


def _imported_files(path: Path, source: bytes, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the paths that any import statement of a file, even one in a function, could mean."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing the file reports this, if anything does so.
        return
    for node in ast.walk(tree):
        roots = folders
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            names = [prefix + alias.name for alias in node.names]
            if node.level:
                roots = path.parents[node.level - 1 : node.level]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] != "hybrid3d":
                for length in range(1, len(parts) + 1):
                    yield from module_files(".".join(parts[:length]), roots)


def with_imports(sources: dict[Path, bytes], folders: Sequence[Path]) -> dict[Path, bytes]:
    """Return these files, and those in `folders` that they import, directly or not."""
    found = dict(sources)
    pending = list(sources)
    missing: set[Path] = set()
    while pending:
        importer = pending.pop()
        for path in _imported_files(importer, found[importer], folders):
            if path in found or path in missing:
                continue
            try:
                found[path] = path.read_bytes()
                pending.append(path)
            except OSError:
                missing.add(path)
    return found


class _Loader(SourceFileLoader):
    """Runs a module from the text that it is given, and never from the file or its bytecode."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # Tracebacks then show these lines too. An entry without a time is never reloaded.
        lines = importlib.util.decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path
        return code


class Pins:
    """An import hook that takes the user's modules from a snapshot, or records one.

    The user's modules are those in the folders given to `add_folder`, in folders that the user's
    code adds to `sys.path` while it loads, and in the packages given to `add_package`.
    """

    def __init__(self, snapshot: Snapshot | None) -> None:
        self._is_recording = snapshot is None
        self._sources, self._folders, self._taken_at = snapshot or Snapshot({}, {}, time.time())
        self._first_path = set(sys.path)
        self._packages: set[str] = set()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def add_folder(self, folder: Path) -> None:
        if self._is_recording and folder not in self._folders:
            with suppress(OSError):
                self._folders[folder] = set(os.listdir(folder))

    def add_package(self, name: str) -> None:
        self._packages.add(name.partition(".")[0])

    def snapshot(self) -> Snapshot:
        """End the recording, once the user's code has loaded, and return what has been read."""
        if self._is_recording:
            self._add_new_path_entries()
            self._sources = with_imports(self._sources, list(self._folders))
            self._is_recording = False
        return Snapshot(self._sources, self._folders, self._taken_at)

    def has(self, path: Path) -> bool:
        return path in self._sources

    def spec_of(self, name: str, path: Path) -> ModuleSpec | None:
        """Return the spec that imports a file as it was at the start of the run."""
        if path not in self._sources:
            if not self._is_recording and path.stat().st_ctime > self._taken_at:
                raise CodeChanged(
                    f"{path} has changed since the run began, and is only now imported; start "
                    "the run again to go on with the new code"
                )
            self._sources[path] = path.read_bytes()
        loader = _Loader(name, path, self._sources[path])
        return importlib.util.spec_from_file_location(name, path, loader=loader)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "hybrid3d":
            return None
        if self._is_recording:
            self._add_new_path_entries()
        if (spec := PathFinder.find_spec(name, path)) is None:  # Its file may have been removed.
            kept = next(filter(self.has, module_files(name, self._folders)), None)
            return self.spec_of(name, kept) if kept and not kept.exists() else None
        if isinstance(spec.loader, SourceFileLoader):
            file = Path(os.path.abspath(spec.loader.path))
            if self._is_users(name, file):
                return self.spec_of(name, file)
        return spec

    def _add_new_path_entries(self) -> None:
        for entry in set(sys.path) - self._first_path:
            self._first_path.add(entry)
            folder = Path(os.path.abspath(entry))
            if not any(part.endswith("-packages") for part in folder.parts):
                self.add_folder(folder)

    def _is_users(self, name: str, file: Path) -> bool:
        """Tell whether a module is the user's. One that the run has generated does not count."""
        if self.has(file) or name.partition(".")[0] in self._packages:
            return True
        return any(
            file in module_files(name, [folder]) and file.relative_to(folder).parts[0] in names
            for folder, names in self._folders.items()
        )
