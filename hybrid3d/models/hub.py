"""From a Hugging Face id or folder to a local folder."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path

from hybrid3d.errors import InputError

WEIGHTS = "*.safetensors"
SIDE_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def model_folder(name: str, key: str, weights: bool = True) -> Path:
    """`name` itself if it is a folder, else its download. `key` is the config key that gave it."""
    if not name:
        raise InputError(f"{key} is required: a Hugging Face folder or id")
    if (folder := Path(name).expanduser()).is_dir():
        if re.search(r"global_step_\d+(/(actor|critic)(/huggingface)?)?$", str(folder)) and not any(
            folder.glob("model*.safetensors")
        ):
            raise InputError(f"{key}: {name} is a checkpoint; `hybrid3d export` makes it a model")
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: there is no folder {name}")

    from huggingface_hub import snapshot_download  # slow to import, and needless for a folder
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = SIDE_FILES + [WEIGHTS] * weights
    try:
        with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises many kinds, some from its HTTP library
        cause = str(error).strip().splitlines()[0]
        hint = "; for a plan, a folder with its config.json is enough" * (not weights)
        raise InputError(f"{key}: {name} is no folder, and the hub says: {cause}{hint}") from error
