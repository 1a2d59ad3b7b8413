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

SCALES = "_scale_inv"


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
            values = self._read(*self._places[stored.offset], _within(part, stored.region))
            out[_within(part, region)].copy_(values.reshape(part.rows, part.columns))

    def _read(self, file: str, key: str, index: tuple[slice, slice]) -> "Tensor":
        if file not in self._open:
            self._open[file] = open_file(self.folder / file, "pt")
        source = self._open[file].get_slice(key)
        return source[index[: len(source.get_shape())]]


class BlockFp8Files(TensorFiles):
    """Some matrices are in FP8, beside a matrix with one scale for each block of them."""

    block: tuple[int, int]
    scales: dict[str, str]  # the file that has each such matrix's scales

    def _read(self, file: str, key: str, index: tuple[slice, slice]) -> "Tensor":
        import torch

        values = super()._read(file, key, index)
        if key not in self.scales:
            return values
        scales = super()._read(self.scales[key], key + SCALES, (slice(None), slice(None)))
        rows, columns = (
            torch.arange(part.start, part.stop) // size
            for part, size in zip(index, self.block, strict=True)
        )
        return values.float() * scales[rows][:, columns]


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
    headers = {}
    for name in names:
        file = open_file(folder / name, "numpy")
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            tensor = file.get_slice(key)
            headers[key] = name, tuple(tensor.get_shape()), tensor.get_dtype().startswith("F8")
    shapes = model.shapes()
    quantised = [key for key in shapes if key in headers and headers[key][2]]
    if quantised and not model.fp8_block:
        raise InputError(f"{folder}: {quantised[0]} is FP8, with no quantization_config to read it")
    block = model.fp8_block or (1, 1)
    stored = [(Region.whole(k, shapes[k]), headers[k][0], k) for k in shapes if k in headers]
    for key in quantised:
        shapes[key + SCALES] = tuple(-(-n // b) for n, b in zip(shapes[key], block, strict=False))
    if missing := [key for key in shapes if key not in headers and key not in optional]:
        raise InputError(f"{folder}: {missing[0]} is missing ({len(missing)} missing in all)")
    for key, (name, shape, _) in headers.items():
        if shapes.get(key, shape) != shape:
            raise InputError(f"{folder / name}: {key} has shape {shape}, not {shapes[key]}")
    if not quantised:
        return TensorFiles(folder, stored)
    files = BlockFp8Files(folder, stored)
    files.block, files.scales = block, {key: headers[key + SCALES][0] for key in quantised}
    return files
