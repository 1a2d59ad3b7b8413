"""Connect to the job's key-value store, where the ranks meet before they have process groups."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from hybrid3d.errors import InputError, RunError
from hybrid3d.parallel_state.environment import Place, rendezvous
from hybrid3d.parallel_state.network import choose_gloo_interface

# Ranks wait this long for a download, or for the slowest replica's generation and rewards.
HOST_TIMEOUT = timedelta(hours=12)


@cache
def connect(place: Place, timeout_s: int) -> Any:
    """Return the store. The first call waits for the other ranks."""
    import torch.distributed as dist

    if place.size == 1:
        return dist.HashStore()
    address, timeout = rendezvous(place), timedelta(seconds=timeout_s)
    try:
        store, *_ = next(dist.rendezvous(address, place.rank, place.size, timeout=timeout))
        store.set_timeout(timeout)
        if place.size == place.local_size:  # torchrun's store keeps its keys across restarts.
            return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        master = urlsplit(address).hostname or os.environ.get("MASTER_ADDR", "")
        choose_gloo_interface(place, master, store)
    except dist.DistError as error:
        raise RunError(
            f"rank {place.rank} has not met all {place.size} ranks within "
            f"actor_rollout_ref.nccl_timeout={timeout_s} s: {str(error).splitlines()[0]}"
        ) from None
    return store


def share_answer(store: Any, key: str, answers: bool, ask: Callable[[], str]) -> str:
    """Call `ask` on the one rank where `answers` is true, and return its text on every rank.

    The text is passed through `store` under `key`. An InputError from `ask` is raised on every
    rank.
    """
    if answers and not store.check([key]):
        try:
            store.set(key, f"+{ask()}")
        except InputError as error:
            store.set(key, f"-{error}".encode(errors="backslashreplace"))
    store.wait([key], HOST_TIMEOUT)
    text = store.get(key).decode()
    if text[0] == "-":
        raise InputError(text[1:])
    return text[1:]
