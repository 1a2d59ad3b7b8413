"""Packing a micro-batch into one sequence of tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.sample import Sample
from hybrid3d.kernels.attention import Attention, Block, Tiles
from hybrid3d.kernels.attention_tiles import Tiling, tiles
from hybrid3d.models.vision import VisionSpec
from hybrid3d.parallel_state.layout import Split
from hybrid3d.training.micro_batches import MicroBatchPlan
from hybrid3d.vision.image import Image, Images, between, rope_positions

PADDING_RUN = 128  # padding attends to itself, so it is cut into runs that cost little
PLAIN_TILING = Tiling()
WHOLE = Split(0, 1)


class ImageRows(NamedTuple):
    image: Image
    rows: np.ndarray  # of its tokens; under CP, some may lie outside of this rank's


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch packed into one sequence on the device. "Rows" are its token positions.

    Under CP, the rows and the labels are this rank's run of them. `attention`, `tokens` and
    `lengths` still describe the whole micro-batch.
    """

    ids: Tensor  # [rows]
    positions: Tensor  # [rows], or [3, rows] for images under M-RoPE
    attention: Attention
    label_rows: Tensor  # [trained tokens]: the row that predicts each
    labels: Tensor  # [trained tokens]
    tokens: Tensor  # [trained tokens]: the place of each in this rank's columns
    lengths: Tensor  # [samples]: trained tokens in each
    # The experts to replay, as [rows, routed layers, top k]. They stay on the host until needed.
    routing: Tensor | None
    routed_layers: Sequence[int]  # the places of this rank's layers among the expert layers
    other_labels: Tensor | None = None  # [trained tokens, k]: more ids to give log-probs for
    label_places: Tensor | None = None  # under CP, the places of this rank's labels among all
    group_sizes: Tensor | None = None  # [groups]: samples in each, if the loss needs whole groups
    images: Sequence[ImageRows] = ()

    def own(self, per_token: Tensor) -> Tensor:
        """Reduce a tensor over all of the trained tokens to those of this rank's labels."""
        return per_token if self.label_places is None else per_token[self.label_places]


