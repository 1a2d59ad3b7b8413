"""Whole runs on images in each layout, against transformers on one process."""

import pytest
import torch
import transformers

from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.training.learner import Learner
from hybrid3d.vision.tower import Tower
from tests import oracle, ranks, tiny
from tests.layouts import FSDP, OFFLOAD, OVERLAP, RECOMPUTE, REPLAY, TIED
from tests.vision import oracle as vision_oracle
from tests.vision import tiny_vlm

pytestmark = pytest.mark.ranks

BY_GROUP = {"actor__use_dynamic_bsz": False, "actor__ppo_micro_batch_size_per_gpu": 3}
COMMON = {
    # Its prefills are cut in the middle of images.
    "1 rank": (1, {"rollout__max_num_batched_tokens": 19, "rollout__max_num_seqs": 16}),
    "TP2.PP2-2": (4, {"tp": 2, "pp": 2, "gen_tp": 2} | RECOMPUTE),
    "CP2": (2, {"cp": 2}),
    "FSDP": (2, FSDP | RECOMPUTE | BY_GROUP),
}
LAYOUTS = {
    f"{family}, {name}": (size, family, {}, settings)
    for family in tiny_vlm.FAMILIES
    for name, (size, settings) in COMMON.items()
}
FROZEN = {"actor__freeze_vision_tower": True}
WITHOUT_SP = {"tp": 2, "actor__megatron__sequence_parallel": False}
OVERLAPPED = OVERLAP | {"actor__megatron__overlap_grad_reduce": True}
LAYOUTS |= {
    "DP2, overlapped": (2, "qwen3_vl", TIED, OVERLAPPED | OFFLOAD | BY_GROUP),
    "EP2-2x1": (2, "qwen3_vl_moe", {}, {"ep": 2, "gen_ep": 2} | REPLAY),
    "TP2 without SP": (2, "smolvlm", {}, WITHOUT_SP),
    "FSDP, TP2 without SP": (2, "qwen2_5_vl", TIED, FSDP | WITHOUT_SP),
    "frozen, PP2": (2, "qwen3_vl", {}, FROZEN | {"pp": 2, "rollout__fused_decode": False}),
    "frozen, FSDP": (2, "gemma3", TIED, FROZEN | FSDP),
}


def fit(world, overrides):
    """Also how often this rank's tower ran in each update."""
    passes = [0]
    ranks.before(Learner, "forward_backward", lambda *_: passes.append(0))
    ranks.before(Tower, "forward", lambda *_: passes.append(passes.pop() + torch.is_grad_enabled()))
    return ranks.fit(world, overrides) | {"tower passes": passes[1:]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_on_images_equals_transformers(layout, vlms, tmp_path):
    size, family, shape, settings = LAYOUTS[layout]
    if family == "qwen3_5":  # At the usual rate, its recurrence amplifies any rounding.
        settings = settings | {"actor__optim__lr": 3e-3}
    overrides = tiny_vlm.overrides(
        vlms(family, **shape),
        tmp_path,
        rollout__n=3,
        actor__ppo_mini_batch_size=2,
        actor__ppo_max_token_len_per_gpu=200,
        actor__use_kl_loss=True,
        actor__kl_loss_coef=0.1,
        actor__entropy_coeff=0.1,
        actor__optim__eps=1e-2,
        actor__optim__weight_decay=0.1,
        rollout__temperature=0.8,
        trainer__save_freq=2,
        **settings,
    )
    results = ranks.run(size, fit, overrides)
    if BY_GROUP.items() <= settings.items():  # The second update has a group without images.
        assert sorted(each["tower passes"][1] for each in results) == [0, 1]

    plain = vision_oracle.Run(load_config(overrides))
    for step in 1, 2:
        plain.step(plain.with_pixels(tiny.read_lines(tmp_path / f"samples/{step}.jsonl")))
    expected = plain.gradients["actor"]
    recorded = [r["gradients"]["actor"] for r in results]
    oracle.assert_same_gradients([each[:2] for each in recorded], expected[:2])
    # In Qwen3.5, the two sets of weights drift apart by about three times with each update.
    oracle.assert_same_gradients(recorded, expected, 1e-3 if family == "qwen3_5" else 1e-4)
    frozen = "actor__freeze_vision_tower" in settings
    assert frozen != any(oracle.TOWER.search(name) and x.any() for name, x in expected[0].items())

    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4
    assert metrics[-1]["actor/kl_loss"] > 1e-3, "updates this small would hide stale weights"

    export(tmp_path / "run/global_step_2", tmp_path / "export")
    exported, report = oracle.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    trained = plain.models["actor"].state_dict()
    torch.testing.assert_close(exported.state_dict(), trained, rtol=0, atol=1e-4)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "export").image_processor


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    ["qwen2_5_vl, 1 rank", "qwen3_vl, FSDP", "gemma3, 1 rank", "idefics3, 1 rank", "frozen, PP2"],
)
def test_a_run_on_images_in_bf16_is_close_to_transformers(layout, vlms, tmp_path):
    size, family, _, settings = LAYOUTS[layout]
    overrides = tiny_vlm.overrides(
        vlms(family, **tiny_vlm.gpu_shape(family)),
        tmp_path,
        steps=3,
        rollout__n=3,
        actor__optim__lr=2e-3,
        actor__use_kl_loss=True,
        actor__entropy_coeff=0.01,
        **settings,
    )
    results = ranks.run(size, ranks.fit, overrides, gpu=True)
    plain = vision_oracle.Run(load_config(overrides))
    plain.step(plain.with_pixels(tiny.read_lines(tmp_path / "samples/1.jsonl")))
    first = [result["gradients"]["actor"][:1] for result in results]
    print(oracle.assert_same_gradients(first, plain.gradients["actor"], 0.2))
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    gaps = [row["rollout/logprob_diff_mean"] for row in metrics]
    print(gaps, metrics[-1]["actor/kl_loss"])
    assert max(gaps) < 0.05 < metrics[-1]["actor/kl_loss"]
    assert metrics[-1]["switch/recoveries"] == 0
