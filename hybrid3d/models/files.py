"""Checks a model's safetensors files against its config, and reads them in any stored form."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.mlp import ClampedMoEConfig
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.storage import Stacking, Stored, stored_tensors, unnested
from hybrid3d.models.tensor_files import TensorFiles, open_file
from hybrid3d.models.weights import Shape

if TYPE_CHECKING:
    from torch import Tensor

FP8_SCALES = "_scale_inv"  # the suffix of the tensor that holds an FP8 matrix's scales
# An MXFP4 tensor has blocks of 32 values, two in a byte, and a power of two that scales each block.
MXFP4_BLOCKS, MXFP4_SCALES, MXFP4_BLOCK = "_blocks", "_scales", 32
FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
STACKED = re.compile(r"model\.layers\.\d+\.mlp\.experts\.gate_up_proj")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OTHER_FILES = "consolidated", "optimizer"  # Mistral's copy of the weights, and a trainer's state
ROPE_BUFFERS = ".inv_freq", ".cos_cached", ".sin_cached"  # computed again from the config
OTHER_HEAD = {"scalar": "lm_head.", "reward": "lm_head.", "tokens": "v_head."}  # v_head is TRL's
COMPARED_ROWS = 4096  # at a time, to bound the memory


class Header(NamedTuple):
    """Says which file stores a tensor, under what name, in what shape, and whether in FP8."""

    file: str
    key: str
    shape: Shape
    fp8: bool


class ModelFiles(TensorFiles):
    """Reads a Hugging Face folder's tensors by hybrid3d's names, and dequantises them."""

    def __init__(self, folder: Path, model: ModelSpec, names: Sequence[str] | None = None) -> None:
        """Open the files of these `names`, or else those that transformers would."""
        self._model = model
        self.headers = _read_headers(folder, names)
        self.places = stored_tensors(model, self._stacking())
        shapes = model.shapes()
        found = (name for name, place in self.places.items() if self._has_tensor(place.key))
        super().__init__(folder, ((Region.whole(n, shapes[n]), "", n) for n in found))

    def _stacking(self) -> Stacking:
        """Tell how the files store experts. transformers saves Qwen3-VL's in its own order."""
        moe = self._model.moe
        found = next((key for key in self.headers if STACKED.match(key)), None)
        if not (moe and found):
            return None
        own_order = moe.num_experts, 2 * moe.intermediate_size, self._model.hidden_size
        if self.headers[found].shape == own_order and not isinstance(moe, ClampedMoEConfig):
            return "stacked"
        return self._model.family.stacked_experts or "stacked"

    def _has_tensor(self, key: str) -> bool:
        return key in self.headers or key + MXFP4_BLOCKS in self.headers

    def expected_shapes(self, place: Stored) -> dict[str, Shape]:
        """Return the tensors that the files need for one of the model's, in their encoding."""
        key, shape = place.key, place.shape
        if place.transposed and key + MXFP4_BLOCKS in self.headers:
            experts, columns, rows = shape
            scales: Shape = experts, rows, -(-columns // MXFP4_BLOCK)
            return {key + MXFP4_BLOCKS: (*scales, MXFP4_BLOCK // 2), key + MXFP4_SCALES: scales}
        if not (key in self.headers and self.headers[key].fp8):
            return {key: shape}
        if not (block := self._model.fp8_block) or len(shape) != 2:
            raise InputError(f"{self.folder}: {key} is FP8, with no quantization_config to read it")
        scales = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
        return {key: shape, key + FP8_SCALES: scales}

    def untrained(self) -> list[str]:
        """List the tensors that no engine loads: a prediction layer, or an unused vision tower."""
        model = self._model
        # Users set num_nextn_predict_layers to 0 and keep the files, so eh_proj marks one too.
        layers = {*range(model.num_layers, model.num_layers + model.prediction_layers)}
        marked = (re.fullmatch(r"model\.layers\.(\d+)\.eh_proj\.weight", k) for k in self.headers)
        layers |= {int(match[1]) for match in marked if match}
        prefixes = *model.family.untrained, *(f"model.layers.{index}." for index in layers)
        return [key for key in self.headers if key.startswith(prefixes) and key not in self.places]

    def whole(self, key: str) -> "Tensor":
        """Return a tensor of the files as it is, or in bf16 if it is in block FP8."""
        import torch

        header = self.headers[key]
        if key + FP8_SCALES not in self.headers or not self._model.fp8_block:
            return open_file(self.folder / header.file, "pt").get_tensor(header.key)
        rows, columns = (slice(0, size) for size in header.shape)
        return self._from_fp8(key, rows, columns).to(torch.bfloat16)

    def stored(self, key: str) -> Any:
        """Return a tensor of the files as an object that reads only what is indexed."""
        return self._slice(*self.headers[key][:2])

    def _read(self, file: str, key: str, index: tuple[slice, slice]) -> "Tensor":
        place, (rows, columns) = self.places[key], index
        rows = slice(place.top + rows.start, place.top + rows.stop)
        if place.key not in self.headers:
            return self._from_mxfp4(place, rows)[:, columns]
        if self.headers[place.key].fp8:
            return self._from_fp8(place.key, rows, columns)
        source = self.stored(place.key)
        if place.transposed:
            return source[place.expert, columns, rows].T
        lead = (rows,) if place.expert is None else (place.expert, rows)
        if len(place.shape) == len(lead) + 1:
            return source[*lead, columns]
        return source[lead].reshape(rows.stop - rows.start, -1)[:, columns]

    def _from_fp8(self, key: str, rows: slice, columns: slice) -> "Tensor":
        import torch

        assert self._model.fp8_block
        of_rows, of_columns = (
            torch.arange(part.start, part.stop) // size
            for part, size in zip((rows, columns), self._model.fp8_block, strict=True)
        )
        scales = self.stored(key + FP8_SCALES)[:, :][of_rows][:, of_columns]
        return self.stored(key)[rows, columns].float() * scales

    def _from_mxfp4(self, place: Stored, rows: slice) -> "Tensor":
        import torch

        blocks = self.stored(place.key + MXFP4_BLOCKS)[place.expert, rows]
        exponents = self.stored(place.key + MXFP4_SCALES)[place.expert, rows].int() - 127
        values = torch.tensor([sign * size for sign in (1, -1) for size in FP4_MAGNITUDES])
        codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2).int()
        return torch.ldexp(values[codes], exponents[..., None]).flatten(1)


def model_files(folder: Path, model: ModelSpec, optional: Iterable[str] = ()) -> ModelFiles:
    """Open a Hugging Face folder's weights, after checking their names and shapes against `model`.

    Only the tensors named in `optional` may be missing.
    """
    files = ModelFiles(folder, model)
    headers, expected = files.headers, map(files.expected_shapes, files.places.values())
    shapes = {key: shape for each in expected for key, shape in each.items()}
    if missing := [key for key in shapes if key not in headers and key not in optional]:
        raise InputError(f"{folder}: {missing[0]} is missing ({len(missing)} missing in all)")
    for key, (name, _, shape, _) in headers.items():
        if shapes.get(key, shape) != shape:
            raise InputError(f"{folder / name}: {key} has shape {shape}, not {shapes[key]}")
    placed = {*shapes, *files.untrained()}
    if model.tied and HEAD in headers:
        _check_tied(files)
        placed.add(HEAD)
    needed = (
        k for k in headers if not (k.startswith(OTHER_HEAD[model.head]) or k.endswith(ROPE_BUFFERS))
    )
    if unused := [key for key in needed if key not in placed]:
        raise InputError(
            f"{folder / headers[unused[0]].file}: {unused[0]} has no place in the model that "
            f"config.json describes, and would be ignored ({len(unused)} such tensors in all)"
        )
    return files


def _weight_files(folder: Path) -> tuple[list[str], dict[str, str]]:
    """Return the names of a folder's files of weights, and any index of the tensors in them."""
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
    return names, weight_map


def _read_headers(folder: Path, names: Sequence[str] | None) -> dict[str, Header]:
    weight_map: dict[str, str] = {}
    if names is None:
        names, weight_map = _weight_files(folder)
    headers: dict[str, Header] = {}
    for name in names:
        file = open_file(folder / name, "numpy")
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            earlier = headers.get(unnested(key))
            if earlier and (key not in weight_map or key != earlier.key):
                raise InputError(f"{folder}: {key} is in both {earlier.file} and {name}")
            if not earlier or weight_map[key] == name:
                tensor = file.get_slice(key)
                fp8 = tensor.get_dtype().startswith("F8")
                headers[unnested(key)] = Header(name, key, tuple(tensor.get_shape()), fp8)
    return headers


def _check_tied(files: ModelFiles) -> None:
    """Refuse a tied model whose stored head differs from the embedding that would replace it."""
    head, embedding = files.stored(HEAD), files.stored(EMBEDDING)
    shape = files.headers[EMBEDDING].shape
    chunks = (slice(top, top + COMPARED_ROWS) for top in range(0, shape[0], COMPARED_ROWS))
    if files.headers[HEAD].shape != shape or not all(
        head[rows].equal(embedding[rows]) for rows in chunks
    ):
        raise InputError(
            f"{files.folder}: config.json has tie_word_embeddings=true, but {HEAD} differs from "
            f"{EMBEDDING}; set it to false to use that head"
        )
