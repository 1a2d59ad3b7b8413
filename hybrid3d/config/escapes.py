r"""Text that holds `${` stays text if it is written as `\${`, or stands in a chat template."""

import re
from typing import Any

from hybrid3d.config.overrides import INTERPOLATION_OPENING

_MARK = "\0"  # A pair of these encloses a reference that `escape` is to keep.


def escape(value: Any, key: str = "") -> Any:
    """Escape each `${` in nested data, so that it is read as literal text."""
    if isinstance(value, dict):
        return {name: escape(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item, key) for item in value]
    if not isinstance(value, str) or is_template(key, value):
        return value
    return INTERPOLATION_OPENING.sub(r"\1\1\\${", value)


def unescape(text: str, before_reference: bool) -> str:
    r"""Undo OmegaConf's escapes in literal text: `\${` is `${`, and `\\` before a `${` is `\`."""
    text = INTERPOLATION_OPENING.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", text)
    if not before_reference:
        return text
    trailing = len(text) - len(text.rstrip("\\"))
    return text[: len(text) - trailing // 2]


def is_template(key: str, text: str) -> bool:
    """Return whether this is a chat template's own text, in which `${` has no special meaning."""
    return key.endswith("chat_template") and not re.fullmatch(r"\$\{[\w. ][^%]*\}", text)


def protect(reference: str) -> str:
    """Hide a `${...}` from `escape`, until `restore` brings it back."""
    return _MARK + reference.encode().hex() + _MARK


def restore(value: Any) -> Any:
    """Turn each protected reference in nested data back into a `${...}`."""
    if isinstance(value, dict):
        return {name: restore(item) for name, item in value.items()}
    if isinstance(value, list):
        return [restore(item) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(rf"(\\*){_MARK}([0-9a-f]+){_MARK}", _restored, value)


def _restored(found: re.Match[str]) -> str:
    backslashes = found[1]  # They are doubled, so that they do not escape the reference.
    return backslashes + backslashes + bytes.fromhex(found[2]).decode()
