"""Keeps the pictures that rows hold in one file, so that no process has them all in memory."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from hybrid3d.errors import InputError
from hybrid3d.vision.image import FileRange, Image

PREFIX = ".images"  # of its folder's name
HEADER = b"hybrid3d's copies of a data set's images\n"  # Only a picture's own file has offset 0.


class ImagePack:
    """Appends each different picture once, from any thread. It makes nothing before the first."""

    def __init__(self, parent: Path | None = None) -> None:
        """The file will be in a hidden folder within `parent`, or within the temporary folder."""
        self._parent = parent.resolve() if parent else Path(tempfile.gettempdir())
        self._folder: str | None = None
        self._file: BinaryIO | None = None
        self._stored: dict[str, Image] = {}  # by digest
        self._lock = threading.Lock()

    def remove_leftovers(self) -> None:
        """Delete the packs of runs that were killed. No other run may be using the parent."""
        for folder in self._parent.glob(f"{PREFIX}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def store(self, image: Image) -> Image:
        """Return a handle that does not hold the picture's bytes. Read it only after `flush`."""
        if isinstance(image.content, FileRange):
            return image
        with self._lock:
            if image.digest not in self._stored:
                self._stored[image.digest] = replace(image, content=self._append(image.content))
            return self._stored[image.digest]

    def _append(self, content: bytes) -> FileRange:
        try:
            file = self._file = self._file or self._create()
            place = FileRange(file.name, file.tell(), len(content))
            file.write(content)
        except OSError as error:
            raise self._failure(error) from error
        return place

    def _create(self) -> BinaryIO:
        # The name is new, so that no node of a network file system has an older file in its cache.
        self._folder = tempfile.mkdtemp(prefix=f"{PREFIX}-", dir=self._parent)
        file = open(os.path.join(self._folder, "pack"), "wb")  # noqa: SIM115
        file.write(HEADER)
        return file

    def flush(self) -> None:
        """Let other processes and nodes read what has been stored."""
        try:
            if self._file:
                self._file.flush()
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> InputError:
        return InputError(f"cannot copy the rows' images into {self._parent}: {error.strerror}")

    def close(self) -> None:
        """Delete the file."""
        if self._file:
            with suppress(OSError):
                self._file.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def own_file(image: Image) -> str | None:
    """Return the path of a picture that is a file by itself."""
    content = image.content
    return content.path if isinstance(content, FileRange) and content.offset == 0 else None
