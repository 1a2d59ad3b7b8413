"""Reads the JSON file that lists MCP servers under `mcpServers`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from hybrid3d.config.secrets import with_environment
from hybrid3d.errors import InputError
from hybrid3d.pinning import module_files, with_imports

SCRIPT_SUFFIXES = ".py", ".js", ".mjs", ".cjs", ".ts", ".sh"


class Entry(BaseModel, extra="forbid"):
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False

    def read_code(self) -> dict[Path, bytes]:
        """Return the scripts that the command names, and what they import from beside them."""
        cwd = Path(self.cwd or ".").absolute()
        words = [self.command or "", *self.args]
        paths = [cwd / word for word in words if word.endswith(SCRIPT_SUFFIXES)]
        if "-m" in words[:-1] and (module := words[words.index("-m") + 1]).strip("."):
            paths += [*module_files(module, [cwd]), *module_files(f"{module}.__main__", [cwd])]
        scripts = {}
        for path in paths:
            with suppress(OSError):
                scripts[path] = path.read_bytes()
        return with_imports(scripts, [cwd, *(path.parent for path in scripts)])


class _File(BaseModel):
    mcpServers: dict[str, Entry]


def read_entries(path: str) -> dict[str, Entry]:
    """Return the servers that are not disabled, and have their secrets masked from now on."""
    try:
        entries = _File.model_validate(json.loads(Path(path).expanduser().read_bytes())).mcpServers
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    for name, entry in entries.items():
        if bool(entry.command) == bool(entry.url):
            raise InputError(f"{path}: the server {name!r} needs either a command or a url")
    return {
        name: _with_environment(entry, f"{path}: {name}")
        for name, entry in entries.items()
        if not entry.disabled
    }


def _with_environment(entry: Entry, where: str) -> Entry:
    try:
        return Entry.model_validate(with_environment(entry.model_dump(), where))
    except ValidationError:
        raise InputError(
            f"{where}: each ${{...}} must give text; put its default in quotes"
        ) from None
