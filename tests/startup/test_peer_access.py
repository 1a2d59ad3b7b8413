"""vLLM may all-reduce through its peers' memory only where that is known to be safe."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import permutations

import pytest

from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.parallel_state.world import World, find_nvlink_pairs
from tests import gpus, ranks

ALL_PAIRS = frozenset(permutations(range(8), 2))
NEIGHBOURS = [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("groups", "changes", "expected"),
    [
        ([[0, 2], [1, 3], [4, 6], [5, 7]], {}, True),
        ([[0, 2, 4, 6], [1, 3, 5, 7]], {}, False),
        (NEIGHBOURS, {"visible_devices": 1}, False),
        (NEIGHBOURS, {"ranks_on_device": 2}, False),
        (NEIGHBOURS, {"nvlink_pairs": frozenset()}, False),
        (NEIGHBOURS, {"nvlink_pairs": ALL_PAIRS - {(6, 7), (7, 6)}}, False),
    ],
    ids=["plain", "across nodes", "a GPU per task", "shared GPUs", "PCIe", "one pair on PCIe"],
)
def test_vllm_reduces_through_peer_memory_only_where_it_can(groups, changes, expected):
    world = World(0, 8, 4, None, 1, None, None, visible_devices=4, nvlink_pairs=ALL_PAIRS)
    assert replace(world, **changes).has_peer_access(groups) == expected


def access_on_bridged_cards(world):
    """Bridges join GPUs 0 and 1, and 2 and 3, but the ranks take them in another order."""
    machine = [replace(gpus.H100_PCIE, fabric=bridge) for bridge in "aabb"]
    gpus.install(pytest.MonkeyPatch(), machine)
    pairs = find_nvlink_pairs(world, gpus.uuid([0, 2, 1, 3][world.rank]))
    world = replace(world, ranks_on_device=1, visible_devices=4, nvlink_pairs=pairs)
    choices = [[0, 2], [1, 3]], [[0, 1], [2, 3]], [[0, 1, 2, 3]]
    return [world.has_peer_access(groups) for groups in choices]


@pytest.mark.ranks
def test_peer_access_follows_the_links_of_the_ranks_real_gpus():
    assert ranks.run(4, access_on_bridged_cards) == [[True, False, False]] * 4


def access_before_and_after_a_failed_collective(world, overrides):
    from hybrid3d.startup.engines import generation_engine

    world = replace(world, ranks_on_device=1, visible_devices=2, nvlink_pairs=ALL_PAIRS)
    job = resolve(load_config(overrides), world.size)
    before = generation_engine(job, world, []).settings.peer_access
    world.barrier()  # The other rank must not find this one's record yet.
    job.fallbacks.record("failed_collective", "a hang")
    return before, generation_engine(job, world, []).settings.peer_access


@pytest.mark.ranks
def test_vllm_reduces_through_nccl_after_a_failed_collective(models, job):
    overrides = job(models("llama"), gen_tp=2)
    found = ranks.run(2, access_before_and_after_a_failed_collective, overrides)
    assert found == [(True, False)] * 2


@pytest.mark.ranks
def test_vllm_does_not_reduce_with_flashinfer_which_ignores_the_decision():
    code = """
from hybrid3d.parallel_state.environment import Place, prepare_environment
prepare_environment(Place(0, 2, 0, 2))
from vllm import envs
print(envs.VLLM_ALLREDUCE_USE_FLASHINFER)"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM")}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.splitlines()[-1] == "False"
