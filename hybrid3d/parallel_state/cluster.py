"""Describe the hardware that a job is planned for."""

import math
import os
import subprocess
from typing import NamedTuple

import psutil

GIB = 2**30


class Card(NamedTuple):
    """Holds a GPU's nominal figures. Rates are per second, and a link's is for one direction."""

    name: str
    memory: float
    flops: float  # This is the rate for dense bf16.
    bandwidth: float
    nvlink: float
    network: float
    host: float  # This is the rate of copies to pinned memory. The H100's is measured.


CARDS = {
    "h100": Card("H100", 79.1 * GIB, 989e12, 3.35e12, 450e9, 50e9, 45e9),
    "h200": Card("H200", 139.7 * GIB, 989e12, 4.8e12, 450e9, 50e9, 45e9),
    "h800": Card("H800", 79.1 * GIB, 989e12, 3.35e12, 200e9, 50e9, 45e9),
    "a100": Card("A100", 79.1 * GIB, 312e12, 2.0e12, 300e9, 25e9, 22e9),
    "a100-40": Card("A100", 39.3 * GIB, 312e12, 1.55e12, 300e9, 25e9, 22e9),
    "a800": Card("A800", 79.1 * GIB, 312e12, 2.0e12, 200e9, 25e9, 22e9),
}
DRIVER_BYTES = GIB // 2  # The driver reserves this much of the memory that nvidia-smi reports.


class Cluster(NamedTuple):
    card: Card
    ranks: int
    ranks_per_node: int
    host_memory: float = math.inf  # the bytes that the job may use on each node

    def link(self, span: int) -> float:
        """Return the bytes per second between ranks within a group of `span` consecutive ranks."""
        return (
            self.card.nvlink if min(span, self.ranks) <= self.ranks_per_node else self.card.network
        )


def card_named(device_name: str) -> Card | None:
    return next((card for card in CARDS.values() if card.name in device_name), None)


def timed_as(device_name: str) -> Card:
    """Return the specifications to use for a GPU's time estimates; an A100's if it is unknown."""
    return card_named(device_name) or CARDS["a100"]


def local_card(ranks_per_node: int) -> Card | None:
    """Describe this machine's GPU, with one rank's share of its memory. Return None without one."""
    query = ["nvidia-smi", "--query-gpu=memory.total,name", "--format=csv,noheader,nounits"]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return None
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        cards = [line.split(",", 1) for line in done.stdout.splitlines()]
        mib, name = min((int(mib), name.strip()) for mib, name in cards)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    count = min(len(cards), len(visible.split(","))) if visible else len(cards)
    if count == 1 and os.environ.keys() & {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"}:
        count = ranks_per_node  # Each Slurm task sees only its own GPU.
    memory = (mib * 2**20 - DRIVER_BYTES) / -(-ranks_per_node // count)
    return timed_as(name)._replace(name=name, memory=memory)


def local_host_memory() -> int:
    """Return the bytes of host memory that the job has on this node, in whole GiB."""
    granted = os.environ.get("SLURM_MEM_PER_NODE", "")  # in MiB, where 0 stands for all
    limit = int(granted) * 2**20 if granted.isdecimal() and int(granted) else math.inf
    return int(min(psutil.virtual_memory().total, limit)) // GIB * GIB
