"""Plans and the MFU count the vision tower."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hybrid3d.batch.sample import Sample
from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.models import tower_costs
from hybrid3d.models.families import describe
from hybrid3d.models.known import KNOWN_WITH_TOWERS
from hybrid3d.models.shards import training_shards
from hybrid3d.parallel_state.cluster import CARDS, GIB, Cluster
from hybrid3d.planner import sizes
from hybrid3d.planner.load import load_of
from hybrid3d.planner.report import read_offline
from hybrid3d.planner.search import Search
from hybrid3d.reshard.plan import plan_switch, received
from hybrid3d.training.flops import count_flops
from hybrid3d.training.sharing import Sharing, as_branches
from hybrid3d.vision.image import Image, ImageTokens, PlacedImage
from hybrid3d.vision.tower import Tower
from tests.reshard.random_jobs import jobs
from tests.vision import tiny_vlm

MODEL, ACTOR = "actor_rollout_ref.model", "actor_rollout_ref.actor"
SEVEN_B = [f"{MODEL}.path=Qwen/Qwen2.5-VL-7B-Instruct", "algorithm.adv_estimator=grpo"]
FIXED = [
    *SEVEN_B,
    f"{ACTOR}.megatron={{tensor_model_parallel_size:1,pipeline_model_parallel_size:1}}",
    "data.max_prompt_length=2048",
    f"{ACTOR}.megatron.optimizer_offload=false",
    f"{ACTOR}.ppo_max_token_len_per_gpu=4096",
    "actor_rollout_ref.rollout={n:4,tensor_model_parallel_size:2}",
]
FROZEN = f"{ACTOR}.freeze_vision_tower=true"
TOWER_7B = 676_550_144  # parameters
SMALL_TOWER = describe(
    KNOWN_WITH_TOWERS["Qwen/Qwen3-VL-8B"] | {"vision_config": {"depth": 1}}
).vision


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@settings(max_examples=20)
@given(jobs(), st.booleans())
def test_the_counts_are_those_of_the_real_shards_and_transfers(job, fsdp):
    model, generation = job
    model = replace(model, vision=SMALL_TOWER).with_tower()
    layout = generation.training
    for rank in range(layout.size):
        counted = sizes.training_parameters(model, layout, rank)
        assert counted.total == sum(each.size for each in training_shards(model, layout, rank))
        assert counted.tower == (SMALL_TOWER.size if layout.pp_rank(rank) == 0 else 0)
    if fsdp and not model.moe:
        generation = replace(generation, training=replace(layout, shards=layout.dp))
    for rank in range(layout.size):
        transfers = plan_switch(model, generation, rank, 8)
        assert sizes.lacking(model, generation, rank) == received(transfers, rank)


def test_the_known_models_have_their_published_sizes():
    found = [sizes.whole_model(describe(x).with_tower()) / 1e9 for x in KNOWN_WITH_TOWERS.values()]
    assert found == pytest.approx([3.75, 8.29, 8.77, 31.07, 235.7, 2.21, 27.4, 35.1], rel=0.003)


def real_tower(family, recompute=False):
    """Return a model's spec, transformers' tower in bf16, an image's inputs, and its tokens."""
    config = tiny_vlm.make_config(family, head_dim=32).to_dict()
    config["vision_config"] |= {"hidden_size": 64, "intermediate_size": 200}
    model = describe(config).with_tower()
    inputs = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    if not model.tower.rope_axes:
        inputs = {"pixel_values": torch.randn(1, 3, 8, 8)}
    if family == "idefics3":
        inputs["pixel_values"] = inputs["pixel_values"][None]
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()

    def parameter(_, shape):
        return nn.Parameter(torch.randn(shape, dtype=torch.bfloat16) / 10)

    built = Tower(model, parameter, torch.device("cpu"), recompute)
    return model, built, inputs, 16 if model.tower.rope_axes else 4


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])
def test_a_towers_flops_are_those_that_torch_counts(family):
    model, built, inputs, tokens = real_tower(family)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        assert len(built([inputs])) == tokens
    each = tower_costs.matrix_flops(model.tower) + tower_costs.attention_flops(model.tower, tokens)
    assert tokens * each == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])
