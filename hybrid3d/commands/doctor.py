"""`hybrid3d doctor` lists the packages and the GPUs, checks each node, and tests an all-reduce."""

import platform
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from hybrid3d.errors import exit_on_error
from hybrid3d.parallel_state.devices import choose_device
from hybrid3d.parallel_state.environment import Place, find_place, prepare_environment
from hybrid3d.parallel_state.site import Verdict, check_site
from hybrid3d.parallel_state.store import connect

PACKAGES = "hybrid3d", "torch", "vllm", "megatron-core", "transformers", "transformer-engine"
ROUNDS, TIMEOUT_S = 5, 120


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _apex() -> str:
    if find_spec("amp_C"):
        return "NVIDIA's, with its kernels"
    return (
        "without NVIDIA's kernels; PyPI's apex is another package" if find_spec("apex") else "none"
    )


def _show(rows: dict[str, str]) -> None:
    print("".join(f"{name:<20}{text}\n" for name, text in rows.items()), end="", flush=True)


def _show_verdicts(place: Place, verdicts: dict[str, Verdict]) -> None:
    """Print every verdict on the first node, and only the problems of the others."""
    if place.rank == 0:
        _show({name: str(verdict) for name, verdict in verdicts.items()})
    else:
        node = platform.node()
        _show({name: f"on {node}, {verdict}" for name, verdict in verdicts.items() if verdict.cure})


def examine() -> None:
    """Run the checks. Every rank must call this, and rank 0 prints the results."""
    with exit_on_error():
        place = find_place()
        prepare_environment(place)
    import torch
    import torch.distributed as dist

    from hybrid3d.parallel_state.world import join

    rows = {"python": platform.python_version(), **{name: _version(name) for name in PACKAGES}}
    rows |= {
        "apex": _apex(),
        "CUDA": f"{torch.version.cuda}, {torch.cuda.device_count()} GPUs here",
    }
    if place.rank == 0:  # Print this before any collective, since those may be what is broken.
        _show(rows)
    if place.local_rank == 0:
        _show_verdicts(place, check_site(torch.version.cuda, torch.cuda.is_available()))
    with exit_on_error():
        world = join(
            place, choose_device(None, place.local_rank), connect(place, TIMEOUT_S), TIMEOUT_S
        )
    own = f"{world.device_name} on {platform.node()}"
    if on_gpu := world.device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        own += f", {free:.0f} of {total:.0f} GiB free"
    rows = {f"rank {rank}": text for rank, text in enumerate(world.gather(own))}

    data, seconds = torch.ones(2**26 if on_gpu else 2**20, device=world.device), []
    for _ in range(1 + ROUNDS):
        data.fill_(world.rank + 1)
        world.synchronize()
        world.barrier()
        start = time.perf_counter()
        dist.all_reduce(data)
        world.synchronize()
        seconds.append(max(world.gather(time.perf_counter() - start)))
    right = world.minimum(bool((data == world.size * (world.size + 1) // 2).all()))
    rate = 2 * data.nbytes * (1 - 1 / world.size) / (best := min(seconds[1:])) / 1e9
    rows["all-reduce"] = (
        f"{data.nbytes >> 20} MiB over {world.size} ranks in {1e3 * best:.2f} ms, "
        f"or {rate:.1f} GB/s on each link; the sum is {'right' if right else 'WRONG'}"
    )
    if place.rank == 0:
        _show(rows)
    world.barrier()
    dist.destroy_process_group()
    raise SystemExit(0 if right else 1)


if __name__ == "__main__":
    examine()
