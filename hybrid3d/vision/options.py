"""Checks `data.mm_processor_kwargs`, and records it in a copy of the model's files."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import read_json

KEY = "data.mm_processor_kwargs"
PROCESSOR_CONFIG, IMAGES_CONFIG = "processor_config.json", "preprocessor_config.json"
EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's names within `size`
# The tower depends on these, or hybrid3d does.
FIXED = {"patch_size", "temporal_patch_size", "merge_size", "max_image_size", "image_seq_length"}
FIXED |= {"return_tensors", "return_row_col_info", "device", "data_format", "input_data_format"}


def checked_options(given: dict[str, Any], image_processor: Any) -> dict[str, Any]:
    """Return the keywords for an image processor, or refuse one that it would not act on."""
    options = dict(given)
    if isinstance(options.get("images_kwargs"), dict):
        options |= options.pop("images_kwargs")
    size = dict(image_processor.size)
    fixed = FIXED | {"size"} if "height" in size else FIXED
    known = image_processor.valid_kwargs.__annotations__.keys() - fixed
    for name in options:
        if name in fixed:
            raise InputError(
                f"{KEY}.{name} cannot be changed, since the vision tower needs its own"
            )
        if name not in known:
            likely = get_close_matches(name, known, 1)
            hint = f"did you mean {likely[0]}?" if likely else f"it has {', '.join(sorted(known))}"
            raise InputError(
                f"{KEY}.{name}: the model's image processor has no such option; {hint}"
            )
    for name in EDGES.keys() & options.keys():
        if not isinstance(options[name], int | None):
            raise InputError(f"{KEY}.{name} must be an integer (got {options[name]!r:.200})")
    limits = {edge: options.pop(name, None) for name, edge in EDGES.items()}
    if limits := {edge: pixels for edge, pixels in limits.items() if pixels is not None}:
        own = options.get("size")
        options["size"] = size | (own if isinstance(own, dict) else {}) | limits
    return options


def processor_folder(folder: Path, adapters: Path | None) -> Path:
    """Return the adapters' folder if a processor was saved with them, and else the model's."""
    if not (adapters and (adapters / "tokenizer.json").exists()):
        return folder
    has_processor = any((adapters / name).exists() for name in (PROCESSOR_CONFIG, IMAGES_CONFIG))
    return adapters if has_processor else folder


def changed_configs(folder: Path, options: dict[str, Any], template: Any) -> dict[str, Any]:
    """Return, by name, the processor's files that these options or this template change."""
    paths = [folder / PROCESSOR_CONFIG, folder / IMAGES_CONFIG]
    found = {path.name: read_json(path) for path in paths if path.exists()}
    whole = dict(found.get(PROCESSOR_CONFIG, {}))
    changed = {PROCESSOR_CONFIG: whole}
    if whole.get("chat_template", template) != template:
        del whole["chat_template"]
    if "image_processor" in whole:
        whole["image_processor"] = _with_options(whole["image_processor"], options)
    if IMAGES_CONFIG in found:
        changed[IMAGES_CONFIG] = _with_options(found[IMAGES_CONFIG], options)
    return {name: new for name, new in changed.items() if new != found.get(name, {})}


def _with_options(config: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    config = config | options
    for name, edge in EDGES.items():
        if "size" in options and name in config:  # It would win over `size`.
            config[name] = options["size"][edge]
    return config
