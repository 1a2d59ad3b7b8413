"""Finding a user's function, from a file or a module."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hybrid3d.errors import InputError


def _import_file(path: Path) -> ModuleType:
    """Import a file as running it would: its siblings are importable, its functions picklable."""
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names  # say, a math.py
    spec = importlib.util.spec_from_file_location("user_" * taken + path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"{path} is not a Python file")
    sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(where: str, name: str, key: str) -> Callable[..., Any]:
    """`where` is a file, file://FILE or pkg://MODULE; `key` is the config key that gave it."""
    try:
        if where.startswith("pkg://"):
            module = importlib.import_module(where.removeprefix("pkg://").replace("/", "."))
        else:
            module = _import_file(Path(where.removeprefix("file://")).expanduser().resolve())
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == "verl":
            cause += "; hybrid3d.rewards.compute_score has the built-in scorers"
        raise InputError(f"{key}: cannot load {where}: {cause}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{key}: {where} has no function {name!r}")
    return function


def choose(table: Mapping[str, Callable[..., Any]], name: str, key: str) -> Callable[..., Any]:
    """An entry of `table`, or the user's own: `module.function` or `file.py:function`."""
    if name in table:
        return table[name]
    where, _, function = name.rpartition(":" if ":" in name else ".")
    if not where:
        raise InputError(f"{key}: {name!r} is not one of {', '.join(table)}, nor an import path")
    return load_function(where if where.endswith(".py") else f"pkg://{where}", function, key)
