"""Keeps a few whole groups of each step and validation, so that the report always has samples."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from hybrid3d.batch.segments import split
from hybrid3d.batch.trajectory import Group, Trajectory
from hybrid3d.masking import mask, mask_data
from hybrid3d.monitor import excerpts
from hybrid3d.monitor.episodes import prompt_text, turns_of
from hybrid3d.monitor.excerpts import STEP_BYTES, GroupExcerpt, Response, StepExcerpt
from hybrid3d.monitor.images import labelled_text, thumbnails_of, within_bytes
from hybrid3d.monitor.selection import Outline, in_reading_order
from hybrid3d.runs.folder import KEPT_SAMPLES
from hybrid3d.vision.image import Image

if TYPE_CHECKING:  # `hybrid3d report` starts faster without torch.
    from hybrid3d.parallel_state.world import World

log = logging.getLogger(__name__)

Kind = Literal["training", "validation"]
Decode = Callable[[np.ndarray], str]

MIN_GROUPS = 4  # Ordinary groups fill up to this number.
MAX_GROUPS = 128
MAX_THUMBNAILS = 16  # that a rank makes of one step
THUMBNAIL_BYTES = 128 * 2**10  # of one step
RUN_BYTES = 64 * 2**20  # for each kind
RECENT_STEPS = 20  # Thinning spares these, and the first step.


def kept_files(run: Path, kind: Kind) -> dict[int, Path]:
    """Return the files of one kind that a run has kept, by step."""
    paths = (run / KEPT_SAMPLES).glob(f"*.{kind}.json")
    steps = {path: path.name.removesuffix(f".{kind}.json") for path in paths}
    return {int(step): path for path, step in steps.items() if step.isdecimal()}


class SampleKeeper:
    """Writes `kept_samples/STEP.KIND.json` in a run's folder. A failure to write only warns."""

    def __init__(self, run: Path, kind: Kind, decode: Decode, world: "World") -> None:
        self._run = run
        self._kind = kind
        self._decode = decode
        self._world = world
        self._has_warned = False

    def keep(self, step: int, trajectories: Sequence[Trajectory]) -> None:
        """Write the excerpt of a step's responses. Every rank must call this."""
        excerpt = self._gather_excerpt(trajectories)
        if excerpt is None:
            return
        try:
            self._write(step, excerpt)
            self._thin_out()
        except OSError as error:
            if not self._has_warned:
                log.warning(f"cannot keep samples in {self._run / KEPT_SAMPLES}: {error.strerror}")
            self._has_warned = True

    def _gather_excerpt(self, trajectories: Sequence[Trajectory]) -> StepExcerpt | None:
        """Return the excerpt on rank 0. All ranks choose alike, and each sends its own texts."""
        groups = [list(members) for _, members in groupby(trajectories, attrgetter("group"))]
        outlines = [_outline(group) for group in groups]
        candidates = enumerate(islice(in_reading_order(outlines), MAX_GROUPS))
        chosen = {index: why for place, (index, why) in candidates if why or place < MIN_GROUPS}
        own = {
            (index, number): _response(each, self._decode)
            for index in chosen
            for number, each in enumerate(groups[index])
            if each.owner == self._world.rank
        }
        images = self._own_images(groups[index] for index in chosen)
        shares = self._world.gather_on_rank0((own, thumbnails_of(images, MAX_THUMBNAILS)))
        if self._world.rank > 0:
            return None

        responses = {key: response for share, _ in shares for key, response in share.items()}
        shown = []
        for index, why in chosen.items():
            prompt = groups[index][0].prompt
            group = GroupExcerpt(
                source=excerpts.source_name(prompt.data_source),
                why=why,
                input=mask(labelled_text(prompt.ids, prompt.images, self._decode)),
                truth=excerpts.as_text(mask_data(prompt.ground_truth)),
                responses=[responses[index, number] for number in range(len(groups[index]))],
            )
            shown.append(group)
        shown = excerpts.shorten(shown, STEP_BYTES)
        shown = excerpts.first_that_fit(shown, STEP_BYTES) or shown[:1]
        excerpt = excerpts.step_excerpt(outlines, len(trajectories), shown)
        if made := {name: data for _, share in shares for name, data in share.items()}:
            excerpt["thumbnails"] = within_bytes(made, shown, THUMBNAIL_BYTES)
        return excerpt

    def _own_images(self, groups: Iterable[Group]) -> Iterator[Image]:
        """Yield the images of this rank's responses. A prompt's count with its first response."""
        for group in groups:
            for number, each in enumerate(group):
                if each.owner == self._world.rank:
                    placed = each.images if number else each.prompt.images + each.images
                    yield from (image for image, _ in placed)

    @cached_property
    def _sizes(self) -> dict[int, int]:
        """The bytes of each step's file. The folder is listed only once."""
        files = kept_files(self._run, self._kind)
        return {step: path.stat().st_size for step, path in files.items()}

    def _path(self, step: int) -> Path:
        return self._run / KEPT_SAMPLES / f"{step}.{self._kind}.json"

    def _write(self, step: int, excerpt: StepExcerpt) -> None:
        path = self._path(step)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(".partial")  # A report may be reading the folder.
        size = partial.write_text(excerpts.as_json(excerpt))
        partial.replace(path)
        self._sizes[step] = size

    def _thin_out(self) -> None:
        """Delete old steps while the files are too large: odd steps first, then 2, 6, 10, ..."""
        while sum(self._sizes.values()) > RUN_BYTES:
            old_steps = sorted(self._sizes)[1:-RECENT_STEPS]
            if not old_steps:
                return
            step = min(old_steps, key=lambda step: step & -step)  # its lowest set bit
            self._path(step).unlink(missing_ok=True)
            del self._sizes[step]


def _outline(group: Group) -> Outline:
    return Outline(
        source=group[0].prompt.data_source,
        scores=[each.score for each in group if math.isfinite(each.score)],
        longest=max(each.response_length for each in group),
        failed=any(each.scored and not each.has_true_score for each in group),
    )


def _response(trajectory: Trajectory, decode: Decode) -> Response:
    failure = trajectory.episode.failure if trajectory.episode else None
    response = Response(
        score=excerpts.finite(trajectory.score),
        advantage=excerpts.finite(trajectory.advantage),
        tokens=trajectory.response_length,
        finish_reason=trajectory.finish_reason,
        failure=failure or trajectory.reward.error,
        components=excerpts.components_of(trajectory.reward.logged),
        turns=excerpts.numbered(_turns(trajectory, decode)),
    )
    return excerpts.cut_response(mask_data(response))  # A secret that is cut would not be found.


def _turns(trajectory: Trajectory, decode: Decode) -> list[dict[str, str]]:
    if not trajectory.episode:
        return [{"role": "assistant", "content": trajectory.text or decode(trajectory.tokens.ids)}]
    first, *later = split(trajectory)
    turns = turns_of(first, decode)
    for segment in later:
        turns.append({"role": "history", "content": prompt_text(segment, decode)})
        turns += turns_of(segment, decode)
    return turns
