"""Parses `key=value` overrides in Hydra's grammar.

Lists, dicts and quotes must be well formed, as in Hydra. Unlike Hydra, unquoted text may hold any
character that cannot be mistaken for that syntax, and a dict's keys may be quoted, as in JSON.
"""

import re
from typing import Any

from hybrid3d.config.limits import MAX_DEPTH, MAX_DIGITS, MAX_VALUES

_DIGITS, _WHOLE = r"[0-9](?:_?[0-9])*+", r"(?:0|[1-9](?:_?[0-9])*+)"
INTEGER = re.compile(rf"[-+]?{_WHOLE}")
FLOAT = re.compile(rf"[-+]?(?:{_WHOLE}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?")
WORDS = {"true": True, "false": False, "null": None}
QUOTED = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
ESCAPE = r"\\([\\()\[\]{}:=, \t])"
JINJA_OPENINGS = "{{", "{%", "{#"
# The group is the backslashes before it. `${{` and `${%` are a dollar sign before a Jinja tag.
INTERPOLATION_OPENING = re.compile(r"(?<!\\)(\\*+)\$\{(?![{%])")
HYDRA_FUNCTION = re.compile(
    r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool|json_str|extend_list)\s*\("
)
CLOSING = {"[": "]", "{": "}", "(": ")"}

_QUOTED = re.compile(QUOTED, re.DOTALL)
_SPACE = re.compile(r"\s*")
_TEXT_TOKEN = re.compile(rf"{ESCAPE}|\$\{{|[\[\]{{}}(),:]")
_BRACE_TOKEN = re.compile(rf"\\.|[,:\[]\s*+(?:{QUOTED})|[{{}}]", re.DOTALL)


class MalformedValue(ValueError):
    """A value cannot be parsed. The message says why, and the caller adds the key."""


def parse_value(text: str) -> Any:
    """Parse a number, true, false, null, 'quoted text', [a, list], {a: dict} or unquoted text."""
    text = text.strip()
    if not text or text.startswith(JINJA_OPENINGS):
        return text
    parser = _Parser(text)
    value = parser.value(depth=0, stops=",")
    if parser.take(","):
        raise MalformedValue("a list needs [brackets], and text with a comma needs quotes")
    if parser.position < len(text):
        raise MalformedValue(f"unexpected {text[parser.position]!r} after the end of the value")
    return value


def parse_text(text: str) -> Any:
    """Parse the value of a string-typed key, so that `1.10` and `a,b` stay strings."""
    text = text.strip()
    if text.startswith(("[", "{", "'", '"')) or text.lower() == "null":
        return parse_value(text)
    return _unquoted_text(text)


