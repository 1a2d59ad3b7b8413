"""Describe the hardware that a job is planned for."""

import math
import os
import re
from typing import NamedTuple

import psutil

from hybrid3d.parallel_state import nvml

GIB = 2**30
FP8_CAPABILITY = (8, 9)  # Ada's tensor cores were the first to multiply in FP8.


class Card(NamedTuple):
    """Holds a GPU's nominal figures. Rates are per second, and a link's is for one direction."""

    name: str
    memory: float  # It is infinite if it is not known.
    flops: float  # This is the rate for dense bf16.
    bandwidth: float
    nvlink: float  # It is 0 unless NVLink joins all of a node's GPUs.
    pcie: float
    network: float
    capability: tuple[int, int] | None  # This is CUDA's compute capability, if it is known.
    notices: tuple[str, ...] = ()  # These say what could not be read from a real card.

    @property
    def within_node(self) -> float:
        """Return the rate between two GPUs of a node."""
        return self.nvlink or self.pcie

    @property
    def host(self) -> float:
        """Return the rate of copies to pinned memory, which is measured only for the H100."""
        return 45e9 if self.pcie == PCIE_5 else 22e9

    @property
    def lacks_fp8(self) -> bool:
        return self.capability is not None and self.capability < FP8_CAPABILITY


PCIE_4 = 32e9  # Both are for 16 lanes.
PCIE_5 = 64e9
ONE_NVLINK = 25e9  # on Ampere and Hopper
# The rates are those of NVIDIA's data sheets. The memory is what a process can use.
CARDS = {
    "h100": Card("H100", 79.1 * GIB, 989e12, 3.35e12, 450e9, PCIE_5, 50e9, (9, 0)),
    "h100-pcie": Card("H100 PCIe", 79.1 * GIB, 756e12, 2.0e12, 0, PCIE_5, 50e9, (9, 0)),
    "h100-nvl": Card("H100 NVL", 93.0 * GIB, 835e12, 3.9e12, 0, PCIE_5, 50e9, (9, 0)),
    "h200": Card("H200", 139.7 * GIB, 989e12, 4.8e12, 450e9, PCIE_5, 50e9, (9, 0)),
    "gh200": Card("GH200", 94.5 * GIB, 989e12, 4.0e12, 450e9, PCIE_5, 50e9, (9, 0)),
    "h800": Card("H800", 79.1 * GIB, 989e12, 3.35e12, 200e9, PCIE_5, 50e9, (9, 0)),
    "b200": Card("B200", 178.3 * GIB, 2250e12, 7.7e12, 900e9, PCIE_5, 50e9, (10, 0)),
    "a100": Card("A100", 79.1 * GIB, 312e12, 2.0e12, 300e9, PCIE_4, 25e9, (8, 0)),
    "a100-40": Card("A100 40GB", 39.3 * GIB, 312e12, 1.55e12, 300e9, PCIE_4, 25e9, (8, 0)),
    "a800": Card("A800", 79.1 * GIB, 312e12, 2.0e12, 200e9, PCIE_4, 25e9, (8, 0)),
    "l40s": Card("L40S", 44.4 * GIB, 362e12, 0.864e12, 0, PCIE_4, 25e9, (8, 9)),
    "rtx4090": Card("RTX 4090", 23.5 * GIB, 165e12, 1.008e12, 0, PCIE_4, 25e9, (8, 9)),
}
# Any other card is taken to compute as fast as an A100.
OTHER_CARD = CARDS["a100"]._replace(name="GPU", memory=math.inf, nvlink=0, capability=None)
DRIVER_BYTES = GIB // 2  # The driver reserves this much of the memory that NVML reports.


class Cluster(NamedTuple):
    card: Card
    ranks: int
    ranks_per_node: int
    host_memory: float = math.inf  # the bytes that the job may use on each node

    def link(self, span: int) -> float:
        """Return the bytes per second between ranks within a group of `span` consecutive ranks."""
        if min(span, self.ranks) <= self.ranks_per_node:
            return self.card.within_node
        return self.card.network


def card_named(device_name: str) -> Card | None:
    """Return the known card whose name has the most words, all of which are in `device_name`."""
    words = set(re.split("[ -]", device_name))
    matches = [card for card in CARDS.values() if words.issuperset(card.name.split())]
    return max(matches, key=lambda card: len(card.name.split()), default=None)


def _timed_as(device_name: str, nvlinks: int) -> Card:
    """Return the figures for a real GPU, which `nvlinks` links join to the others of its node."""
    card = card_named(device_name) or OTHER_CARD
    if not nvlinks:
        return card._replace(nvlink=0)
    return card._replace(nvlink=card.nvlink or nvlinks * ONE_NVLINK)


def local_card(ranks_per_node: int) -> Card | None:
    """Describe the smallest GPU that this node's ranks use, with one rank's share of its memory.

    Return None if there is no GPU.
    """
    try:
        visible = nvml.visible_gpus()
    except nvml.NvmlError as error:
        return OTHER_CARD._replace(notices=(_not_planned(f"NVML cannot read the GPUs ({error})"),))
    gpus = visible.gpus[:ranks_per_node]
    if not gpus:
        return None
    ranks_per_gpu = math.ceil(ranks_per_node / len(gpus))
    if len(gpus) == 1 and os.environ.keys() & {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"}:
        ranks_per_gpu = 1  # Each Slurm task sees only its own GPU.
    smallest = min(gpus, key=lambda gpu: gpu.memory or 0)

    notices = []
    if visible.order_is_guessed:
        names = ", ".join(sorted({gpu.name for gpu in gpus}))
        notices.append(
            f"this machine's GPUs differ, and the plan guesses that CUDA gives the job {names}; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID to number them as nvidia-smi does"
        )
    if smallest.memory is None:
        memory = math.inf
        notices.append(_not_planned(f"NVML does not report the memory of {smallest.name}"))
    else:
        memory = (smallest.memory - DRIVER_BYTES) / ranks_per_gpu
    # Ranks that share a GPU pose as separate hosts, so NCCL uses no NVLink between them.
    on_nvlink = ranks_per_gpu == 1 and nvml.all_on_nvlink(gpus)
    card = _timed_as(smallest.name, smallest.nvlinks if on_nvlink else 0)
    capability = min(gpu.capability for gpu in gpus)
    return card._replace(
        name=smallest.name, memory=memory, capability=capability, notices=tuple(notices)
    )


def _not_planned(reason: str) -> str:
    return (
        f"{reason}, so the layout and the token budgets keep their defaults; "
        "`hybrid3d plan --gpu-memory GIB` shows what to set"
    )


def local_host_memory() -> int:
    """Return the bytes of host memory that the job has on this node, in whole GiB."""
    granted = os.environ.get("SLURM_MEM_PER_NODE", "")  # in MiB, where 0 stands for all
    limit = int(granted) * 2**20 if granted.isdecimal() and int(granted) else math.inf
    return int(min(psutil.virtual_memory().total, limit)) // GIB * GIB
