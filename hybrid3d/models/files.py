"""Reading pieces of tensors from safetensors files, touching no other bytes."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from hybrid3d.errors import InputError
from hybrid3d.models.decoder import Architecture
from hybrid3d.models.families import read_json
from hybrid3d.models.pieces import Holdings, Piece, Region

if TYPE_CHECKING:
    from torch import Tensor


class TensorFiles:
    """Regions of tensors, each stored under some key in some file."""

    def __init__(self, folder: Path, stored: Iterable[tuple[Region, str, str]]) -> None:
        self.folder = folder
        entries = list(stored)
        self._places = [(file, key) for _, file, key in entries]
        self._holdings = Holdings(Piece(entry[0], index) for index, entry in enumerate(entries))
        self._open: dict[str, Any] = {}

    def has(self, region: Region) -> bool:
        return not self._holdings.lacking(region)

    def read_into(self, region: Region, out: "Tensor") -> None:
        """Fill `out`, which is contiguous and has the region's size."""
        if not self.has(region):
            raise InputError(f"{self.folder}: {region.name} is missing, in whole or in part")
        out = out.view(region.rows, region.columns)
        for part, stored in self._holdings.find(region):
            file, key = self._places[stored.offset]
            if file not in self._open:
                self._open[file] = open_file(self.folder / file, "pt")
            source = self._open[file].get_slice(key)
            values = source[_within(part, stored.region)[: len(source.get_shape())]]
            out[_within(part, region)].copy_(values.reshape(part.rows, part.columns))


def _within(part: Region, whole: Region) -> tuple[slice, slice]:
    top, left = part.top - whole.top, part.left - whole.left
    return slice(top, top + part.rows), slice(left, left + part.columns)


def open_file(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error


def model_files(folder: Path, model: Architecture, optional: Iterable[str] = ()) -> TensorFiles:
    """A Hugging Face folder's weights, checked by their headers against the architecture."""
    if (index := folder / "model.safetensors.index.json").exists():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    else:
        names = sorted(path.name for path in folder.glob("*.safetensors"))
    if not names:
        raise InputError(f"{folder}: no .safetensors files (pickled weights are never loaded)")
    shapes, stored = model.shapes(), {}
    for name in names:
        file = open_file(folder / name, "numpy")
        for key in shapes.keys() & set(file.keys()):
            if (shape := tuple(file.get_slice(key).get_shape())) != shapes[key]:
                raise InputError(f"{folder / name}: {key} has shape {shape}, not {shapes[key]}")
            stored[key] = Region.whole(key, shape), name, key
    if missing := [key for key in shapes if key not in stored and key not in optional]:
        raise InputError(f"{folder}: {missing[0]} is missing ({len(missing)} missing in all)")
    return TensorFiles(folder, stored.values())