def parse_template(text: str) -> str | None:
    """Parse a chat template, in which only null and a pair of enclosing quotes are syntax."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    return None if text.lower() == "null" else text


def parse_scalar(text: str) -> Any:
    """Return the number, boolean or null that the text spells, or else the text itself."""
    if not FLOAT.fullmatch(text):
        return WORDS.get(text.lower(), text)
    check_digits(text)
    return int(text) if INTEGER.fullmatch(text) else float(text)


def check_digits(number: str) -> None:
    if sum(map(str.isalnum, number)) > MAX_DIGITS:
        raise MalformedValue(f"a number may have at most {MAX_DIGITS} digits")


def split_interpolations(text: str) -> list[str]:
    """Split text so that the pieces at odd indices are its `${...}`, without the escaped ones."""
    pieces, start, position = [], 0, 0
    while opening := INTERPOLATION_OPENING.search(text, position):
        position = opening.end()
        if len(opening[1]) % 2 == 0:
            position = _interpolation_end(text, opening.end(1))
            pieces += [text[start : opening.end(1)], text[opening.end(1) : position]]
            start = position
    return [*pieces, text[start:]]


def _interpolation_end(text: str, start: int) -> int:
    """Return the index just past the `}` that closes the `${` at `start`."""
    depth = 0
    for token in _BRACE_TOKEN.finditer(text, start + 1):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.end()
    raise MalformedValue("a ${ is not closed")


def _unquoted_text(text: str) -> str:
    """Return unquoted text with Hydra's backslash escapes removed.

    Text that also has unescaped brackets, as LaTeX or a regex may, keeps its backslashes.
    """
    if (call := HYDRA_FUNCTION.match(text)) and text.endswith(")"):
        raise MalformedValue(f"Hydra's function {call[1]}() is not supported")
    if re.search(r"\s\+{0,2}\w++(\.\w++)++=", text):
        raise MalformedValue("each override must be an argument of its own, or the text quoted")
    pieces = split_interpolations(text)  # what is inside `${}` is unescaped when that is resolved
    if not any(re.search(r"[()\[\]{}]", re.sub(ESCAPE, "", piece)) for piece in pieces[::2]):
        pieces[::2] = [re.sub(ESCAPE, r"\1", piece) for piece in pieces[::2]]
    return "".join(pieces)


class _Parser:
    """A recursive-descent parser for the value of one override."""

    def __init__(self, text: str) -> None:
        self.text, self.position, self._values = text, 0, 0

    def take(self, symbol: str) -> bool:
        """Move past the symbol if it comes next, and return whether it did."""
        found = self._peek() == symbol
        self.position += found
        return found

    def value(self, depth: int, stops: str) -> Any:
        """Parse the next value. Unquoted text ends before any of the characters in `stops`."""
        self._values += 1
        if depth > MAX_DEPTH:
            raise MalformedValue(f"lists and dicts may be nested at most {MAX_DEPTH} deep")
        if self._values > MAX_VALUES:
            raise MalformedValue(f"an override may have at most {MAX_VALUES} values")
        if self.take("["):
            items: list[Any] = []
            while self._has_item("]", is_first=not items):
                items.append(self.value(depth + 1, ",]"))
            return items
        if self.take("{"):
            entries: dict[str, Any] = {}
            while self._has_item("}", is_first=not entries):
                name = self._name()
                entries[name] = self.value(depth + 1, ",}")
            return entries
        if self._peek() in ("'", '"'):
            return self._quoted()
        scalar = parse_scalar(self._unquoted(stops))
        return _unquoted_text(scalar) if isinstance(scalar, str) else scalar

    def _peek(self) -> str:
        """Skip white space, and return the next character, which is empty at the end."""
        space = _SPACE.match(self.text, self.position)
        self.position = space.end() if space else self.position
        return self.text[self.position : self.position + 1]

    def _has_item(self, closing: str, is_first: bool) -> bool:
        """Consume a comma or closing bracket, and return whether another item follows."""
        if self.take(closing):
            return False
        if not (self._peek() and (is_first or self.take(","))):
            raise MalformedValue(f"a comma or a closing {closing} is missing")
        return True

    def _name(self) -> str:
        is_quoted = self._peek() in ("'", '"')
        name = self._quoted() if is_quoted else _unquoted_text(self._unquoted(":,}"))
        if not self.take(":") or (not is_quoted and name.startswith(("[", "{"))):
            raise MalformedValue("each entry of a dict must have the form name:value")
        return name

    def _quoted(self) -> str:
        if not (found := _QUOTED.match(self.text, self.position)):
            raise MalformedValue("a quote is not closed")
        self.position = found.end()
        # As in Hydra, backslashes escape only where they stand before a quote.
        before_quote = rf"(?<!\\)\\++(?={found[0][0]})"
        return re.sub(before_quote, lambda run: "\\" * (len(run[0]) // 2), found[0])[1:-1]

    def _unquoted(self, stops: str) -> str:
        """Return the text up to the first of `stops` that stands outside any brackets."""
        start, expected = self.position, list[str]()
        while token := _TEXT_TOKEN.search(self.text, self.position):
            symbol = token[0]
            if symbol in stops and not expected:
                break
            self.position = token.end()
            if symbol == "${":
                self.position = _interpolation_end(self.text, token.start())
            elif symbol in CLOSING:
                expected.append(CLOSING[symbol])
            elif symbol in CLOSING.values() and (not expected or expected.pop() != symbol):
                raise MalformedValue(f"unexpected {symbol!r}; text that holds it needs quotes")
        self.position = token.start() if token else len(self.text)
        text = self.text[start : self.position].strip()
        if expected:
            raise MalformedValue(f"a closing {expected[-1]} is missing")
        if not text:
            raise MalformedValue("an item is empty")
        if text[0] == "(" and text[-1] == ")" and "," in text:
            raise MalformedValue("a list needs [brackets], and text with a comma needs quotes")
        if text[-1] in "'\"" and text.count(text[-1]) % 2:
            raise MalformedValue("a quote is closed but not opened")
        return text
