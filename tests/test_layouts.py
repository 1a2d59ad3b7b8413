"""Whole runs in each layout, against transformers on one process."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.format import checkpoint_files
from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.models.pieces import Region
from hybrid3d.planner import sizes
from hybrid3d.reshard.plan import plan_switch, received
from tests import oracle, ranks, tiny
from tests.layouts import (
    FSDP,
    LAYOUTS,
    OFFLOAD,
    RECOMPUTE,
    REPLAY,
    TIED,
)

pytestmark = pytest.mark.ranks

UNTRAINED = re.compile("correction_bias|visual|vision_tower|multi_modal")
RECURRENT = "qwen3_5", "qwen3_5_moe", "qwen3_next"
LARGE_GRADIENTS = "deepseek_v3", "kimi_k2", "olmo3", *RECURRENT
# The windows are 7 tokens, and sequences have 10 to 48.
TP_PP, WITH_EP = {"tp": 2, "pp": 2}, {"tp": 2, "pp": 2, "ep": 2, "expert_tp": 1}
LAYOUTS |= {
    f"{family}, {name}": (size, family, shape, settings)
    for family, shape, split in [
        ("qwen3_5", TIED, TP_PP),
        ("qwen3_5_moe", {}, WITH_EP),
        ("qwen3_next", {"mlp_only_layers": [0]}, WITH_EP),
        ("glm4_moe", {}, WITH_EP),
        ("gpt_oss", {}, WITH_EP),
        ("gemma3", TIED, TP_PP),
        ("mistral", {}, TP_PP),
        ("olmo3", {}, TP_PP),
        ("kimi_k2", {}, WITH_EP),
    ]
    for name, size, settings in [("1 rank", 1, {}), ("TP2.PP2-1", 4, split)]
}
LAYOUTS |= {  # vLLM splits the new layers too, with routing replay and under FSDP.
    "qwen3_5_moe, FSDP DP2-2": (2, "qwen3_5_moe", {}, FSDP | REPLAY | RECOMPUTE | {"gen_tp": 2}),
    "qwen3_next, EP2-2": (2, "qwen3_next", {}, {"ep": 2, "gen_tp": 2, "gen_ep": 2}),
    "gpt_oss, TP2-2": (2, "gpt_oss", {}, REPLAY | {"tp": 2, "gen_tp": 2}),
    "olmo3, FSDP DP2-2": (2, "olmo3", {}, FSDP | {"gen_tp": 2}),
}
ULYSSES = FSDP | {"actor__ulysses_sequence_parallel_size": 2}
ON_HOST = "actor__optim__override_optimizer_config"
ENDS = "actor__megatron__override_transformer_config"
LAYOUTS |= {
    "CP2-1": (2, "gpt_oss", {}, {"cp": 2} | REPLAY),
    "CP4-2": (4, "qwen2", {}, {"cp": 4, "gen_tp": 2} | RECOMPUTE),  # with 2 KV heads
    "CP3-1, which divides no heads": (3, "qwen3_5", {}, {"cp": 3}),
    "TP2.CP2.PP2-2": (8, "qwen3", TIED, {"tp": 2, "cp": 2, "pp": 2, "gen_tp": 2}),
    "DeepSeek, CP2.DP2.EP2-2x2": (
        4,
        "deepseek_v3",
        {},
        {"cp": 2, "ep": 2, "gen_tp": 2, "gen_ep": 4} | REPLAY,
    ),
    "FSDP, CP2.DP2-1": (4, "qwen3_next", {}, ULYSSES | {ON_HOST: "{optimizer_cpu_offload:true}"}),
    "MoE, EP4-2x2": (4, "qwen3_moe", {}, {"ep": 4, "gen_tp": 2, "gen_ep": 4} | REPLAY),
    "MoE, EP2.PP2-2x1, the output layer apart": (
        4,
        "qwen3_moe",
        {},
        {"ep": 2, "pp": 2, "gen_ep": 2, f"{ENDS}__pipeline_model_parallel_layout": "Et*3|L"},
    ),
    "PP2-1, half of Adam on the host": (
        2,
        "llama",
        TIED,
        {
            "pp": 2,
            ON_HOST: "{optimizer_cpu_offload:true,optimizer_offload_fraction:0.5}",
            f"{ENDS}__account_for_embedding_in_pipeline_split": True,
        }
        | OFFLOAD,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_equals_transformers(layout, models, job, tmp_path):
    size, family, shape, settings = LAYOUTS[layout]
    if family in LARGE_GRADIENTS:  # Six updates amplify any rounding.
        settings = settings | {"actor__optim__eps": 1e-2}
    if family in RECURRENT:  # At the usual rate, one ulp grows to an error of 1e-4 or 1e-3.
        settings = settings | {"actor__optim__lr": 3e-3}
    overrides = job(
        models(family, **shape),
        steps=3,
        actor__ppo_mini_batch_size=2,
        actor__ppo_max_token_len_per_gpu=70,
        actor__use_kl_loss=True,
        actor__kl_loss_coef=0.1,
        actor__entropy_coeff=0.1,
        actor__optim__clip_grad=0.5,
        actor__optim__weight_decay=0.1,
        rollout__temperature=0.8,
        trainer__save_freq=3,
        **settings,
    )
    results = ranks.run(size, ranks.fit, overrides)

    config = load_config(overrides)
    plain = oracle.Run(config)
    for step in 1, 2, 3:
        plain.step(tiny.read_lines(tmp_path / f"samples/{step}.jsonl"))
    oracle.assert_same_gradients(
        [r["gradients"]["actor"] for r in results], plain.gradients["actor"]
    )

    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4
    assert metrics[-1]["actor/kl_loss"] > 1e-3, "updates this small would hide stale weights"
    norms = torch.tensor(plain.norms["actor"]).view(3, 2).mean(1).tolist()
    assert [row["actor/grad_norm"] for row in metrics] == pytest.approx(norms, rel=1e-4)

    resolved = resolve(config, size)
    planned = [
        4 * received(plan_switch(resolved.actor.model, resolved.generation, rank, size), rank)
        for rank in range(size)
    ]
    assert [result["bytes_received"] for result in results] == planned
    assert metrics[-1]["switch/bytes_received_max"] == max(planned)
    predicted = (sizes.lacking(resolved.actor.model, resolved.generation, r) for r in range(size))
    assert [4 * elements for elements in predicted] == planned

    expected = oracle.as_stored(plain.models["actor"])
    trained = ranks.assemble([result["weights"] for result in results], like=expected)
    torch.testing.assert_close(trained, expected, rtol=0, atol=1e-4)
    check_checkpoint(tmp_path / "run/global_step_3", trained, plain, tmp_path / "export")


def stored_shapes(folder):
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: tensor.shape for file in files for name, tensor in file.items()}


def check_checkpoint(checkpoint, trained, plain, out):
    export(checkpoint, out)
    assert stored_shapes(out) == stored_shapes(Path(plain.config.model.path))
    model, report = oracle.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert all(getattr(model.config, k) == v for k, v in plain.config.model.override_config.items())
    torch.testing.assert_close(oracle.as_stored(model), trained, rtol=0, atol=0)
    before, after = plain.reference.state_dict(), model.state_dict()
    for name in filter(UNTRAINED.search, before):
        assert after[name].equal(before[name]), name
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert tied == plain.reference.config.tie_word_embeddings
    assert model.generation_config.eos_token_id == tiny.STOP_IDS
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE

    for kind in "exp_avg", "exp_avg_sq":
        files = checkpoint_files(checkpoint, kind=kind)
        state = plain.optimizers["actor"].state
        for name, want in oracle.as_stored(plain.models["actor"], lambda p: state[p][kind]).items():  # noqa: B023
            stored = torch.empty(want.shape)
            files.read_into(Region.whole(name, want.shape), stored)
            assert (stored - want).norm() <= 1e-3 * want.norm(), f"{kind} of {name}"
