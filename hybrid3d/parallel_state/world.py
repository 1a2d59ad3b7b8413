"""The running job: this rank's device, and the few collectives that all ranks make."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import combinations
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid3d.errors import InputError, StepError
from hybrid3d.parallel_state import nvml
from hybrid3d.parallel_state.environment import Place
from hybrid3d.parallel_state.exchange import exchange_objects
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.parallel_state.store import HOST_TIMEOUT
from hybrid3d.parallel_state.watchdog import Watchdog

T = TypeVar("T")


@dataclass
class World:
    """This rank's device and place in the job, with CPU collectives over all ranks.

    Every rank must call the methods that communicate, such as `gather`, `sum` and `barrier`.
    """

    rank: int
    size: int
    local_size: int
    device: torch.device
    ranks_on_device: int  # on a CPU, the ranks that share the host's memory
    timeout: timedelta
    host_group: Any  # gloo, so that Python objects never pass through GPU memory
    visible_devices: int = 0  # the fewest GPUs that a rank sees; Slurm may show each task one
    nvlink_pairs: frozenset[tuple[int, int]] = frozenset()  # of the ranks whose GPUs NVLink joins
    watchdog: Watchdog = field(default_factory=Watchdog)
    store: Any = None  # torch's key-value store, which all ranks share
    _cp_groups: dict[tuple[int, int], Any] = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return Place(self.rank, self.size, self.rank % self.local_size, self.local_size)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    @property
    def has_gpu_per_rank(self) -> bool:
        return self.device.type == "cuda" and self.ranks_on_device == 1

    def dtype(self, name: str | None) -> torch.dtype:
        """Return the named precision, or the default for this kind of device."""
        return getattr(torch, name or ("bfloat16" if self.device.type == "cuda" else "float32"))

    def has_peer_access(self, groups: list[list[int]]) -> bool:
        """Return whether the ranks of each group can safely read each other's GPU memory.

        They must be on one node, have a GPU each, see all of those, and be joined by NVLink. Over
        PCIe, drivers report peer access that then hangs.
        """
        if self.ranks_on_device > 1 or self.visible_devices < self.local_size:
            return False
        for group in groups:
            if len({rank // self.local_size for rank in group}) > 1:
                return False
            if not self.nvlink_pairs.issuperset(combinations(sorted(group), 2)):
                return False
        return True

    def without_peer_access(self) -> "World":
        """Return a view of this world in which no two ranks have peer access."""
        return replace(self, nvlink_pairs=frozenset())

    def cp_group(self, layout: Layout) -> Any:
        """Return this rank's CP group, or None without CP. The first call is a collective."""
        tp, cp = sizes = layout.tp, layout.cp
        if cp > 1 and sizes not in self._cp_groups:
            firsts = (rank for rank in range(self.size) if layout.own_tokens(rank).part == 0)
            groups = [list(range(first, first + tp * cp, tp)) for first in firsts]
            self._cp_groups[sizes] = dist.new_subgroups_by_enumeration(groups, self.timeout)[0]
        return self._cp_groups.get(sizes)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.watchdog.waiting():
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_on_rank0(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        sources = range(self.size) if self.rank == 0 else ()
        return [each for _, each in sorted(self.exchange([0], sources, lambda _: value).items())]

    def exchange(
        self, destinations: Collection[int], sources: Collection[int], make: Callable[[int], T]
    ) -> dict[int, T]:
        """Send `make(rank)` to each destination, and return what each source has sent."""
        with self.watchdog.waiting():
            return exchange_objects(
                self.host_group, self.rank, self.size, destinations, sources, make
            )

    def agrees_on(self, value: object) -> bool:
        return all(other == value for other in self.gather(value))

    def broadcast_from_rank0(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0 alone. All ranks get its result, or its InputError or StepError."""
        box: list[Any] = [None]
        if self.rank == 0:
            try:
                box[0] = make()
            except (InputError, StepError) as error:
                box[0] = error
        if self.size > 1:
            with self.watchdog.waiting():
                dist.broadcast_object_list(box, src=0, group=self.host_group)
        if isinstance(box[0], InputError | StepError):
            raise box[0]
        return box[0]

    def sum(self, values: Tensor) -> Tensor:
        """Add up a tensor on the CPU over all ranks, in place."""
        return self._all_reduce(values, dist.ReduceOp.SUM)

    def minimum(self, value: int) -> int:
        return int(self._all_reduce(torch.tensor(value, dtype=torch.int64), dist.ReduceOp.MIN))

    def _all_reduce(self, values: Tensor, operation: Any) -> Tensor:
        if self.size > 1 and values.numel():
            with self.watchdog.waiting():
                dist.all_reduce(values, operation, group=self.host_group)
        return values

    def barrier(self) -> None:
        self.minimum(0)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def find_nvlink_pairs(world: World, uuid: str) -> frozenset[tuple[int, int]]:
    """Return the pairs of ranks whose GPUs NVLink joins, given this rank's GPU. A collective."""
    gpus = world.gather((uuid, nvml.nvlink_peers(uuid)))
    rank_on = {gpu: rank for rank, (gpu, _) in enumerate(gpus)}
    pairs = set()
    for rank, (_, peers) in enumerate(gpus):
        pairs |= {(rank, rank_on[peer]) for peer in peers if peer in rank_on}
    return frozenset(pairs)


def join(
    place: Place, device: torch.device, store: Any, timeout_s: int, watchdog: Watchdog | None = None
) -> World:
    """Initialize torch.distributed, and return this rank's `World`. Every rank must call this."""
    # vLLM's external launcher reads these, and takes LOCAL_RANK as its device.
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(device.index or 0))
    timeout = timedelta(seconds=timeout_s)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, rank=place.rank, world_size=place.size, timeout=timeout, store=store
    )
    host_group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    world = World(
        place.rank, place.size, place.local_size, device, place.local_size, timeout, host_group
    )
    world.store, world.watchdog = store, watchdog or world.watchdog
    if device.type == "cuda":
        uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"  # as NVML spells it
        cards = world.gather(uuid)
        world.ranks_on_device = max(map(cards.count, cards))
        world.visible_devices = world.minimum(torch.cuda.device_count())
        if world.ranks_on_device > 1:  # NCCL allows this only if each rank seems a host of its own
            os.environ.update(NCCL_HOSTID=f"hybrid3d-{place.rank}", NCCL_IB_DISABLE="1")
        elif world.size > 1:
            world.nvlink_pairs = find_nvlink_pairs(world, uuid)
        # The switch's sends involve only some ranks, which needs NCCL to be connected already.
        dist.all_reduce(torch.zeros(1, device=device))
    return world
