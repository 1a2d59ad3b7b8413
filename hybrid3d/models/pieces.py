"""Pieces: which part of which Hugging Face tensor lies where in a rank's memory.

Every tensor is taken as a matrix (a vector is one column), and all sizes count elements.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple


class Region(NamedTuple):
    """Rows [top, bottom) and columns [left, right) of the tensor `name`."""

    name: str
    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, name: str, shape: Iterable[int]) -> "Region":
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
        if self == other:  # as most experts are
            return self if self.size else None
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        if self.name != other.name or top >= bottom or left >= right:
            return None
        return Region(self.name, top, bottom, left, right)

    def without(self, others: Iterable["Region"]) -> list["Region"]:
        """What is left of this region, as disjoint regions."""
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
    """A matrix in memory, whose rows start `pitch` elements apart."""

    offset: int
    rows: int
    columns: int
    pitch: int


class Piece(NamedTuple):
    """A region, stored row after row from `offset` on."""

    region: Region
    offset: int

    def window(self, part: Region) -> StridedView:
        pitch = self.region.columns
        start = self.offset + (part.top - self.region.top) * pitch + part.left - self.region.left
        return StridedView(start, part.rows, part.columns, pitch)

    def clip(self, start: int, stop: int) -> list["Piece"]:
        """The parts that lie in memory [start, stop), which may begin and end inside a row."""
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
    """One parameter of an engine. Its pieces' offsets count from its start; the rest is padding."""

    name: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    replicated: bool = False  # every TP rank has the same

    @property
    def size(self) -> int:
        return prod(self.shape)

    def shard(self, index: int, count: int) -> "ParamShard":
        """FSDP's part of it: an equal run of its first dimension, or what is left of that."""
        if count == 1:
            return self
        rows, *rest = self.shape
        each = -(-rows // count)
        top, bottom = (min(rows, (index + end) * each) for end in (0, 1))
        moved, size = self.at(-top * prod(rest)), (bottom - top) * prod(rest)
        pieces = tuple(part for piece in moved for part in piece.clip(0, size))
        return self._replace(shape=(bottom - top, *rest), pieces=pieces)

    def at(self, offset: int) -> list[Piece]:
        return [Piece(piece.region, piece.offset + offset) for piece in self.pieces]


def in_a_row(regions: Iterable[Region], offset: int = 0) -> list[Piece]:
    """Regions stored one after another."""
    pieces = []
    for region in regions:
        pieces.append(Piece(region, offset))
        offset += region.size
    return pieces


class PieceIndex:
    """Pieces, indexed by tensor name."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._by_name: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._by_name[piece.region.name].append(piece)

    def find(self, wanted: Region) -> Iterator[tuple[Region, Piece]]:
        """Each part of `wanted` that is held, and the piece that holds it."""
        for piece in self._by_name.get(wanted.name, ()):
            if part := piece.region.overlap(wanted):
                yield part, piece

    def lacking(self, wanted: Region) -> list[Region]:
        return wanted.without(part for part, _ in self.find(wanted))
