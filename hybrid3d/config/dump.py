"""Writes a config as YAML or as plain data, without its secrets."""

import json
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

import yaml

from hybrid3d.config.defaults import DERIVED_DEFAULTS, is_left_out
from hybrid3d.config.escapes import escape
from hybrid3d.config.keys import KEYS, full
from hybrid3d.config.schema import Config
from hybrid3d.config.secrets import is_free_form
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.masking import (
    HIDDEN,
    environment_reference,
    is_credential,
    mask,
    mask_data,
    secret_variables,
    without_credentials,
)

Tree = dict[str, Any]


def dump_config(config: Config) -> str:
    """Return the config as YAML that holds no secret.

    A secret from the environment is written as its reference, and a literal one as `???`, which
    must be overridden when the YAML is loaded.
    """
    return _as_yaml(config_for_loggers(config), config)


def dump_config_with_literals(config: Config) -> str:
    """Return YAML that loads as this config, and so has any secret that was given literally."""
    return _as_yaml(_with_references(config), config)


def config_for_loggers(config: Config) -> Tree:
    """Return the config as nested data, with its secrets replaced as `dump_config` does it."""
    tree = _with_references(config)
    for key, section, name in _settings(tree):
        section[name] = without_credentials(section[name], name if is_free_form(key) else "")
    for key in tree.keys() - Config.model_fields.keys():
        tree[key] = without_credentials(tree[key], key.rpartition(".")[2])
    return mask_data(tree)


def arguments_for_loggers(arguments: Sequence[str]) -> list[str]:
    """Return a command line's arguments without their secrets, however short those are."""
    return [mask(_without_credential(argument)) for argument in arguments]


def _without_credential(argument: str) -> str:
    written, _, value = argument.partition("=")
    key = canonical(written.lstrip("+"))
    names = re.findall(r"([\w-]+)['\"]?\s*:", value)
    if key not in KEYS:
        names.append(key.rpartition(".")[2])
    if any(is_credential(name, value) for name in names):
        return f"{written}={HIDDEN}"
    return argument


def _as_yaml(tree: Tree, config: Config) -> str:
    """Write derived defaults as comments, so that they follow later edits of other keys."""
    comments = ["\n# Left out, and so derived:"]
    for key in [*DERIVED_DEFAULTS, full("@model.dtype")]:
        if is_left_out(config, key):
            *sections, name = key.split(".")
            value = reduce(getitem, sections, tree).pop(name)
            comments.append(mask(f"# {key}: {json.dumps(value)}"))
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True) + "\n".join(comments) + "\n"


def _settings(tree: Tree) -> Iterator[tuple[str, Tree, str]]:
    """Yield each key of the schema, the section of the tree that holds it, and its name there."""
    for key in KEYS:
        *sections, name = key.split(".")
        yield key, reduce(getitem, sections, tree), name


def _with_references(config: Config) -> Tree:
    tree = escape(config.model_dump(mode="json"))
    # A shell may have put a variable's value on the command line.
    variables = {value: name for name, value in secret_variables().items() if mask(value) != value}
    for key, section, name in _settings(tree):
        if is_free_form(key):
            section[name] = _naming_variables(section[name], variables)
    for key, reference in config.references.items():
        _put(tree, key, deepcopy(reference))
    return tree


def _naming_variables(value: Any, variables: dict[str, str]) -> Any:
    """Replace the values of these variables by references, in nested data that is escaped."""
    if isinstance(value, dict):
        return {name: _naming_variables(item, variables) for name, item in value.items()}
    if isinstance(value, list):
        return [_naming_variables(item, variables) for item in value]
    if isinstance(value, str):
        for secret in sorted(variables, key=len, reverse=True):
            value = value.replace(secret, environment_reference(variables[secret]))
    return value


def _put(tree: Tree, key: str, value: Any) -> None:
    *sections, name = key.replace(".override_config.model_config.", ".override_config.").split(".")
    section = tree
    for each in sections:
        section = section[each]
        if not isinstance(section, dict):  # A reference stands for this whole section.
            tree[key] = value
            return
    section[name] = value
