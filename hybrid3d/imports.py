"""Load a user's function or class from a file or a module."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from hybrid3d.errors import InputError
from hybrid3d.pinning import Pins, Snapshot

_pins: Pins | None = None  # Only workers have them.


def pin_code(snapshot: Snapshot | None) -> Pins:
    """Import the user's code from `snapshot` from now on. Without one, begin to record it."""
    global _pins
    _pins = Pins(snapshot)
    return _pins


class _LibraryFinder:
    """An import hook that keeps a user's file from shadowing a library of the same name."""

    specs: ClassVar[dict[str, ModuleSpec]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return cls.specs.get(name)


def _find_library(name: str) -> ModuleSpec | None:
    """Return the import spec of a top-level module, or None if there is no such module.

    A namespace package (a folder without `__init__.py`) counts only if it is in site-packages or
    dist-packages.
    """
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec and spec.origin is None:
        folders = spec.submodule_search_locations or ()
        return spec if any(Path(f).parent.name.endswith("-packages") for f in folders) else None
    return spec


def _make_importable(folder: Path) -> None:
    """Make a folder's modules importable, except those that would shadow an installed library.

    Appending the folder to `sys.path` would not be enough: its modules would still win over
    namespace packages and editable installs, and PYTHONPATH may have put the folder first.
    """
    before = sys.path[:]
    sys.path[:] = [entry for entry in before if Path(entry).resolve() != folder]
    is_listed = sys.path != before
    try:
        for _, name, is_package in pkgutil.iter_modules([str(folder)]):
            # A package on the path is a library too, such as a patched checkout.
            if name in sys.modules or (is_listed and is_package):
                continue
            if spec := _find_library(name):
                _LibraryFinder.specs[name] = spec
    finally:
        sys.path[:] = before if is_listed else [*before, str(folder)]
    if _LibraryFinder not in sys.meta_path:
        sys.meta_path.insert(0, _LibraryFinder)
    if _pins:
        _pins.add_folder(folder)


def _belongs_to_another(name: str, path: Path) -> bool:
    """Tell whether importing `name` gives a module other than the file at `path`."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif spec := _find_library(name):
        origin = spec.origin
    else:
        return False
    return origin is None or Path(origin).resolve() != path


def _import_file(path: Path) -> ModuleType:
    """Import a file so that its siblings can be imported and its functions can be pickled."""
    if not (path.is_file() or (_pins and _pins.has(path))):
        raise FileNotFoundError(f"{path} is not a Python file")
    _make_importable(path.parent)
    _make_importable(Path.cwd())
    name = path.stem
    while _belongs_to_another(name, path):  # A user's math.py must not replace the library.
        name = f"user_{name}"
    if name in sys.modules:
        return sys.modules[name]
    if _pins and path.suffix == ".py":
        spec = _pins.spec_of(name, path)
    else:
        spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise FileNotFoundError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_module(where: str, key: str) -> ModuleType:
    """Import `where`, which is a path, file://FILE or pkg://MODULE.

    Errors name `key`, the config key that gave the location.
    """
    try:
        if where.startswith("pkg://"):
            _make_importable(Path.cwd())
            name = where.removeprefix("pkg://").replace("/", ".")
            if _pins:
                _pins.add_package(name)
            return importlib.import_module(name)
        return _import_file(Path(where.removeprefix("file://")).expanduser().resolve())
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == "verl":
            cause += "; hybrid3d.rewards.compute_score has the built-in scorers"
        raise InputError(f"{key}: cannot load {where}: {cause}") from error


def load_function(where: str, name: str, key: str) -> Callable[..., Any]:
    """Load the function `name` from `where`, as `load_module` finds it."""
    module = load_module(where, key)
    function = getattr(module, name, None)
    if not callable(function):
        others = [other for other, value in vars(module).items() if callable(value)]
        close = get_close_matches(name, others, 1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InputError(f"{key}: {where} has no function or class {name!r}{hint}")
    return function


def load_class(name: str, beside: Path, key: str) -> Callable[..., Any]:
    """Load `module.Class` or `file.py:Class`. The module may also lie in the folder `beside`."""
    _make_importable(beside.resolve())
    if ":" not in name and "." not in name:
        raise InputError(f"{key}: {name!r} must be module.Class or file.py:Class")
    return choose({}, name, key)


def binding_problem(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str | None:
    """Return why the function cannot be called with these arguments, or None if it can."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # a compiled function may have no signature
        pass
    return None


def choose(table: Mapping[str, Callable[..., Any]], name: str, key: str) -> Callable[..., Any]:
    """Look `name` up in `table`, or else load it as `module.function` or `file.py:function`."""
    if name in table:
        return table[name]
    where, _, function = name.rpartition(":" if ":" in name else ".")
    if not where:
        raise InputError(f"{key}: {name!r} is not one of {', '.join(table)}, nor an import path")
    return load_function(where if where.endswith(".py") else f"pkg://{where}", function, key)
