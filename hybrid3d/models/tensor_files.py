"""Reads regions of tensors from safetensors files, without loading the rest."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from hybrid3d.errors import InputError
from hybrid3d.models.pieces import Piece, PieceIndex, Region

if TYPE_CHECKING:
    from torch import Tensor


class TensorFiles:
    """Reads any slice of a tensor from safetensors files, which may each store a part of it.

    `stored` lists each stored slice with the name of its file and its key in that file.
    """

    def __init__(self, folder: Path, stored: Iterable[tuple[Region, str, str]]) -> None:
        self.folder = folder
        entries = list(stored)
        self._locations = [(file, key) for _, file, key in entries]
        # Each piece's offset is its position in `_locations`.
        self._index = PieceIndex(Piece(entry[0], index) for index, entry in enumerate(entries))
        self._open: dict[str, Any] = {}

    def has(self, region: Region) -> bool:
        """Return whether the files store every element of a region."""
        return not self._index.lacking(region)

    def read_into(self, region: Region, out: "Tensor") -> None:
        """Copy a region from the files into `out`, which must be viewable in the region's shape."""
        if not self.has(region):
            raise InputError(f"{self.folder}: {region.name} is missing, in whole or in part")
        out = out.view(region.rows, region.columns)
        for part, stored in self._index.find(region):
            values = self._read(*self._locations[stored.offset], _within(part, stored.region))
            out[_within(part, region)].copy_(values.reshape(part.rows, part.columns))

    def close(self) -> None:
        """Unmap the files. A later read opens them again."""
        self._open.clear()

    def _read(self, file: str, key: str, index: tuple[slice, slice]) -> "Tensor":
        source = self._slice(file, key)
        return source[index[: len(source.get_shape())]]

    def _slice(self, file: str, key: str) -> Any:
        if file not in self._open:
            self._open[file] = open_file(self.folder / file, "pt")
        return self._open[file].get_slice(key)


def _within(part: Region, whole: Region) -> tuple[slice, slice]:
    top, left = part.top - whole.top, part.left - whole.left
    return slice(top, top + part.rows), slice(left, left + part.columns)


def open_file(path: Path, framework: str) -> Any:
    """Open a safetensors file, or raise an `InputError` that names it."""
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error
