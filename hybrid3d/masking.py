"""Keeps the secrets that this process knows of, and masks them in text and in nested data."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "???"  # It replaces a literal secret. A config that has it asks for the value again.

CREDENTIAL_NAME = re.compile(
    r"(^|_)(key|api_?keys?|token|secret|password|passwd|passphrase|authorization|auth|cookie"
    r"|credentials?|secret_key_\w+|(access|auth|api)token)(_?\d+)?$"
)
# These name a token of a vocabulary, or count such tokens.
VOCABULARY_NAME = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|special|think|answer|max|min|num|per)"
    r"_(\w+_)?token$"
)
COLUMN_NAME = re.compile(r"[a-z]+([_.][a-z]+)*")
URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
NAMED_VALUE = re.compile(r"(?:[?&;]|--)([\w-]+)=([^\s&#;]+)")  # in a URL's query, or a flag
URL_AFTER_HOST = re.compile(r"://[^\s/?]*([/?]\S*)")
RANDOM_WORD = re.compile(r"(?=[\w%-]*\d)[\w%-]{16,}")  # such as the key in a webhook's path
AUTHORIZATION = re.compile(r"(?:bearer|basic|token)\s+(\S+)", re.IGNORECASE)

# This maps each spelling of a secret to what is written in its place, the longest first.
# It is replaced and never changed, because other threads read it.
_replacements: dict[str, str] = {}


def environment_reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")


def is_credential(name: str, value: Any) -> bool:
    """Tell whether a value is a secret, judging by the name that it stands under."""
    name = _snake_case(name)
    if not CREDENTIAL_NAME.search(name) or VOCABULARY_NAME.search(name):
        return False
    if value is None or value == "" or isinstance(value, bool):
        return False
    may_name_a_column = name.endswith("key") and not re.search("api|access|secret|private", name)
    return not (may_name_a_column and COLUMN_NAME.fullmatch(str(value)))


def embedded_credentials(text: str) -> list[str]:
    """Return the passwords and keys in the URLs and command-line flags of a text."""
    named = [value for name, value in NAMED_VALUE.findall(text) if is_credential(name, value)]
    return URL_PASSWORD.findall(text) + named


def _is_distinctive(text: str) -> bool:
    """Tell whether a text is unlikely to occur by chance, as `1`, `true` and `EMPTY` would."""
    if len(text) >= 8:
        return True
    return len(text) >= 6 and not text.isalpha() and not text.isdigit()


def _spellings(secret: str) -> Iterator[str]:
    """Yield the forms in which an error or a reply may quote a secret, or a secret part of it."""
    parts = [secret, *secret.splitlines(), *embedded_credentials(secret)]
    for rest in URL_AFTER_HOST.findall(secret):  # HTTP clients' errors quote it without the host.
        parts += RANDOM_WORD.findall(rest)
    if found := AUTHORIZATION.fullmatch(secret.strip()):
        parts.append(found[1])
    for part in filter(_is_distinctive, map(str.strip, parts)):
        yield part
        yield repr(part)[1:-1]
        yield json.dumps(part)[1:-1]
        yield quote(part, errors="replace")
        yield quote_plus(part, errors="replace")
        yield unquote(part)


def add_secret(secret: str, replacement: str = HIDDEN) -> None:
    """Have `mask` replace a secret from now on, unless it is too short to be told from a word."""
    spellings = dict.fromkeys(_spellings(secret), replacement)
    if replacement == HIDDEN:  # A reference that is known already says more.
        spellings = {text: HIDDEN for text in spellings if text not in _replacements}
    add_replacements(spellings)


def add_replacements(replacements: Mapping[str, str]) -> None:
    """Take over what `known_replacements` has returned in another process."""
    global _replacements
    merged = _replacements | dict(replacements)
    _replacements = dict(sorted(merged.items(), key=lambda item: -len(item[0])))


def known_replacements() -> dict[str, str]:
    return _replacements


def secret_variables() -> dict[str, str]:
    """Return the environment variables whose names say that they hold a secret."""
    return {name: value for name, value in os.environ.items() if is_credential(name, value)}


def add_environment_secrets() -> None:
    """Add the secrets that rewards, tools and loggers may read from the environment themselves."""
    for name, value in os.environ.items():
        for credential in embedded_credentials(value):
            add_secret(credential)
        if is_credential(name, value):
            add_secret(value, environment_reference(name))


def add_credentials(data: Any, name: str = "") -> None:
    """Add the secrets in nested data: values under names such as `api_key`, and those in URLs."""
    for text in _credentials(data, name):
        add_secret(text)


def _credentials(data: Any, name: str) -> Iterator[str]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from _credentials(value, str(key))
    elif isinstance(data, list | tuple):
        for previous, item in pairwise([None, *data]):
            is_flag = re.fullmatch(r"--[\w-]+", str(previous))  # as in ["--api-key", KEY]
            yield from _credentials(item, str(previous) if is_flag else name)
    elif is_credential(name, data):
        yield str(data)
    elif isinstance(data, str):
        yield from embedded_credentials(data)


def without_credentials(data: Any, name: str = "") -> Any:
    """Return nested dicts in which each value that is a credential, or has one, is `HIDDEN`."""
    if isinstance(data, Mapping):
        return {key: without_credentials(value, str(key)) for key, value in data.items()}
    literal = [text for text in _credentials(data, name) if not _is_reference(text)]
    return HIDDEN if literal else data


def _is_reference(text: str) -> bool:
    return re.fullmatch(r"(\w+ )?\$\{oc\..*\}", text) is not None


def mask(text: str) -> str:
    """Replace each known secret. Call this before a text is cut, as a part would not be found."""
    replacements = _replacements
    if not (found := [secret for secret in replacements if secret in text]):
        return text
    # One pass leaves alone the references that are already there, and those that it writes.
    pattern = "|".join([r"\$\{oc\.env:\w+\}", *map(re.escape, found)])
    return re.sub(pattern, lambda match: replacements.get(match[0], match[0]), text)


def mask_data(data: Any) -> Any:
    """Return nested dicts and lists with `mask` applied to each text in them."""
    if isinstance(data, str):
        return mask(data)
    if isinstance(data, dict):
        return {mask_data(key): mask_data(value) for key, value in data.items()}
    if isinstance(data, list):
        return [mask_data(item) for item in data]
    return data