class _Sequence(NamedTuple):
    """Says where a sample with images lies in a micro-batch."""

    rows: np.ndarray  # of all its tokens but the last
    images: Images
    shared: int  # An earlier sample has already put this many of its first tokens there.

    @property
    def fed_images(self) -> Images:
        """Its images, but for one that ends it, on which no output depends."""
        return tuple(each for each in self.images if each.end <= len(self.rows))

    @property
    def new_images(self) -> Images:
        return between(self.fed_images, self.shared, len(self.rows))

    def runs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the length of each new run of image tokens, and the rows up to its end."""
        for each in self.new_images:
            length = each.image.tokens.run_length
            for start in each.starts:
                yield length, self.rows[: start + length]


def pack(
    samples: Sequence[Sample] | Mapping[int, Sample],
    first_tokens: Mapping[int, int],
    plan: MicroBatchPlan,
    length: int,
    device: torch.device,
    routed_layers: Sequence[int] = (),
    tilings: Iterable[Tiling] = (PLAIN_TILING,),
    own_run: Split = WHOLE,
    tower: VisionSpec | None = None,
) -> MicroBatch:
    """Pack the planned samples into one sequence of `length` tokens, padding included.

    Each sample adds only the tokens that it does not share with the one before. `first_tokens[i]`
    is the index of sample i's first trained token in this rank's per-token tensors. The samples'
    expert routing covers the MoE layers in `routed_layers`.
    """
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    label_rows: list[np.ndarray] = []
    labels: list[np.ndarray] = []
    tokens: list[np.ndarray] = []
    rows = 0

    def append(new_ids: np.ndarray, position: int) -> np.ndarray:
        nonlocal rows
        ids.append(new_ids)
        positions.append(np.arange(position, position + len(new_ids)))
        rows += len(new_ids)
        return np.arange(rows - len(new_ids), rows)

    routed = []  # rows, and their experts
    sequences: list[_Sequence] = []  # those with images
    paths = [np.empty(0, int)]  # the rows of each sample's tokens
    for index, shared in plan:
        sample = samples[index]
        path = np.concatenate([paths[-1][:shared], append(sample.input_ids(shared), shared)])
        paths.append(path)
        if sample.routing is not None:
            routed.append((path, sample.routing))
        if sample.images:
            sequences.append(_Sequence(path, sample.images, shared))
        label_rows.append(path[len(sample.prefix) - 1 :][sample.mask])
        labels.append(sample.ids[sample.mask])
        tokens.append(first_tokens[index] + np.arange(len(labels[-1])))
    keys = _attention_runs(plan, paths[1:])
    query_ends = [0, *(int(each[-1]) + 1 for each in keys)]
    while padding := min(length - rows, PADDING_RUN):
        keys.append(append(np.zeros(padding, np.int64), 0))
        query_ends.append(rows)

    def joined(parts: Sequence[Sequence[int] | np.ndarray], dtype: type = np.int64) -> Tensor:
        whole: np.ndarray = np.concatenate(
            [np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe"
        )
        return torch.from_numpy(whole).to(device, non_blocking=True)

    def on_device(tiling: Tiling) -> Tiles:
        found = tiles(query_ends, keys, tiling)

        def table(rows: np.ndarray) -> Tensor:
            return joined([rows.ravel()], np.int32).view(rows.shape)

        shared = None if found.shared is None else table(found.shared)
        return Tiles(table(found.queries), table(found.keys), found.long_sequences, shared)

    all_positions = np.concatenate(positions)
    if sequences and tower and tower.rope_axes:
        all_positions = np.tile(all_positions, (3, 1))
        for each in sequences:
            all_positions[:, each.rows] = rope_positions(len(each.rows), each.fed_images)
    blocks = []
    if tower and tower.bidirectional:
        blocks = [Block(size, joined([seen])) for each in sequences for size, seen in each.runs()]

    key_ends = np.cumsum([0, *map(len, keys)]).tolist()
    attention = Attention(
        query_ends,
        key_ends,
        joined([query_ends], np.int32),
        joined([key_ends], np.int32),
        int(np.diff(query_ends).max()),
        max(map(len, keys)),
        joined(keys) if key_ends[-1] > rows else None,
        {tiling: on_device(tiling) for tiling in tilings},
        blocks,
    )
    run_length = length // own_run.parts
    start = run_length * own_run.part
    stop = start + run_length
    all_rows = np.concatenate([np.empty(0, int), *label_rows])
    all_labels = np.concatenate([np.empty(0, int), *labels])
    places = np.flatnonzero((start <= all_rows) & (all_rows < stop))
    return MicroBatch(
        joined([np.concatenate(ids)[start:stop]]),
        joined([all_positions[..., start:stop].ravel()]).view(*all_positions.shape[:-1], -1),
        attention,
        joined([all_rows[places] - start]),
        joined([all_labels[places]]),
        joined(tokens),
        joined([[len(own) for own in labels]]),
        _routing(routed, length)[start:stop] if routed else None,
        routed_layers,
        label_places=joined([places]) if own_run.parts > 1 else None,
        images=[
            ImageRows(x.image, each.rows[x.places] - start)
            for each in sequences
            for x in each.new_images
        ],
    )


def _attention_runs(plan: MicroBatchPlan, paths: list[np.ndarray]) -> list[np.ndarray]:
    """Return the keys of each run of queries, which are the last of those keys.

    A run ends wherever the tree branches, or else one sample's NaN would reach the others.
    """
    forks = [
        path[branch.shared - 1] for branch, path in zip(plan, paths, strict=True) if branch.shared
    ]
    last_rows = np.unique([*forks, *(path[-1] for path in paths)]).astype(int)
    keys = []
    for branch, path in zip(plan, paths, strict=True):
        if branch.shared == len(path):
            continue
        first = path[branch.shared]
        low, high = np.searchsorted(last_rows, [first, path[-1] + 1])
        keys += [path[: branch.shared + last - first + 1] for last in last_rows[low:high]]
    return keys


def _routing(routed: list[tuple[np.ndarray, np.ndarray]], length: int) -> Tensor:
    table = np.full((length, *routed[0][1].shape[1:]), -1, np.int16)
    for rows, experts in routed:
        table[rows] = experts
    return torch.from_numpy(table)
