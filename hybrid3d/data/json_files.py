"""Reads a JSON array or a JSON Lines file a piece at a time, since its rows may hold images."""

import codecs
import gzip
import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from hybrid3d.data.limits import MAX_ROW_SIZE, json_errors
from hybrid3d.errors import InputError

CHUNK_BYTES = 2**20
MAX_GZIP_RATIO = 100  # text shrinks about 4 times; applies to files that unpack past MAX_ROW_SIZE
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # a BOM stands in the middle of files that were joined
DECODER = json.JSONDecoder()


def json_rows(name: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a JSON array or a JSON Lines file, each with its location for errors."""
    is_packed = path.suffix.lower() == ".gz"
    if is_packed:
        _check_unpacked_size(path)
    with gzip.open(path) if is_packed else path.open("rb") as file:
        text = _Text(file)
        while first := text.peek():
            where = f"{name}, line {text.line}"
            if first == "[":
                yield from _items(name, where, text)
            else:
                yield where, text.value(where)


def _items(name: str, where: str, text: "_Text") -> Iterator[tuple[str, Any]]:
    text.take("[")
    if text.take("]"):
        return
    for number in count(1):
        yield f"{name}, row {number}", text.value(where)
        if text.take("]"):
            return
        if not text.take(","):
            raise InputError(f"{where}: not valid JSON: Expecting ',' delimiter: line {text.line}")


def _check_unpacked_size(path: Path) -> None:
    limit = max(MAX_ROW_SIZE, MAX_GZIP_RATIO * path.stat().st_size)
    with gzip.open(path) as file:
        if file.seek(limit + 1) > limit:
            raise ValueError(
                f"it unpacks to over {MAX_GZIP_RATIO} times its size; if that is right, give the "
                "unpacked file"
            )


class _Text:
    """A place in a file's text, of which little more than the next value is in memory."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self.line = 1
        self._column = 0  # characters of that line before the place
        self._file = file
        self._buffer = ""
        self._at = 0
        start = file.read(4)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(start))()
        self._append(start)

    def peek(self) -> str:
        """Move to the next character that is no space, and return it, or "" at the end."""
        while not (found := NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Move past this character, if it comes next."""
        if self.peek() != character:
            return False
        self._move_to(self._at + 1)
        return True

    def value(self, where: str) -> Any:
        self.peek()
        while True:
            with json_errors(where):
                try:
                    value, end = DECODER.raw_decode(self._buffer, self._at)
                except json.JSONDecodeError as error:
                    problem, at = error.msg, error.pos
                else:
                    self._move_to(end)
                    return value
            if not (self._may_be_cut_off(at) and self._read_more()):
                self._move_to(at)
                place = f"line {self.line} column {self._column + 1}"
                raise InputError(f"{where}: not valid JSON: {problem}: {place}")

    def _may_be_cut_off(self, at: int) -> bool:
        """Tell whether more text could cure an error. No token of JSON has a line break in it."""
        return self._buffer.find("\n", at) < 0

    def _move_to(self, end: int) -> None:
        if breaks := self._buffer.count("\n", self._at, end):
            self.line += breaks
            self._column = end - 1 - self._buffer.rindex("\n", self._at, end)
        else:
            self._column += end - self._at
        self._at = end

    def _read_more(self) -> bool:
        """Add at least as much text as is left, so that a long value is parsed only a few times."""
        return self._append(self._file.read(max(CHUNK_BYTES, len(self._buffer) - self._at)))

    def _append(self, data: bytes) -> bool:
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line = self.line + self._buffer.count("\n", self._at)
            line += error.object.count(b"\n", 0, error.start)
            problem = f"line {line} is not {error.encoding}; save the file as UTF-8"
            raise ValueError(problem) from None
        if data:
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(data)
