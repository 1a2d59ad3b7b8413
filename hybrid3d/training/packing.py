"""Packing a micro-batch into one sequence of tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.sample import Sample
from hybrid3d.kernels.attention import Attention, Blocks, Tiles
from hybrid3d.kernels.attention_tiles import Tiling, tiles
from hybrid3d.kernels.delta_rule import Sequences
from hybrid3d.models.vision import VisionSpec
from hybrid3d.parallel_state.layout import Split
from hybrid3d.training.micro_batches import MicroBatchPlan
from hybrid3d.training.packed_images import (
    ImageRows,
    SampleWithImages,
    image_rows,
    image_runs,
    mrope_positions,
)
from hybrid3d.training.packed_recurrence import Recurrence, recurrence

PADDING_RUN = 128  # padding attends to itself, so it is cut into runs that cost little
PLAIN_TILING = Tiling()
WHOLE = Split(0, 1)


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch packed into one sequence on the device. "Rows" are its token positions.

    Under CP, the rows and the labels are this rank's run of them. `attention`, `recurrence`,
    `tokens` and `lengths` still describe the whole micro-batch.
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
    recurrence: Recurrence | None = None

    def own(self, per_token: Tensor) -> Tensor:
        """Reduce a tensor over all of the trained tokens to those of this rank's labels."""
        return per_token if self.label_places is None else per_token[self.label_places]


class _Rows:
    """Collects a micro-batch's tokens, one run after another."""

    def __init__(self) -> None:
        self.count = 0
        self.ids: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []

    def append(self, ids: np.ndarray, position: int) -> np.ndarray:
        """Add tokens whose first has this position, and return their rows."""
        self.ids.append(ids)
        self.positions.append(np.arange(position, position + len(ids)))
        self.count += len(ids)
        return np.arange(self.count - len(ids), self.count)


def pack(
    samples: Sequence[Sample] | Mapping[int, Sample],
    first_tokens: Mapping[int, int],
    plan: MicroBatchPlan,
    length: int,
    device: torch.device,
    routed_layers: Sequence[int] = (),
    tilings: Collection[Tiling] = (PLAIN_TILING,),
    own_run: Split = WHOLE,
    tower: VisionSpec | None = None,
    taps: int = 0,
) -> MicroBatch:
    """Pack the planned samples into one sequence of `length` tokens, padding included.

    Each sample adds only the tokens that it does not share with the one before. `first_tokens[i]`
    is the index of sample i's first trained token in this rank's per-token tensors. The samples'
    expert routing covers the MoE layers in `routed_layers`. `taps` is the width of the recurrent
    layers' convolution, if there are any.
    """
    rows = _Rows()
    label_rows = []
    labels = []
    tokens = []
    routed = []  # rows, and their experts
    with_images = []
    paths = []  # the rows of each sample's tokens
    path = np.empty(0, int)
    for index, shared in plan:
        sample = samples[index]
        path = np.concatenate([path[:shared], rows.append(sample.input_ids(shared), shared)])
        paths.append(path)
        if sample.routing is not None:
            routed.append((path, sample.routing))
        if sample.images:
            with_images.append(SampleWithImages(path, sample.images, shared))
        label_rows.append(path[len(sample.prefix) - 1 :][sample.mask])
        labels.append(sample.ids[sample.mask])
        tokens.append(first_tokens[index] + np.arange(len(labels[-1])))
    keys = _attention_runs(plan, paths)
    while padding := min(length - rows.count, PADDING_RUN):
        keys.append(rows.append(np.zeros(padding, np.int64), 0))

    positions = _joined(rows.positions)
    if with_images and tower and tower.rope_axes:
        positions = mrope_positions(positions, with_images)
    blocks = list(image_runs(with_images)) if tower and tower.bidirectional else []

    run_length = length // own_run.parts
    start = run_length * own_run.part
    stop = start + run_length
    all_label_rows = _joined(label_rows)
    places = np.flatnonzero((start <= all_label_rows) & (all_label_rows < stop))
    attention = _attention(keys, tilings, blocks, device)
    runs = Sequences(attention.query_ends, attention.cu_seqlens_q)
    return MicroBatch(
        ids=sent(_joined(rows.ids)[start:stop], device),
        positions=sent(positions[..., start:stop], device),
        attention=attention,
        label_rows=sent(all_label_rows[places] - start, device),
        labels=sent(_joined(labels)[places], device),
        tokens=sent(_joined(tokens), device),
        lengths=sent([len(own) for own in labels], device),
        routing=_routing(routed, length)[start:stop] if routed else None,
        routed_layers=routed_layers,
        label_places=sent(places, device) if own_run.parts > 1 else None,
        images=image_rows(with_images, start),
        recurrence=recurrence(keys, runs, taps, partial(_table, device)) if taps else None,
    )


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])


def sent(values: np.ndarray | list[int], device: torch.device, dtype: type = np.int64) -> Tensor:
    """Copy values to the device, without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _table(device: torch.device, values: np.ndarray | list[int]) -> Tensor:
    return sent(values, device, np.int32)


def _attention(
    keys: list[np.ndarray],
    tilings: Collection[Tiling],
    blocks: list[tuple[int, np.ndarray]],
    device: torch.device,
) -> Attention:
    """`keys` has the rows that each run of queries attends to. Each run ends at its last key."""
    query_ends = [0, *(int(each[-1]) + 1 for each in keys)]
    table = partial(_table, device)

    def on_device(tiling: Tiling) -> Tiles:
        found = tiles(query_ends, keys, tiling)
        shared = None if found.shared is None else table(found.shared)
        return Tiles(table(found.queries), table(found.keys), found.long_sequences, shared)

    shares_keys = sum(map(len, keys)) > query_ends[-1]
    windows = {tiling.window for tiling in tilings}
    return replace(
        _sequences(query_ends, keys, device, gathers_keys=shares_keys),
        tiles={tiling: on_device(tiling) for tiling in tilings},
        blocks={window: _blocks(blocks, window, device) for window in windows} if blocks else {},
    )


def _blocks(runs: list[tuple[int, np.ndarray]], window: int | None, device: torch.device) -> Blocks:
    """Describe the runs of `image_runs` for the layers that have this window."""
    queries = [seen[-length:] for length, seen in runs]
    keys = [seen[-(window + length) :] if window else seen for length, seen in runs]
    seqs = _sequences(_ends(queries), keys, device, gathers_keys=True)
    return Blocks(sent(_joined(queries), device), seqs)


def _sequences(
    query_ends: list[int], keys: list[np.ndarray], device: torch.device, gathers_keys: bool
) -> Attention:
    key_ends = _ends(keys)
    return Attention(
        query_ends=query_ends,
        key_ends=key_ends,
        cu_seqlens_q=_table(device, query_ends),
        cu_seqlens_k=_table(device, key_ends),
        max_seqlen_q=int(np.diff(query_ends).max()),
        max_seqlen_k=max(map(len, keys)),
        key_rows=sent(_joined(keys), device) if gathers_keys else None,
        tiles={},
    )


def _ends(parts: list[np.ndarray]) -> list[int]:
    return list(accumulate(map(len, parts), initial=0))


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
