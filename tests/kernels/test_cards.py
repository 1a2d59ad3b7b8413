"""Each card's kernels, as the wrappers choose them, compiled for that card without having it."""

import importlib
import pkgutil

import pytest
import triton

from hybrid3d import kernels
from tests.kernels.absent_gpu import GPUS, in_new_process

pytestmark = pytest.mark.ranks  # These start no ranks, but are too slow for the quick subset.
TENSOR_MEMORY_COLUMNS = 512


@pytest.fixture(scope="module")
def variants_for(tmp_path_factory):
    """variants_for("L40S") describes each variant that `dry_runs` compiles for that card."""
    found = {}

    def compile_once(name):
        if name not in found:
            cache = tmp_path_factory.mktemp("triton")
            found[name] = in_new_process("tests.kernels.dry_runs", name, cache=cache)
        return found[name]

    return compile_once


def triton_functions():
    """Return the full name of every function in kernels/ that has `triton.jit`."""
    names = set()
    for found in pkgutil.walk_packages(kernels.__path__, "hybrid3d.kernels."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if isinstance(value, triton.KernelInterface) and value.fn.__module__ == found.name:
                names.add(f"{found.name}.{name}")
    return names


def named(variants, name):
    return [variant for variant in variants if variant["name"] == name]


@pytest.mark.parametrize("card", GPUS)
def test_every_kernel_compiles(card, variants_for):
    reached = {name for variant in variants_for(card) for name in variant["functions"]}
    only_on_hopper = {name for name in triton_functions() if ".gated_mlp." in name}
    assert reached == triton_functions() - (set() if card == "H100" else only_on_hopper)


@pytest.mark.parametrize("card", GPUS)
def test_every_variant_fits_the_card(card, variants_for):
    for variant in variants_for(card):
        assert variant["shared"] <= GPUS[card].shared_kib * 1024, variant
        assert variant["tmem_size"] <= TENSOR_MEMORY_COLUMNS, variant
        assert variant["global_scratch_size"] == 0, variant  # We give Triton no allocator.


@pytest.mark.parametrize("card", GPUS)
def test_launches_overlap_only_on_cards_that_can(card, variants_for):
    overlaps = any(variant["launch_pdl"] for variant in variants_for(card))
    assert overlaps == (card in ("H100", "B200", "RTX5090"))


def test_hopper_keeps_the_pipelines_that_were_measured_on_it(variants_for):
    def stages(name):
        return {variant["num_stages"] for variant in named(variants_for("H100"), name)}

    assert stages("_linear_kernel") == {12, 6, 4, 3}
    assert stages("_chunk_kernel") == {5, 3}
    assert stages("_fwd") == {3, 2}
    assert stages("_bwd_dq") == stages("_bwd_dkdv") == {2, 1}


def test_an_odd_number_of_requests_needs_no_second_sampling_kernel(variants_for):
    assert len(named(variants_for("H100"), "_draw_kernel")) == 1
