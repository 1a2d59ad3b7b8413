"""Cutting a batch into micro-batches, and packing each into one sequence of tokens."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.job.role import Budget
from hybrid3d.kernels.attention import Attention, Tiles
from hybrid3d.kernels.attention_tiles import Tiling, tiles
from hybrid3d.parallel_state.layout import Layout, Split

PADDING_RUN = 128  # padding attends to itself, so it is cut into runs that cost little
TOLERATED_PADDING = 0.03
PLAIN_TILING, WHOLE = Tiling(), Split(0, 1)

PrefixGroup = list[int]  # the indices of trajectories that share one pass over their prompt
MicroBatchPlan = list[PrefixGroup]
Trajectories = Sequence[Trajectory] | Mapping[int, Trajectory]


def _input_length(trajectory: Trajectory) -> int:
    """Count the response tokens that go into the model; nothing is predicted from the last."""
    return max(0, trajectory.length - 1)


def count_tokens(trajectories: Trajectories, prefix_group: PrefixGroup) -> int:
    """Return the packed length of responses that share a prompt, counting the prompt once."""
    prompt = trajectories[prefix_group[0]].prompt
    return len(prompt.ids) + sum(_input_length(trajectories[i]) for i in prefix_group)


def _prefix_groups(
    trajectories: Trajectories, indices: Sequence[int], limit: float
) -> tuple[list[PrefixGroup], list[int]]:
    """Split each prompt's responses into lists that share one copy of the prompt when packed.

    Each list of indices packs into at most `limit` tokens, or else has a single response. Responses
    that began under different weights stay apart, as the prompt's expert routing may differ.
    """
    prefix_groups, sizes = list[PrefixGroup](), list[int]()
    previous: Trajectory | None = None
    for index in indices:
        each = trajectories[index]
        more = _input_length(each)
        shares = previous and each.version == previous.version and each.shares_prompt_with(previous)
        if not shares or sizes[-1] + more > limit:
            prefix_groups.append([])
            sizes.append(len(each.prompt.ids))
        prefix_groups[-1].append(index)
        sizes[-1] += more
        previous = each
    return prefix_groups, sizes


def _spread(sizes: Sequence[int], bins: int, most: float = np.inf) -> list[list[int]]:
    """Balance items over `bins` by size, at most `most` in each, and return each bin's indices.

    The largest item goes first, and each goes into the lightest bin that still has room.
    """
    contents: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, index) for index in range(bins)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        load, index = heapq.heappop(loads)
        contents[index].append(item)
        if len(contents[index]) < most:
            heapq.heappush(loads, (load + sizes[item], index))
    return contents


def plan_micro_batches(
    trajectories: Sequence[Trajectory], budget: Budget, layout: Layout, share_prompts: bool
) -> list[list[MicroBatchPlan]]:
    """Return each DP rank's micro-batches: equally many, with about equal numbers of tokens.

    A micro-batch is a list of lists of trajectory indices that share a prompt, and may be empty. It
    exceeds a token budget only if a single trajectory is longer than that budget.
    """
    dp, pp = layout.cp_groups, layout.pp
    multiple = dp * (pp if layout.chunks > 1 else 1)  # the interleaved schedule needs whole rounds
    live = [index for index, trajectory in enumerate(trajectories) if trajectory.trained_length]
    if budget.sequences:
        runs = [live[i : i + budget.sequences] for i in range(0, len(live), budget.sequences)]
        runs += [[] for _ in range(-len(runs) % multiple if runs else multiple)]
        cut = [_prefix_groups(trajectories, run, np.inf if share_prompts else -1) for run in runs]
        plans, loads = [plan for plan, _ in cut], [sum(sizes) for _, sizes in cut]
    else:
        plans, loads = _fill_by_tokens(
            trajectories, live, budget.tokens, layout, multiple, share_prompts
        )
    return [[plans[i] for i in own] for own in _spread(loads, dp, most=len(plans) // dp)]


def _fill_by_tokens(
    trajectories: Sequence[Trajectory],
    live: list[int],
    budget: int,
    layout: Layout,
    multiple: int,
    share: bool,
) -> tuple[list[MicroBatchPlan], list[int]]:
    """Return the fewest micro-batches that keep to the token budget, and the tokens in each."""
    fair_share = sum(_prefix_groups(trajectories, live, np.inf)[1]) / multiple
    limit = min(budget, fair_share) if share else -1
    prefix_groups, sizes = _prefix_groups(trajectories, live, limit)
    needed = -(-sum(min(size, budget) for size in sizes) // budget)
    full_pipeline = min(layout.pp, len(prefix_groups) // layout.cp_groups) * layout.cp_groups
    count = max(1, needed, full_pipeline)
    while True:
        count += -count % multiple
        bins = _spread(sizes, count)
        loads = [sum(sizes[i] for i in items) for items in bins]
        if all(len(items) == 1 or load <= budget for items, load in zip(bins, loads, strict=True)):
            return [[prefix_groups[i] for i in sorted(items)] for items in bins], loads
        count += 1 + count // 32


def row_multiple(layout: Layout) -> int:
    """Return what a row's length is a multiple of. TP and CP split it evenly, and FP8 needs 16."""
    return 16 * layout.tp * layout.cp


