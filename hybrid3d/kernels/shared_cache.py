"""Keeps Triton's compiled kernels from one Slurm job to the next, in the user's cache folder.

Nodes that compile into one folder of a network file system replace files that others are reading.
So each node works in a folder of its own, and Triton's remote cache copies to and from a shared
one, where a file is written once.
"""

import os
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import triton
from triton.runtime.cache import RemoteCacheBackend, RemoteCacheManager


def shared_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    python = platform.python_version()
    return root / "hybrid3d" / f"triton-{triton.__version__}-torch-{torch.__version__}-py{python}"


class SharedFolder(RemoteCacheBackend):
    """Holds one kernel's files. A folder that is full or read-only only makes Triton compile."""

    def __init__(self, key: str) -> None:
        self._folder = shared_folder() / key

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        found = {}
        for name in filenames:
            with suppress(OSError):
                found[name] = (self._folder / name).read_bytes()
        return found

    def put(self, filename: str, data: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as draft:
                draft.write(data)
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, self._folder / filename)  # It fails if another rank was first.


def share_compiled_kernels() -> None:
    triton.knobs.cache.manager_class = RemoteCacheManager
    triton.knobs.cache.remote_manager_class = SharedFolder
