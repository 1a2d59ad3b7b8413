"""Convert a checkpoint into a Hugging Face model folder, or a PEFT folder."""

import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from hybrid3d import progress
from hybrid3d.chat.files import complete_stop_tokens
from hybrid3d.chat.tokenizer import correct_tokenizer_class
from hybrid3d.checkpoint.format import (
    Adapters,
    checkpoint_files,
    copy_side_files,
    find_damage,
    read_summary,
    write_tensors,
)
from hybrid3d.checkpoint.untrained import write_untrained
from hybrid3d.checkpoint.weights import (
    absolute_if_local,
    base_folder,
    merged,
    open_base,
    read,
    saved_model,
)
from hybrid3d.errors import InputError
from hybrid3d.models import peft_experts, peft_folder
from hybrid3d.models.hub import ACTORS_FILES, SUMMARY
from hybrid3d.models.lora import A, B, LoraConfig, can_adapt, modules_by_expert, stacked_name
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.storage import Stored, nested, stored_tensors
from hybrid3d.models.tensor_files import TensorFiles, open_file
from hybrid3d.models.weights import Weight
from hybrid3d.runs.reading import reading

log = logging.getLogger(__name__)

FILE_BYTES = 4 * 2**30  # This also bounds the memory used, unless one tensor is larger.


def export(checkpoint: Path, target: Path, merge: bool = False, base: str | None = None) -> None:
    """Write a checkpoint's actor to `target`, in the precision that it was trained in.

    LoRA adapters become a PEFT folder, unless `merge` adds them to their base. `base` names that
    model if it has moved. A reward model is always merged, since its head is no adapter.
    """
    if checkpoint.name == "actor":
        checkpoint = checkpoint.parent
    with reading(checkpoint), progress.phase("exporting"):
        _export(checkpoint, target, merge, base)


def _export(checkpoint: Path, target: Path, merge: bool, base: str | None) -> None:
    summary = read_summary(checkpoint)
    if base and not summary.lora:
        raise InputError(f"--base: {checkpoint} has a whole model, and no LoRA adapters")
    lora = summary.lora
    if lora and base:
        lora = lora.model_copy(update={"base": absolute_if_local(base)})
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder")
    if damage := find_damage(checkpoint, "actor", ["weight"]):
        raise InputError(damage)
    merge = merge or saved_model(checkpoint).head == "reward"
    if lora:
        _check_base(checkpoint, lora, needed=merge or bool(base))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
            folder = Path(scratch, "model")
            copy_side_files(checkpoint / ACTORS_FILES, folder)
            correct_tokenizer_class(folder)
            complete_stop_tokens(folder)
            if lora and not merge:
                _write_adapters(checkpoint, folder, summary.dtype, lora)
            else:
                _write_model(checkpoint, folder, summary.dtype, lora)
            folder.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error}") from error


def _check_base(checkpoint: Path, lora: Adapters, needed: bool) -> None:
    """Refuse a base that is not the one under the adapters.

    Unless it is `needed`, it may be missing, and is not downloaded just to be checked.
    """
    if needed or Path(lora.base).is_dir():
        try:
            open_base(checkpoint, saved_model(checkpoint), lora).close()
        except InputError as error:
            raise InputError(f"{error}; name the adapters' own base model in --base") from error
    elif Path(lora.base).is_absolute():
        log.warning(f"the adapters' base is no longer in {lora.base}; name its place in --base")


def _write_adapters(checkpoint: Path, folder: Path, dtype_name: str, lora: Adapters) -> None:
    """Write the adapters as PEFT does. Modules that share an A each get a copy of it."""
    model = replace(saved_model(checkpoint), lora=lora.config)
    files, shapes, tensors = checkpoint_files(checkpoint), model.shapes(), {}

    def whole(name: str) -> torch.Tensor:
        return read(files, Region.whole(name, shapes[name])).to(getattr(torch, dtype_name))

    for weight in filter(can_adapt, model.base.weights()):
        for module, a, b in _peft_adapters(weight, lora.config, whole):
            key = peft_folder.PREFIX + peft_folder.module_name(model, module)
            tensors[f"{key}{A}.weight"] = a
            tensors[f"{key}{B}.weight"] = b
    write_tensors(tensors, folder / peft_folder.TENSORS)
    config = peft_folder.adapter_config(model, lora.base)
    (folder / peft_folder.CONFIG).write_text(json.dumps(config, indent=2))
    if Path(lora.base, SUMMARY).exists():
        log.warning(
            f"PEFT cannot load the base {lora.base}; export that too, and name it in --base"
        )
    (folder / "config.json").unlink()  # With it, transformers would look here for the base.


