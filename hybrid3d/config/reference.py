"""Prints the table of keys for docs/config.md: `python -m hybrid3d.config.reference`."""

import json
from itertools import groupby
from typing import Any, Literal, get_args, get_origin

from hybrid3d.config.defaults import DERIVED_DEFAULTS, is_auto
from hybrid3d.config.keys import KEYS


def _default(key: str) -> str:
    if (rule := DERIVED_DEFAULTS.get(key)) is None:
        return f"`{json.dumps(KEYS[key].default)}`" + ", or auto" * is_auto(key)
    return f"as `{rule.removeprefix('@')}`" if isinstance(rule, str) else rule[0]


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [f"`{choice}`" for choice in get_args(kind) if not choice.endswith("+")]
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def _limit(key: str) -> str:
    limits = [each.le for each in KEYS[key].metadata if hasattr(each, "le")]
    return f"{limits[0]:,}" if limits else ""


def _section(key: str) -> str:
    parts = key.split(".")
    return ".".join(parts[: 2 if parts[0] == "actor_rollout_ref" and len(parts) > 2 else 1])


def reference() -> str:
    """Return a Markdown table of the keys of each section of the schema."""
    lines = []
    for section, keys in groupby(KEYS, _section):
        lines += [
            f"### `{section}`",
            "",
            "| key | default | at most | meaning |",
            "|---|---|---|---|",
        ]
        for key in keys:
            choices = _choices(KEYS[key].annotation)
            meaning = KEYS[key].description + f" One of {', '.join(choices)}." * (len(choices) > 1)
            name = key.removeprefix(f"{section}.")
            lines.append(f"| `{name}` | {_default(key)} | {_limit(key)} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
