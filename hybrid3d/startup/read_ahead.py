"""Reads the models' files into the page cache, while the ranks are still importing libraries."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hybrid3d.parallel_state.cluster import local_host_memory
from hybrid3d.parallel_state.environment import Place

CHUNK_BYTES = 2**24
# A larger model would push other pages out, and each node loads only a part of it anyway.
MOST_OF_HOST_MEMORY = 1 / 4


@contextmanager
def reading_ahead(folders: Iterable[Path], place: Place) -> Iterator[None]:
    """Read this rank's share of the folders' weights on a thread, until the block ends."""
    stop = threading.Event()
    threading.Thread(target=_read, args=[set(folders), place, stop], daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _read(folders: set[Path], place: Place, stop: threading.Event) -> None:
    with suppress(OSError):  # Loading the weights reports what is wrong with a file.
        files = sorted(file for folder in folders for file in folder.glob("*.safetensors"))
        sizes = {file: file.stat().st_size for file in files}
        if sum(sizes.values()) > MOST_OF_HOST_MEMORY * local_host_memory():
            return
        buffer = bytearray(CHUNK_BYTES)
        for file, size in sizes.items():
            with file.open("rb", buffering=0) as opened:
                for start in range(0, size, CHUNK_BYTES)[place.local_rank :: place.local_size]:
                    if stop.is_set():
                        return
                    opened.seek(start)
                    opened.readinto(buffer)
