"""Draws prompts under `data.train_weights` and `data.skip_solved`."""

import base64
import logging
import zlib
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from hybrid3d.config.schema import Data
from hybrid3d.data.shares import next_turns
from hybrid3d.errors import InputError

log = logging.getLogger(__name__)

GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples are spread evenly between whole numbers.


class Cursor(BaseModel):
    """How far a run has come in one stream of prompts."""

    rows: NonNegativeInt
    passes: NonNegativeInt = 0  # that are finished
    seen: NonNegativeInt = 0  # prompts of this pass, drawn or skipped
    seed: NonNegativeInt | None = None  # of this pass's order, unless it is the file's
    taken: NonNegativeInt = 0  # prompts that were drawn under the present weights


class MixState(BaseModel):
    """All that a checkpoint needs to go on drawing the same prompts."""

    weights: list[float]
    cursors: list[Cursor] = Field(min_length=1)
    solved: str = ""  # a bit for each prompt, compressed and in base64


class Stream:
    """Goes through some prompts again and again, in a new order each time."""

    def __init__(self, places: np.ndarray, number: int, seed: int | None) -> None:
        self._places = places
        self._number = number
        self._seed = seed
        self.move_to(Cursor(rows=len(places), seed=seed))

    def move_to(self, cursor: Cursor) -> None:
        self.cursor = cursor.model_copy()
        self._order = self._places.copy()
        if cursor.seed is not None:  # A lone stream's passes are in the order of plain epochs.
            entropy = [cursor.seed, cursor.passes, self._number]
            np.random.default_rng(entropy if self._number else entropy[:2]).shuffle(self._order)

    def next_place(self) -> int:
        if self.cursor.seen >= self.cursor.rows:
            fresh = {"passes": self.cursor.passes + 1, "seen": 0, "seed": self._seed}
            self.move_to(self.cursor.model_copy(update=fresh))
        self.cursor.seen += 1
        return int(self._order[self.cursor.seen - 1])


class Mix:
    """Has a stream for each weighted file, or else one for all, and skips solved prompts in them.

    A solved prompt gives way to the next of its own stream, so skipping changes no file's share.
    """

    def __init__(self, data: Data, rows: int, files: np.ndarray | None) -> None:
        """Under weights, `files` has the number of each prompt's file."""
        self._weights = data.train_weights or [1.0]
        self._drawn_share = 1 - data.skip_solved
        self._solved = np.zeros(rows, bool)
        if files is None:
            files = np.zeros(rows, np.int32)
        seed = data.seed if data.shuffle else None
        self._streams = [
            Stream(np.flatnonzero(files == number), number, seed)
            for number in range(len(self._weights))
        ]
        for name, weight, size in zip(data.train_files, self._weights, self.sizes, strict=False):
            if weight and not size:
                raise InputError(
                    f"data.train_weights gives {name} a share, but none of its rows is left after "
                    "data.train_max_samples and data.filter_overlong_prompts"
                )

    @property
    def sizes(self) -> list[int]:
        return [stream.cursor.rows for stream in self._streams]

    @property
    def solved_ratio(self) -> float:
        return float(self._solved.mean())

    def draw(self, count: int) -> np.ndarray:
        """Return the indices of the next `count` prompts."""
        taken = [stream.cursor.taken for stream in self._streams]
        files = next_turns(self._weights, taken, count)
        return np.array([self._next_of(self._streams[file]) for file in files], np.int64)

    def _next_of(self, stream: Stream) -> int:
        place = stream.next_place()
        while self._solved[place] and not self._is_due(place, stream.cursor.passes):
            place = stream.next_place()
        stream.cursor.taken += 1
        return place

    def _is_due(self, place: int, passes: int) -> bool:
        """Tell whether a solved prompt is drawn in this pass. Its turns come at even intervals."""
        phase = place * GOLDEN_RATIO % 1
        return int(phase + (passes + 1) * self._drawn_share) > int(
            phase + passes * self._drawn_share
        )

    def note(self, solved: Mapping[int, bool]) -> None:
        """Record, by their indices, whether these prompts' latest groups were all right."""
        self._solved[list(solved)] = list(solved.values())

    def state(self) -> MixState:
        cursors = [stream.cursor.model_copy() for stream in self._streams]
        state = MixState(weights=self._weights, cursors=cursors)
        if self._solved.any():
            bits = np.packbits(self._solved).tobytes()
            state.solved = base64.b64encode(zlib.compress(bits, 1)).decode()
        return state

    def resume(self, saved: MixState) -> None:
        """Go on from a checkpoint that was trained on the same prompts."""
        if saved.solved:
            self._solved = _unpacked(saved.solved, len(self._solved))
        if [cursor.rows for cursor in saved.cursors] != self.sizes:
            log.warning(
                "data.train_weights was not set for these files before, or is not now: each starts "
                "a new pass, so prompts of the last one may come again"
            )
            passes = max(cursor.passes for cursor in saved.cursors) + 1
            for stream in self._streams:
                stream.move_to(stream.cursor.model_copy(update={"passes": passes}))
            return
        for stream, cursor in zip(self._streams, saved.cursors, strict=True):
            stream.move_to(cursor)
            if saved.weights != self._weights:  # The new shares owe nothing to the old ones.
                stream.cursor.taken = 0


def _unpacked(text: str, rows: int) -> np.ndarray:
    try:
        bits = zlib.decompress(base64.b64decode(text))
    except (ValueError, zlib.error) as error:
        raise InputError(f"checkpoint.json is damaged: data.mix.solved: {error}") from None
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=rows).astype(bool)


def describe_shares(data: Data, sizes: list[int]) -> list[str]:
    """Return a line for each weighted file, which shows how often its rows are repeated."""
    lines = []
    for name, weight, size in zip(data.train_files, data.train_weights, sizes, strict=False):
        share = weight / sum(data.train_weights)
        passes = share * sum(sizes) / size if size else 0
        lines.append(f"{share:.1%} from {name}: {size} rows, {passes:.3g} passes in an epoch")
    return lines
