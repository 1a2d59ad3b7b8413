"""Reads a model's config.json without importing transformers, and checks the values taken."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise an `InputError` that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with these values, merging objects key by key.

    In a multimodal model's config, a key that the top level lacks goes to the text model.
    """
    result = dict(config)
    for name, value in overrides.items():
        if name not in config and isinstance(config.get("text_config"), dict):
            name, value = "text_config", {name: value}
        merges = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = overridden(result[name], value) if merges else value
    return result


@dataclass(frozen=True)
class HFConfig:
    """Holds the settings of a Hugging Face config.json, and the name by which errors call it."""

    values: dict[str, Any]
    source: str

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def with_defaults(self, defaults: dict[str, Any]) -> "HFConfig":
        """Return a copy in which the keys that the file leaves out have these values."""
        return HFConfig(defaults | self.values, self.source)

    def with_values(self, **values: Any) -> "HFConfig":
        """Return a copy in which these keys have these values."""
        return HFConfig(self.values | values, self.source)

    def without(self, name: str) -> "HFConfig":
        """Return a copy that lacks one key, for a setting that the family ignores."""
        return HFConfig({k: v for k, v in self.values.items() if k != name}, self.source)

    def size(self, name: str, default: int | None = None) -> int:
        """Return a setting that must be a positive integer, or `default` if it is unset or 0."""
        value = self.get(name) or default
        if not isinstance(value, int) or value < 1:
            raise self.error(f"{name} must be a positive integer (got {value!r})")
        return value

    def refuse_other_values(self, supported_values: dict[str, Any]) -> None:
        """Raise an `InputError` if any of these keys is set to another value than the one given."""
        for name, supported in supported_values.items():
            value = self.get(name, supported)
            unset = value is None and supported is not True  # the libraries read null as false
            if value != supported and not unset:
                raise self.error(f"{name}={value!r:.200} is not supported")

    def error(self, problem: str) -> InputError:
        """Return an error that names the config's file before the problem."""
        return InputError(f"{self.source}: {problem}")