def test_a_towers_activations_are_about_those_that_autograd_keeps(family, recompute):
    model, built, inputs, tokens = real_tower(family, recompute)
    weights = {each.untyped_storage().data_ptr() for each in built.parameters()}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        built([inputs])
    measured = sum(storage.nbytes() for at, storage in kept.items() if at not in weights)
    estimate = 2 * tokens * tower_costs.saved_by_the_tower(model.tower, recompute)
    assert 0.8 < estimate / measured < (1.6 if recompute else 1.15)


def test_a_frozen_tower_has_weights_but_neither_gradients_nor_optimizer_state(plan):
    without, frozen, trained = (
        plan(*FIXED, *more)["memory"]
        for more in ([f"{MODEL}.load_vision_tower=false"], [FROZEN], [])
    )
    updates = [each["phases"]["actor update"] for each in (without, frozen, trained)]

    def added(part):
        return [(each[part] - updates[0][part]) / TOWER_7B for each in updates[1:]]

    assert added("weights") == [2, 2]
    assert added("gradients") == [0, 4 + 2]
    assert added("optimizer") == pytest.approx([0, 12 / 8])
    assert updates[2]["activations"] > updates[1]["activations"] + 10 * GIB
    generating = [each["phases"]["generation"]["activations"] for each in (without, frozen)]
    assert generating[1] > generating[0] + GIB
    on_host = [each["host_parts"].get("images", 0) for each in (without, frozen, trained)]
    assert on_host == [0, 8 * (1 + 4) * GIB, 8 * GIB]


def test_images_cost_time_and_memory_by_their_tokens_and_short_responses_make_room_for_more(plan):
    few, many = (plan(*FIXED, "--response-tokens=512", f"--image-tokens={n}") for n in (64, 2048))
    at_limits = plan(*FIXED)
    recomputed = plan(*FIXED, f"{MODEL}.enable_gradient_checkpointing=true")
    sizes = [
        each["memory"]["phases"]["actor update"]["activations"]
        for each in (recomputed, few, many, at_limits)
    ]
    assert sizes == sorted(set(sizes))
    for phase in "generation", "actor update":
        assert few["seconds"][phase] < many["seconds"][phase] == at_limits["seconds"][phase]


def test_the_search_gives_the_first_stage_the_layers_that_deepstack_needs():
    def first_stages(*more):
        config = load_config(
            [f"{MODEL}.path=Qwen/Qwen3-VL-8B", "algorithm.adv_estimator=grpo", *more]
        )
        search = Search(config, Cluster(CARDS["h100"], 18, 6), load_of(config), read_offline)
        return {search.job_with(each).actor.layout.stages[0] for each, _ in search.ranked()}

    assert min(first_stages(f"{MODEL}.load_vision_tower=false")) == 2
    assert min(first_stages()) == 4


@pytest.mark.parametrize(
    ("more", "nominal", "computed"), [([], 3 * 3, 3 * 2), ([FROZEN], 3 * 1, 0)]
)
def test_the_mfu_counts_a_groups_image_once_and_a_frozen_tower_not_at_all(more, nominal, computed):
    role = resolve(load_config([*SEVEN_B, *more]), 1, read_offline).actor

    def sample(digest):
        placed = PlacedImage(Image(digest, b"", ImageTokens("", 1, (2, 3))), (1,))
        return Sample.of(range(10), [0] * 8 + [1] * 2, (placed,))

    samples = [sample("a"), sample("a"), sample("b")]
    branches = as_branches(samples, range(3), Sharing.TREE)
    with_tower = count_flops(role, samples, branches)
    without = count_flops(replace(role, model=role.model.with_tower(False)), samples, branches)
    spec = role.model.tower
    forward = 6 * (tower_costs.matrix_flops(spec) + tower_costs.attention_flops(spec, 6))
    assert with_tower["mfu"] - without["mfu"] == nominal * forward
    assert with_tower["mfu_computed"] - without["mfu_computed"] == computed * forward