def padded_lengths(
    trajectories: Sequence[Trajectory], plans: Sequence[MicroBatchPlan], layout: Layout
) -> list[int]:
    """Return the padded length of each of a rank's micro-batches.

    With unequal lengths, pipeline stages must exchange tensor shapes and wait for them. So the
    lengths are made equal where that adds little padding, and always for the interleaved schedule,
    which requires it.
    """
    multiple = row_multiple(layout)
    tokens = [
        sum(count_tokens(trajectories, prefix_group) for prefix_group in plan) for plan in plans
    ]
    rows = [max(1, -(-count // multiple)) * multiple for count in tokens]
    cheap = max(rows) * len(rows) <= (1 + TOLERATED_PADDING) * sum(rows)
    return [max(rows)] * len(rows) if layout.chunks > 1 or (layout.pp > 1 and cheap) else rows


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch packed into one sequence on the device. "Rows" are its token positions.

    Under CP, the rows and the labels are this rank's run of them. `attention`, `tokens` and
    `lengths` still describe the whole micro-batch.
    """

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    attention: Attention
    label_rows: Tensor  # [trained tokens]: the row that predicts each
    labels: Tensor  # [trained tokens]
    tokens: Tensor  # [trained tokens]: the place of each in this rank's columns
    lengths: Tensor  # [trajectories]: trained tokens in each
    # The experts to replay, as [rows, routed layers, top k]. They stay on the host until needed.
    routing: Tensor | None
    routed_layers: Sequence[int]  # the places of this rank's layers among the expert layers
    other_labels: Tensor | None = None  # [trained tokens, k]: more ids to give log-probs for
    label_places: Tensor | None = None  # under CP, the places of this rank's labels among all

    def own(self, per_token: Tensor) -> Tensor:
        """Reduce a tensor over all of the trained tokens to those of this rank's labels."""
        return per_token if self.label_places is None else per_token[self.label_places]


def pack(
    trajectories: Trajectories,
    first_tokens: Mapping[int, int],
    plan: MicroBatchPlan,
    length: int,
    device: torch.device,
    routed_layers: Sequence[int] = (),
    tilings: Iterable[Tiling] = (PLAIN_TILING,),
    own_run: Split = WHOLE,
) -> MicroBatch:
    """Pack the planned trajectories into one sequence of `length` tokens, padding included.

    Each shared prompt appears once, followed by its responses. `first_tokens[i]` is the index of
    trajectory i's first trained token in this rank's per-token tensors. The trajectories' expert
    routing covers the MoE layers in `routed_layers`.
    """
    ids, positions, keys, label_rows, labels, tokens = (list[np.ndarray]() for _ in range(6))
    query_ends, rows = [0], 0

    def append(new_ids: np.ndarray, position: int) -> np.ndarray:
        nonlocal rows
        ids.append(new_ids)
        positions.append(np.arange(position, position + len(new_ids)))
        rows += len(new_ids)
        return np.arange(rows - len(new_ids), rows)

    routed = []  # rows, and their experts
    for prefix_group in plan:
        prompt_rows = append(trajectories[prefix_group[0]].prompt.ids, 0)
        if len(prefix_group) > 1:  # a run of its own, or a response's NaN would reach it
            query_ends.append(rows)
            keys.append(prompt_rows)
        for index in prefix_group:
            trajectory = trajectories[index]
            own_rows = append(trajectory.tokens.ids[:-1], len(prompt_rows))
            if trajectory.routing is not None:
                routed.append((np.concatenate([prompt_rows, own_rows]), trajectory.routing))
            if rows > query_ends[-1]:  # a lone response's run has the prompt's queries too
                query_ends.append(rows)
                keys.append(np.concatenate([prompt_rows, own_rows]))
            label_rows.append(np.concatenate([prompt_rows[-1:], own_rows])[trajectory.tokens.mask])
            labels.append(trajectory.tokens.ids[trajectory.tokens.mask])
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
    )
    start, stop = (length // own_run.parts * (own_run.part + end) for end in (0, 1))
    all_rows, all_labels = (np.concatenate([np.empty(0, int), *x]) for x in (label_rows, labels))
    places = np.flatnonzero((start <= all_rows) & (all_rows < stop))
    return MicroBatch(
        joined([np.concatenate(ids)[start:stop]]),
        joined([np.concatenate(positions)[start:stop]]),
        attention,
        joined([all_rows[places] - start]),
        joined([all_labels[places]]),
        joined(tokens),
        joined([[len(own) for own in labels]]),
        _routing(routed, length)[start:stop] if routed else None,
        routed_layers,
        label_places=joined([places]) if own_run.parts > 1 else None,
    )


def _routing(routed: list[tuple[np.ndarray, np.ndarray]], length: int) -> Tensor:
    table = np.full((length, *routed[0][1].shape[1:]), -1, np.int16)
    for rows, experts in routed:
        table[rows] = experts
    return torch.from_numpy(table)
