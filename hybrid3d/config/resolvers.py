"""A config may call these of OmegaConf's resolvers. None of them imports or runs other code."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from hybrid3d.config.limits import shorten
from hybrid3d.config.overrides import MalformedValue, check_digits, parse_value
from hybrid3d.config.yaml_file import parse_yaml
from hybrid3d.errors import InputError

NOT_SET: Any = object()
COERCED_TYPES = "bool", "float", "int", "str"  # OmegaConf would import any other name.

Argument = Callable[[], Any]  # Calling it evaluates the argument.


class Scope(Protocol):
    """A reference sees the config and the environment through this. What is absent is `NOT_SET`."""

    def look_up(self, name: str, or_default: bool = False) -> Any: ...

    def names_in(self, section: str) -> list[Any]: ...

    def environment(self, variable: str) -> Any: ...

    def resolve(self, value: Any) -> Any: ...


def call_resolver(name: str, arguments: list[Argument], scope: Scope) -> Any:
    if name not in RESOLVERS:
        raise MalformedValue(
            f"the resolver {shorten(name)} is not supported; {', '.join(RESOLVERS)} are"
        )
    resolver = RESOLVERS[name]
    try:
        inspect.signature(resolver).bind(scope, *arguments)
    except TypeError:
        raise MalformedValue(f"{name} does not take {len(arguments)} arguments") from None
    return resolver(scope, *arguments)


def _env(scope: Scope, variable: Argument, default: Argument | None = None) -> Any:
    name = str(variable())
    value = scope.environment(name)
    if value is not NOT_SET:
        return value
    if default is None:
        raise MalformedValue(f"the environment variable {shorten(name)} is not set")
    return default()


def _select(scope: Scope, key: Argument, default: Argument | None = None) -> Any:
    value = scope.look_up(str(key()), or_default=True)
    if value is not NOT_SET:
        return value
    return default() if default else None


def _decode(scope: Scope, argument: Argument) -> Any:
    value = argument()
    if not isinstance(value, str):
        return value
    return scope.resolve(parse_value(value))


def _create(scope: Scope, argument: Argument) -> Any:
    value = argument()
    if isinstance(value, str):
        try:
            data = parse_yaml(value.encode(errors="surrogateescape"), "oc.create")
        except InputError:  # Its message may quote a secret that is not yet known as one.
            data = None
        value = scope.resolve(data)
    if not isinstance(value, dict | list):
        raise MalformedValue("oc.create takes a list or a dict, or one in YAML within the limits")
    return value


def _coerce(_: Scope, kind: Argument, argument: Argument) -> Any:
    from omegaconf import ValidationError
    from omegaconf.resolvers import oc

    name = kind()
    if name not in COERCED_TYPES:
        raise MalformedValue(f"oc.coerce converts only to {', '.join(COERCED_TYPES)}")
    value = argument()
    if name != "str":
        check_digits(str(value))
    try:
        return oc.coerce(name, value)
    except (ValidationError, OverflowError):
        raise MalformedValue(f"oc.coerce cannot convert its value to {name}") from None


def _dict_keys(scope: Scope, section: Argument) -> list[Any]:
    return scope.names_in(str(section()))


def _dict_values(scope: Scope, section: Argument) -> list[Any]:
    key = str(section())
    values = [scope.look_up(f"{key}.{name}") for name in scope.names_in(key)]
    if any(value is NOT_SET for value in values):
        raise MalformedValue(f"oc.dict.values cannot refer to every name in {shorten(key)}")
    return values


RESOLVERS: dict[str, Callable[..., Any]] = {
    "oc.env": _env,
    "oc.select": _select,
    "oc.decode": _decode,
    "oc.create": _create,
    "oc.coerce": _coerce,
    "oc.dict.keys": _dict_keys,
    "oc.dict.values": _dict_values,
}
