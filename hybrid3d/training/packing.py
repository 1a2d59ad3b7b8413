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

    Each shared prefix appears once, followed by the rest of each of its samples. `first_tokens[i]`
    is the index of sample i's first trained token in this rank's per-token tensors. The samples'
    expert routing covers the MoE layers in `routed_layers`.
    """
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    label_rows: list[np.ndarray] = []
    labels: list[np.ndarray] = []
    tokens: list[np.ndarray] = []
    query_ends = [0]
    rows = 0

    def append(new_ids: np.ndarray, position: int) -> np.ndarray:
        nonlocal rows
        ids.append(new_ids)
        positions.append(np.arange(position, position + len(new_ids)))
        rows += len(new_ids)
        return np.arange(rows - len(new_ids), rows)

    routed = []  # rows, and their experts
    sequences: list[_Sequence] = []  # those with images
    for prefix_group in plan:
        prefix_rows = append(samples[prefix_group[0]].prefix, 0)
        if len(prefix_group) > 1:  # a run of its own, or a sample's NaN would reach it
            query_ends.append(rows)
            keys.append(prefix_rows)
        for index in prefix_group:
            sample = samples[index]
            own_rows = append(sample.ids[:-1], len(prefix_rows))
            if sample.routing is not None:
                routed.append((np.concatenate([prefix_rows, own_rows]), sample.routing))
            if sample.images:
                shared = 0 if index == prefix_group[0] else len(prefix_rows)
                sequence_rows = np.concatenate([prefix_rows, own_rows])
                sequences.append(_Sequence(sequence_rows, sample.images, shared))
            if rows > query_ends[-1]:  # a lone sample's run has the prefix's queries too
                query_ends.append(rows)
                keys.append(np.concatenate([prefix_rows, own_rows]))
            label_rows.append(np.concatenate([prefix_rows[-1:], own_rows])[sample.mask])
            labels.append(sample.ids[sample.mask])
            tokens.append(first_tokens[index] + np.arange(len(labels[-1])))
    while padding := min(length - rows, PADDING_RUN):
        keys.append(append(np.zeros(padding, np.int64), 0))
        query_ends.append(rows)

    def joined(parts: Sequence[Sequence[int] | np.ndarray], dtype: type = np.int64) -> Tensor:
        whole: np.ndarray = np.concatenate(
            [np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe"
        )
        return torch.from_numpy(whole).to(device, non_blocking=True)

    def on_device(tiling: Tiling) -> Tiles:
        of_queries, of_keys, long_sequences = tiles(query_ends, keys, tiling)
        tables = [joined([each.ravel()], np.int32).view(-1, 5) for each in (of_queries, of_keys)]
        return Tiles(tables[0], tables[1], long_sequences)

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


def _routing(routed: list[tuple[np.ndarray, np.ndarray]], length: int) -> Tensor:
    table = np.full((length, *routed[0][1].shape[1:]), -1, np.int16)
    for rows, experts in routed:
        table[rows] = experts
    return torch.from_numpy(table)
