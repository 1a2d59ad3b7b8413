"""Checks a model's safetensors files, and reads regions of tensors without loading the rest."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.pieces import Piece, PieceIndex, Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.weights import Shape

if TYPE_CHECKING:
    from torch import Tensor

SCALES = "_scale_inv"  # the suffix of the tensor that holds an FP8 matrix's scales
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OTHER_FILES = "consolidated", "optimizer"  # Mistral's copy of the weights, and a trainer's state
ROPE_BUFFERS = ".inv_freq", ".cos_cached", ".sin_cached"  # computed again from the config
OTHER_HEAD = {"scalar": "lm_head.", "tokens": "v_head."}  # v_head is TRL's value head
COMPARED_ROWS = 4096  # at a time, to bound the memory


class Header(NamedTuple):
    """Says which file stores a tensor, in what shape, and whether it is in FP8."""

    file: str
    shape: Shape
    fp8: bool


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
        """Copy a region from the files into `out`, a contiguous tensor with as many elements."""
        if not self.has(region):
            raise InputError(f"{self.folder}: {region.name} is missing, in whole or in part")
        out = out.view(region.rows, region.columns)
        for part, stored in self._index.find(region):
            values = self._read(*self._locations[stored.offset], _within(part, stored.region))
            out[_within(part, region)].copy_(values.reshape(part.rows, part.columns))

    def _read(self, file: str, key: str, index: tuple[slice, slice]) -> "Tensor":
        if file not in self._open:
            self._open[file] = open_file(self.folder / file, "pt")
        source = self._open[file].get_slice(key)
        return source[index[: len(source.get_shape())]]


class BlockFp8Files(TensorFiles):
    """Reads files whose matrices are in FP8 with a scale per block, and dequantises them."""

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
    """Open a safetensors file, or raise an `InputError` that names it."""
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error


def model_files(folder: Path, model: ModelSpec, optional: Iterable[str] = ()) -> TensorFiles:
    """Open a Hugging Face folder's weights, after checking their names and shapes against `model`.

    Only the tensors named in `optional` may be missing.
    """
    headers = _read_headers(folder)
    shapes = model.shapes()
    quantised = [key for key in shapes if key in headers and headers[key].fp8]
    if quantised and not model.fp8_block:
        raise InputError(f"{folder}: {quantised[0]} is FP8, with no quantization_config to read it")
    block = model.fp8_block or (1, 1)
    stored = [(Region.whole(k, shapes[k]), headers[k].file, k) for k in shapes if k in headers]
    for key in quantised:
        shapes[key + SCALES] = tuple(-(-n // b) for n, b in zip(shapes[key], block, strict=False))
    if missing := [key for key in shapes if key not in headers and key not in optional]:
        raise InputError(f"{folder}: {missing[0]} is missing ({len(missing)} missing in all)")
    for key, (name, shape, _) in headers.items():
        if shapes.get(key, shape) != shape:
            raise InputError(f"{folder / name}: {key} has shape {shape}, not {shapes[key]}")
    if unused := [key for key in _needed(folder, model, headers) if key not in shapes]:
        raise InputError(
            f"{folder / headers[unused[0]].file}: {unused[0]} has no place in the model that "
            f"config.json describes, and would be ignored ({len(unused)} such tensors in all)"
        )
    if not quantised:
        return TensorFiles(folder, stored)
    files = BlockFp8Files(folder, stored)
    files.block, files.scales = block, {key: headers[key + SCALES].file for key in quantised}
    return files


def _read_headers(folder: Path) -> dict[str, Header]:
    weight_map = {}
    if (index := folder / "model.safetensors.index.json").exists():
        weight_map = read_json(index).get("weight_map", {})
        names = sorted(set(weight_map.values()))
        if (single := "model.safetensors") not in names and (folder / single).exists():
            raise InputError(f"{folder}: {index.name} does not list {single}; remove the stale one")
    else:
        found = (path.name for path in folder.glob("*.safetensors"))
        names = sorted(name for name in found if not name.startswith(OTHER_FILES))
    if not names:
        raise InputError(f"{folder}: no .safetensors files (pickled weights are never loaded)")
    headers: dict[str, Header] = {}
    for name in names:
        file = open_file(folder / name, "numpy")
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            if key in headers and key not in weight_map:
                raise InputError(f"{folder}: {key} is in both {headers[key].file} and {name}")
            if key not in headers or weight_map[key] == name:
                tensor = file.get_slice(key)
                fp8 = tensor.get_dtype().startswith("F8")
                headers[key] = Header(name, tuple(tensor.get_shape()), fp8)
    return headers


def _needed(folder: Path, model: ModelSpec, headers: dict[str, Header]) -> Iterator[str]:
    """Yield the names of the stored tensors, except those that can safely be left unloaded."""
    # Users set num_nextn_predict_layers to 0 and keep the files, so eh_proj marks such a layer too.
    mtp_layers = {*range(model.num_layers, model.num_layers + model.prediction_layers)}
    marked = (re.fullmatch(r"model\.layers\.(\d+)\.eh_proj\.weight", key) for key in headers)
    mtp_layers |= {int(match[1]) for match in marked if match}
    prefixes = OTHER_HEAD[model.head], *(f"model.layers.{index}." for index in mtp_layers)
    for key in headers:
        if key == HEAD and model.tied:
            _check_tied(folder, headers)
        elif not (key.startswith(prefixes) or key.endswith(ROPE_BUFFERS)):
            yield key


def _check_tied(folder: Path, headers: dict[str, Header]) -> None:
    """Refuse a tied model whose stored head differs from the embedding that would replace it."""
    head, embedding = (
        open_file(folder / headers[key].file, "pt").get_slice(key) for key in (HEAD, EMBEDDING)
    )
    shape = headers[EMBEDDING].shape
    chunks = (slice(top, top + COMPARED_ROWS) for top in range(0, shape[0], COMPARED_ROWS))
    if headers[HEAD].shape != shape or not all(
        head[rows].equal(embedding[rows]) for rows in chunks
    ):
        raise InputError(
            f"{folder}: config.json has tie_word_embeddings=true, but {HEAD} differs from "
            f"{EMBEDDING}; set it to false to use that head"
        )
