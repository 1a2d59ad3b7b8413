"""Take a checksum of a user's code without running it, so that a resumed run can notice edits."""

import ast
import importlib.util
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def code_checksum(where: str | None) -> int:
    """Return a checksum of a file, and of the modules beside it that it imports, at any depth.

    `where` is a path, file://FILE or pkg://MODULE. The result does not depend on where the files
    lie, and is 0 if there are none.
    """
    if not where:
        return 0
    first, root = _locate(where)
    sources: dict[Path, bytes] = {}
    waiting = [first] if first else []
    while waiting:
        path = waiting.pop()
        if path in sources:
            continue
        with suppress(OSError, SyntaxError, ValueError):  # Loading the code reports these.
            sources[path] = path.read_bytes()
            if path.suffix == ".py":
                waiting += _imported_files(sources[path], path.parent, root)
    return zlib.crc32(b"".join(sorted(sources.values())))


def _locate(where: str) -> tuple[Path | None, Path | None]:
    """Return the file that `where` names, and any folder in which to look for its imports."""
    if not where.startswith("pkg://"):
        path = Path(where.removeprefix("file://")).expanduser().resolve()
        return path, path.parent
    parts = where.removeprefix("pkg://").replace("/", ".").split(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(parts[0]) or PathFinder.find_spec(
            parts[0], [str(Path.cwd())]
        )
    if not spec:
        return None, None
    top = next(iter(spec.submodule_search_locations or []), spec.origin or "")
    root = Path(top).resolve().parent
    is_library = root.name.endswith("-packages") or parts[0] == "hybrid3d"
    return _module_file(root, parts), None if is_library else root


def _module_file(folder: Path, parts: list[str]) -> Path | None:
    stem = folder.joinpath(*parts)
    return next(filter(Path.is_file, [stem / "__init__.py", Path(f"{stem}.py")]), None)


def _imported_files(source: bytes, folder: Path, root: Path | None) -> Iterator[Path]:
    """Yield the files under `root` that a module in `folder` imports, and its relative imports."""
    for node in ast.walk(ast.parse(source)):
        start = root
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            modules = [[*package, alias.name] for alias in node.names]
            if node.level:
                start = folder.joinpath(*[".."] * (node.level - 1)).resolve()
        else:
            continue
        for parts in modules:
            if not start or parts[0] == "hybrid3d":
                continue
            files = (_module_file(start, parts[: depth + 1]) for depth in range(len(parts)))
            yield from filter(None, files)
