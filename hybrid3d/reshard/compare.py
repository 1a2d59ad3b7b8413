"""Find the first tensor in which vLLM and the trainer differ, without moving any weights."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hybrid3d.models.pieces import Region
from hybrid3d.parallel_state.world import World

Pieces = Iterable[tuple[Region, Tensor]]
MODULUS, CHUNK = 2**64, 2**24


def checksums(pieces: Pieces, dtype: torch.dtype) -> dict[Region, int]:
    """Return a checksum of each tensor slice, such that those of a tensor sum to the tensor's.

    The checksum adds up the elements' bits, each weighted by its position in the whole tensor.
    """
    sums = {}
    for region, values in pieces:
        rows = torch.arange(region.top, region.bottom, device=values.device)[:, None]
        columns = torch.arange(region.left, region.right, device=values.device)
        total, step = 0, max(1, CHUNK // region.columns)
        for own, part in zip(
            rows.split(step), values.view(region.rows, -1).split(step), strict=True
        ):
            bits = part.to(dtype).float().view(torch.int32).long()
            total += int((bits * (own * 2_654_435_761 + columns * 40_503 + 1)).sum())
        sums[region] = total % MODULUS
    return sums


def first_difference(
    names: Iterable[str],
    trained: dict[Region, int],
    generating: dict[Region, int],
    groups: list[list[int]],
    world: World,
) -> str | None:
    """Name the first tensor that differs between trainer and vLLM, or return None. A collective.

    `trained` and `generating` are this rank's checksums by tensor slice. Across the ranks,
    `trained` must cover each element exactly once. In `generating`, several ranks of one of vLLM's
    TP `groups` may report the same slice.
    """
    expected: Counter[str] = Counter()
    for region, value in (pair for each in world.gather(trained) for pair in each.items()):
        expected[region.name] += value
    everyone, wrong = world.gather(generating), dict[str, list[int]]()
    for group in groups:
        found: dict[str, set[tuple[Region, int]]] = defaultdict(set)  # Equal copies count once.
        for region, value in (pair for rank in group for pair in everyone[rank].items()):
            found[region.name].add((region, value))
        for name, parts in found.items():
            if (sum(value for _, value in parts) - expected[name]) % MODULUS:
                wrong.setdefault(name, group)
    return next((f"{name}, on ranks {wrong[name]}" for name in names if name in wrong), None)
