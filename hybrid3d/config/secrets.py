"""Finds the secrets in a config and in the files of tools, so that they can be masked."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hybrid3d.config.interpolation import Resolved, interpolate, with_references
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, parents
from hybrid3d.config.overrides import MalformedValue, split_interpolations
from hybrid3d.errors import InputError
from hybrid3d.masking import (
    add_credentials,
    add_environment_secrets,
    add_secret,
    embedded_credentials,
    environment_reference,
    is_credential,
)


def is_free_form(key: str) -> bool:
    """Tell whether a key holds arguments for other code, whose names hybrid3d does not choose."""
    if re.fullmatch(r"reward\.functions\.[^.]+\.(path|name|weight)", key):
        return False
    return key not in KEYS or f"{key}." in OPEN_SECTIONS


def find_secrets(
    resolved: Mapping[str, Resolved], given: Mapping[str, Any], spelt: Mapping[str, str]
) -> dict[str, Any]:
    """Have a config's secrets masked from now on, and return what `Config.references` holds.

    All that a reward is given from the environment counts as a secret. Elsewhere a variable does
    only if its name, its key's name or its value says so, since a run's record needs its paths
    and sizes.
    """
    add_environment_secrets()
    variables = set()
    for key, setting in resolved.items():
        variables |= {name for name in setting.variables if _is_secret(name, key, setting.value)}
    for name in variables:
        add_secret(os.environ[name], environment_reference(name))
    references = {}
    for key, setting in resolved.items():
        if variables.intersection(setting.variables):
            references[key] = with_references(key, given, spelt)
            _add_decoded_values(setting)
        elif any(section in references for section in parents(key)):  # It adds to a decoded dict.
            references[key] = with_references(key, given, spelt)
        add_credentials(setting.value, key.rpartition(".")[2] if is_free_form(key) else "")
    return references


def _is_secret(variable: str, key: str, value: Any) -> bool:
    text = os.environ[variable]
    if is_credential(variable, text) or embedded_credentials(text):
        return True
    if not is_free_form(key):
        return False
    return key.startswith("reward.") or is_credential(key.rpartition(".")[2], value)


def _add_decoded_values(setting: Resolved) -> None:
    """Add the items of a list or a dict that `oc.decode` has made of a variable."""
    for name in setting.variables:
        for text in _texts(setting.value):
            if text in os.environ[name]:
                add_secret(text, environment_reference(name))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def with_environment(data: Any, where: str) -> Any:
    """Resolve each `${oc.env:...}` in what a file of tools holds, and have its secrets masked.

    Any other `${...}` stays as it is, because it may be meant for a shell or a template.
    """
    add_environment_secrets()
    resolved = _resolve_variables(data, where)
    add_credentials(resolved)
    return resolved


def _resolve_variables(data: Any, where: str) -> Any:
    if isinstance(data, dict):
        return {name: _resolve_variables(item, where) for name, item in data.items()}
    if isinstance(data, list):
        return [_resolve_variables(item, where) for item in data]
    if not (isinstance(data, str) and "${oc.env:" in data):
        return data
    try:
        pieces = split_interpolations(data)
    except MalformedValue as error:
        raise InputError(f"{where}: {error}") from None
    values = [_resolve_piece(piece, where) for piece in pieces if piece]
    return values[0] if len(values) == 1 else "".join(map(str, values))


def _resolve_piece(piece: str, where: str) -> Any:
    if not re.match(r"\$\{oc\.(env|decode):", piece):
        return piece
    setting = interpolate({where: piece}, {where: where})[where]
    for name in setting.variables:
        add_secret(os.environ[name], environment_reference(name))
    _add_decoded_values(setting)
    return setting.value