def _peft_adapters(
    weight: Weight, lora: LoraConfig, whole: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield each module that holds a weight's adapters in PEFT, with its A and B."""
    names_of_a = lora.names_of_a(weight)
    if not weight.num_experts:
        for module, name_of_a in names_of_a.items():
            yield module, whole(name_of_a), whole(f"{module}{B}.weight")
    elif names_of_a:
        experts = modules_by_expert(weight)
        each_a = [whole(names_of_a[own[0]]) for own in experts]
        each_b = [torch.cat([whole(f"{module}{B}.weight") for module in own]) for own in experts]
        module = peft_experts.wrapper(stacked_name(weight), lora)
        yield module, torch.cat(each_a), torch.stack(each_b, dim=2).flatten(1)


def _write_model(checkpoint: Path, folder: Path, dtype_name: str, lora: Adapters | None) -> None:
    model = saved_model(checkpoint)
    dtype = getattr(torch, dtype_name)
    files = merged(checkpoint, model, lora) if lora else checkpoint_files(checkpoint)
    source = base_folder(checkpoint, lora) if lora else checkpoint / ACTORS_FILES
    untrained = list(write_untrained(source, model, folder, slice(None)))
    config = _exported_config(model.config, dtype_name, bool(untrained))
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    groups = _tensors_by_file(model, dtype.itemsize)
    count = len(groups) + len(untrained)
    stems = [f"model-{n:05}-of-{count:05}" for n in range(1, count + 1)] if count > 1 else ["model"]
    paths = [folder / f"{stem}.safetensors" for stem in stems]
    with progress.phase(unit="tensors", total=sum(map(len, groups))) as shown:
        for group, path in zip(groups, paths, strict=False):
            write_tensors(dict(shown.counting(_assembled(model, group, files, dtype))), path)
    for written, path in zip(untrained, paths[len(groups) :], strict=True):
        written.rename(path)
    if count > 1:
        names = {key: path.name for path in paths for key in open_file(path, "pt").offset_keys()}
        size = sum(path.stat().st_size for path in paths)
        index = {"metadata": {"total_size": size}, "weight_map": names}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _exported_config(config: dict[str, Any], dtype: str, has_untrained: bool) -> dict[str, Any]:
    config = config | dict.fromkeys({"dtype"} | config.keys() & {"torch_dtype"}, dtype)
    config.pop("quantization_config", None)
    if not has_untrained:
        config |= dict.fromkeys(config.keys() & {"num_nextn_predict_layers"}, 0)
    if "text_config" in config:
        config["text_config"] = _exported_config(config["text_config"], dtype, has_untrained)
    return config


def _tensors_by_file(model: ModelSpec, item_bytes: int) -> list[list[dict[str, Stored]]]:
    """Divide the export's tensors into files. Each tensor is given as the model's that it holds."""
    parts: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, place in stored_tensors(model, model.family.stacked_experts).items():
        parts[place.key][name] = place
    groups: list[list[dict[str, Stored]]] = []
    filled = FILE_BYTES
    for each in parts.values():
        size = prod(next(iter(each.values())).shape) * item_bytes
        if filled + size > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(each)
        filled += size
    return groups


def _assembled(
    model: ModelSpec, group: list[dict[str, Stored]], files: TensorFiles, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and the tensors of one file of the export."""
    shapes, constants = model.shapes(), model.constants()
    for parts in group:
        key, shape, *_ = next(iter(parts.values()))
        whole = torch.empty(shape, dtype=torch.float32 if key in constants else dtype)
        for name, place in parts.items():
            part = whole if place.expert is None else whole[place.expert]
            part = (part.T if place.transposed else part)[place.top :][: shapes[name][0]]
            files.read_into(Region.whole(name, shapes[name]), part)
        yield nested(model, key), whole
