"""Records which part of which Hugging Face tensor lies where in a rank's memory.

Every tensor is taken as a matrix (a vector is one column), and all sizes count elements.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple


class Region(NamedTuple):
    """Names rows [top, bottom) and columns [left, right) of the Hugging Face tensor `name`."""

    name: str
    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, name: str, shape: Iterable[int]) -> "Region":
        """Return the region that covers all of a tensor of this shape."""
        rows, *rest = shape
        return cls(name, 0, rows, 0, prod(rest))

    @property
    def rows(self) -> int:
        return self.bottom - self.top

    @property
    def columns(self) -> int:
        return self.right - self.left

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def overlap(self, other: "Region") -> "Region | None":
        """Return the intersection of two regions, or None if they share no element."""
        if self == other:  # a fast path, since most experts are compared whole
            return self if self.size else None
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        if self.name != other.name or top >= bottom or left >= right:
            return None
        return Region(self.name, top, bottom, left, right)

    def without(self, others: Iterable["Region"]) -> list["Region"]:
        """Return the disjoint regions that remain of this one when `others` are removed."""
        left_over = [self]
        for other in others:
            left_over = [part for region in left_over for part in region._around(other)]
        return left_over

    def _around(self, other: "Region") -> list["Region"]:
        if (hole := self.overlap(other)) is None:
            return [self]
        sides = [
            self._replace(bottom=hole.top),
            hole._replace(left=self.left, right=hole.left),
            hole._replace(left=hole.right, right=self.right),
            self._replace(top=hole.bottom),
        ]
        return [side for side in sides if side.size]


class StridedView(NamedTuple):
    """Locates a matrix in a flat buffer, where its rows start `pitch` elements apart."""

    offset: int
    rows: int
    columns: int
    pitch: int


class Piece(NamedTuple):
    """Says that a region of a tensor is stored in a flat buffer, row by row, from `offset` on."""

    region: Region
    offset: int

    def view(self, part: Region) -> StridedView:
        """Return where in the buffer a sub-region of this piece lies."""
        pitch = self.region.columns
        start = self.offset + (part.top - self.region.top) * pitch + part.left - self.region.left
        return StridedView(start, part.rows, part.columns, pitch)

    def clip(self, start: int, stop: int) -> list["Piece"]:
        """Return the parts of this piece at buffer offsets [start, stop), which may split a row."""
        region, width = self.region, self.region.columns
        at, stop = max(start - self.offset, 0), min(stop - self.offset, region.size)
        parts = []
        while at < stop:
            row, column = divmod(at, width)
            rows = max(1, (stop - at) // width) if column == 0 else 1
            columns = min(width - column, stop - at)
            top, left = region.top + row, region.left + column
            part = Region(region.name, top, top + rows, left, left + columns)
            parts.append(Piece(part, self.offset + at))
            at += part.size
        return parts


class ParamShard(NamedTuple):
    """Describes one rank's shard of a Megatron or vLLM parameter by the tensor regions in it.

    The pieces' offsets count from the shard's start. Elements that no piece covers are padding.
    """

    name: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    replicated: bool = False  # every TP rank holds the whole parameter

    @property
    def size(self) -> int:
        return prod(self.shape)

    def shard(self, index: int, count: int) -> "ParamShard":
        """Return chunk `index` of `count` along the first dimension, as FSDP splits a parameter."""
        if count == 1:
            return self
        rows, *rest = self.shape
        each = -(-rows // count)
        top, bottom = (min(rows, (index + end) * each) for end in (0, 1))
        moved, size = self.at(-top * prod(rest)), (bottom - top) * prod(rest)
        pieces = tuple(part for piece in moved for part in piece.clip(0, size))
        return self._replace(shape=(bottom - top, *rest), pieces=pieces)

    def at(self, offset: int) -> list[Piece]:
        """Return the shard's pieces as they lie in a buffer in which it starts at `offset`."""
        return [Piece(piece.region, piece.offset + offset) for piece in self.pieces]


def in_a_row(regions: Iterable[Region], offset: int = 0) -> list[Piece]:
    """Lay regions out back to back in a flat buffer, starting at `offset`."""
    pieces = []
    for region in regions:
        pieces.append(Piece(region, offset))
        offset += region.size
    return pieces


class PieceIndex:
    """Indexes pieces by tensor name, to find quickly where a region of a tensor is stored."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._by_name: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._by_name[piece.region.name].append(piece)

    def find(self, wanted: Region) -> Iterator[tuple[Region, Piece]]:
        """Yield each part of `wanted` that the index covers, with the piece that contains it."""
        for piece in self._by_name.get(wanted.name, ()):
            if part := piece.region.overlap(wanted):
                yield part, piece

    def lacking(self, wanted: Region) -> list[Region]:
        """Return the parts of `wanted` that no piece in the index covers."""
        return wanted.without(part for part, _ in self.find(wanted))
