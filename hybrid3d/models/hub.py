"""Finds the local folder of a model, and downloads it from the Hugging Face Hub if need be."""

import json
import re
from pathlib import Path
from typing import Any

from hybrid3d import progress
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.environment import Place
from hybrid3d.parallel_state.store import connect, share_answer

WEIGHTS = "*.safetensors"
SIDE_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.py"]
NAMED_TEMPLATES = "additional_chat_templates"  # a subfolder, with such files as tool_use.jinja
SUMMARY, ACTORS_FILES = "checkpoint.json", Path("actor/huggingface")  # in a checkpoint
TIMEOUT_S = 30  # for an answer of the Hub; a download may take any time while bytes arrive


def download(name: str, **options: Any) -> Path:
    """Download a repository from the Hub, or use the cached copy if the Hub does not answer."""
    from huggingface_hub import get_session, snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def limit_time(request: Any) -> None:  # the client's requests for listings have no limit
        limits = request.extensions["timeout"].items()
        request.extensions["timeout"] = {kind: seconds or TIMEOUT_S for kind, seconds in limits}

    (hooks := get_session().event_hooks["request"]).append(limit_time)
    try:
        with disable_progress_bars(), progress.phase(f"downloading {name}") as shown:
            return Path(snapshot_download(name, tqdm_class=_bar_that_reports_to(shown), **options))
    except Exception as error:  # the client raises many kinds, some from its HTTP library
        raise InputError(" ".join(str(error).split())) from error
    finally:
        hooks.remove(limit_time)


def _bar_that_reports_to(shown: progress.Phase) -> Any:
    """Return a class for the Hub client's hidden bars, which counts their bytes in `shown`."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self._counts_bytes = options.get("unit") == "B"
            self._bytes = 0

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                self._bytes += int(n or 0)
                shown.unit = "MB"
                # One bar counts the bytes that have arrived, and another those that are written.
                shown.done = max(shown.done, self._bytes // 10**6)
                shown.total = max(shown.done, int(self.total or 0) // 10**6)

    return Bar


def checkpoint_of(folder: Path) -> Path | None:
    """Return the checkpoint whose actor has its config and tokenizer in this folder, if any."""
    inside = folder.parts[-2:] == ACTORS_FILES.parts and len(folder.parents) > 1
    return folder.parents[1] if inside and (folder.parents[1] / SUMMARY).is_file() else None


def _local_folder(name: str, key: str) -> Path | None:
    """Return the folder with a local model's config.json, or None if `name` is an id on the Hub."""
    if not name:
        raise InputError(f"{key} is required: a Hugging Face folder or id")
    if (folder := Path(name).expanduser()).is_dir():
        for inner in folder / ACTORS_FILES, folder / ACTORS_FILES.name, folder:
            if checkpoint_of(inner):
                return inner
        if re.search(r"global_step_\d+(/(actor|critic)(/huggingface)?)?$", str(folder)) and not any(
            folder.glob("model*.safetensors")
        ):
            raise InputError(f"{key}: {name} is no model, and no actor that hybrid3d has saved")
        if not (folder / "config.json").exists():
            if (folder / "adapter_config.json").exists():
                raise InputError(f"{key}: {name} has only adapters; name it in lora_adapter_path")
            if any(folder.glob(f"global_step_*/{SUMMARY}")):
                raise InputError(f"{key}: {name} is a run's folder; name a global_step_N in it")
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: there is no folder {name}")
    return None


def model_folder(name: str, key: str, weights: bool = True, revision: str | None = None) -> Path:
    """Return the local folder of a model that is given as a path or as an id on the Hub.

    Errors name the config key `key`. Without `weights`, only the config and tokenizer are fetched.
    """
    if folder := _local_folder(name, key):
        return folder
    wanted = SIDE_FILES + [WEIGHTS] * weights
    nested = [f"*/{pattern}" for pattern in wanted if pattern != "*.jinja"]  # but named templates
    try:
        return download(name, revision=revision, allow_patterns=wanted, ignore_patterns=nested)
    except InputError as error:
        hint = " For a plan, a folder with its config.json is enough." * (not weights)
        raise InputError(f"{key}: {name} is no folder, and the hub says: {error}{hint}") from error


def shared_model_folder(
    place: Place, timeout_s: int, name: str, key: str, weights: bool = True
) -> Path:
    """Find a model's folder for all ranks of a job, of which only rank 0 asks the Hub.

    If a node has a cache of its own, its first rank downloads the same revision into it.
    """
    if local := _local_folder(name, key):
        return local

    def for_the_job() -> str:
        folder = model_folder(name, key, weights)
        return json.dumps([str(folder), *(path.name for path in folder.iterdir())])

    def for_the_node() -> str:
        if all(Path(folder, file).exists() for file in files):
            return folder
        return str(model_folder(name, key, weights, revision=Path(folder).name))

    store, topic = connect(place, timeout_s), f"hub/{name}/{weights}"
    folder, *files = json.loads(share_answer(store, topic, place.rank == 0, for_the_job))
    topic += f"/{place.rank // place.local_size}"
    return Path(share_answer(store, topic, place.local_rank == 0, for_the_node))
