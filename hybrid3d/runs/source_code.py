"""Take a checksum of a user's code without running it, so that a resumed run can notice edits."""

import importlib.util
import zlib
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from hybrid3d.pinning import module_files, with_imports


def code_checksum(where: str | None) -> int:
    """Return a checksum of a file, and of the user's modules that it imports, at any depth.

    Those lie beside it or in the current folder. `where` is a path, file://FILE or pkg://MODULE.
    The result does not depend on where the files lie, and is 0 if there are none.
    """
    if not where:
        return 0
    first, root = _locate(where)
    if not first:
        return 0
    try:
        sources = {first: first.read_bytes()}
    except OSError:  # Loading the code reports this.
        return 0
    if first.suffix == ".py":
        sources = with_imports(sources, [root, Path.cwd()] if root else [])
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
    found = filter(Path.is_file, module_files(".".join(parts), [root]))
    return next(found, None), None if is_library else root
