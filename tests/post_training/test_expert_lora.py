"""LoRA on routed experts, against PEFT on transformers."""

import json
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.models.pieces import Region
from hybrid3d.parallel_state.environment import Place
from hybrid3d.planner import sizes
from hybrid3d.planner.memory import optimizer_parameters
from hybrid3d.startup.rank import plan_job
from tests import adapters, oracle, ranks, tiny
from tests.checkpoints import learning, stored

STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BOTH = {"target_modules": ["o_proj"], "target_parameters": STACKED}
# PEFT turns these into the stacked parameters, and doubles the rank of gate and up.
BY_OLD_NAMES = {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}
ONLY_DOWN = {"target_modules": ["o_proj"], "target_parameters": STACKED[1:]}
ONLY_GATE_UP = {"target_modules": [], "target_parameters": STACKED[:1]}
REPLAY = {"actor__router_replay__mode": "R3"}
RECOMPUTE = {"model__enable_gradient_checkpointing": True}
LAYOUTS = {  # ranks, the family, PEFT's targets, and the layout
    "1 rank": (1, "qwen3_moe", BOTH, {}),
    "EP2, replicas share experts": (
        2,
        "deepseek_v3",
        BY_OLD_NAMES,
        {"ep": 2, "gen_ep": 2, "actor__megatron__overlap_param_gather": True} | REPLAY,
    ),
    "expert TP2, split experts": (2, "gpt_oss", BOTH, {"tp": 2, "gen_tp": 2} | RECOMPUTE),
}
FSDP = {"actor__strategy": "fsdp2"}
if os.environ.get("ALL_FAMILIES"):
    LAYOUTS |= {
        "FSDP, whole experts": (2, "qwen3_5_moe", BOTH, FSDP | {"gen_tp": 2, "gen_ep": 2}),
        "FSDP, DP2.TP2": (4, "qwen3_moe", BY_OLD_NAMES, FSDP | {"tp": 2} | RECOMPUTE),
        "EP2, expert TP2": (4, "glm4_moe", BOTH, {"ep": 2, "expert_tp": 2, "gen_tp": 2} | REPLAY),
        "TP2, EP2, only down": (2, "glm4_moe", ONLY_DOWN, {"tp": 2, "ep": 2}),
        "PP2, only gate and up": (2, "qwen3_next", ONLY_GATE_UP, {"pp": 2}),
    }


def peft_model(model, folder, targets, rank=3):
    """With a B that is not zero, so that A has a gradient and vLLM's adapters matter at once."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=5, init_lora_weights=False, **targets)
    adapted = peft.get_peft_model(oracle.load(model), config)
    for name, parameter in adapted.named_parameters():
        if ".experts." in name and "lora_B" in name:  # PEFT's shrinks with the number of experts.
            parameter.data.normal_(std=0.3)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.ranks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_from_a_peft_folder_equals_pefts(layout, models, job, tmp_path):
    size, family, targets, settings = LAYOUTS[layout]
    base = models(family)
    adapted = peft_model(base, tmp_path / "adapters", targets)
    overrides = job(
        base,
        model__lora_adapter_path=tmp_path / "adapters",
        data__train_batch_size=2,
        actor__ppo_max_token_len_per_gpu=70,
        **adapters.TWO_STEPS | settings,
    )
    results = ranks.run(size, ranks.fit, overrides)
    plain = oracle.Run(load_config(overrides), adapted)
    metrics = adapters.follow(plain, adapted, tmp_path)
    expected = plain.gradients["actor"]
    assert any(".experts.7." in name and values.any() for name, values in expected[0].items())
    oracle.assert_same_gradients([each["gradients"]["actor"] for each in results], expected)
    norms = [row["actor/grad_norm"] for row in metrics]
    assert norms == pytest.approx(plain.norms["actor"], rel=1e-4)

    end = tmp_path / "run/global_step_2"
    assert json.loads((end / "checkpoint.json").read_text())["format"] == 4
    adapters.assert_both_exports_equal(adapted, base, tmp_path)
    assert_loads_as_in_peft(job, base, tmp_path / "peft")


def assert_loads_as_in_peft(job, base, folder):
    model = resolve(load_config(job(base, model__lora_adapter_path=folder)), 1).actor.model
    files = adapter_files(folder, model)
    loaded = peft.PeftModel.from_pretrained(oracle.load(base), folder, is_trainable=True)
    expected = oracle.as_stored(loaded)
    assert expected.keys() == model.shapes().keys() - model.base.shapes().keys()
    for name, want in expected.items():
        got = torch.empty(model.shapes()[name])
        files.read_into(Region.whole(name, got.shape), got)
        assert got.equal(want), name


@pytest.mark.parametrize(
    ("family", "targets"),
    [("glm4_moe", ONLY_DOWN), ("qwen3_next", ONLY_GATE_UP), ("qwen3_5_moe", ONLY_GATE_UP)],
)
def test_a_folder_may_adapt_one_of_the_two_matrices(family, targets, models, job, tmp_path):
    peft_model(models(family), tmp_path / "adapters", targets)
    assert_loads_as_in_peft(job, models(family), tmp_path / "adapters")


def test_a_folder_with_a_module_for_each_expert_loads_as_in_peft(models, job, tmp_path):
    base, folder = models("qwen3_moe", moe_intermediate_size=24), tmp_path / "adapters"
    names = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=names).save_pretrained(folder)
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(3, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 3)
    save_file(tensors, folder / "adapter_model.safetensors")
    assert_loads_as_in_peft(job, base, folder)

    del tensors["base_model.model.model.layers.1.mlp.experts.5.up_proj.lora_A.weight"]
    save_file(tensors, tmp_path / "fewer")
    (tmp_path / "fewer").replace(folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"experts\.5\.up_proj\.lora_A\.weight is missing"):
        assert_loads_as_in_peft(job, base, folder)


def test_a_folder_with_adapters_on_the_routers_is_refused(models, job, tmp_path):
    peft_model(models("qwen3_moe"), tmp_path / "adapters", {"target_modules": "all-linear"})
    with pytest.raises(InputError, match=r"no place for .*mlp\.gate\.lora_A"):
        assert_loads_as_in_peft(job, models("qwen3_moe"), tmp_path / "adapters")


def stacked_targets(job, model, **changes):
    resolved = resolve(load_config(job(model, **changes)), 1)
    names = resolved.actor.model.lora.targets
    return {name.split(".", 3)[3] for name in names if ".experts." in name}, resolved.notices()


def test_the_targets_name_experts_as_their_files_transformers_or_megatron_do(models, job):
    def chosen(**changes):
        return stacked_targets(job, models("qwen3_moe"), model__lora_rank=4, **changes)

    gate_up, down = STACKED
    assert chosen()[0] == {gate_up, down}
    assert stacked_targets(job, models("gpt_oss"), model__lora__rank=4) == ({gate_up, down}, [])
    assert chosen(model__exclude_modules="['*.experts.*']")[0] == set()
    assert chosen(model__target_modules="[gate_proj,up_proj]") == ({gate_up}, [])
    assert chosen(model__target_modules="[gate_up_proj]") == ({gate_up}, [])
    assert chosen(model__target_modules="[linear_fc2]") == ({down}, [])
    only_q = {"model__target_modules": "[q_proj]"}
    assert chosen(**only_q, model__target_parameters=f"[{down}]") == ({down}, [])
    with pytest.raises(InputError, match=r"target_parameters: .* named 'gate\.weight'"):
        chosen(model__target_parameters="[gate.weight]")
    for some in "up_proj", "'*.experts.0.down_proj'":
        found, (notice,) = chosen(model__target_modules=f"[q_proj,{some}]")
        assert not found and "all together" in notice


def test_the_planner_counts_the_experts_adapters(models, job):
    overrides = job(models("qwen3_moe"), model__lora_rank=4, model__target_modules="[down_proj]")
    whole = 3 * 8 * 4 * (32 + 32)  # layers, experts, the rank, and the inputs and outputs
    for ep in 1, 4:
        config = load_config([*overrides, f"{tiny.SHORT['ep']}={ep}"])
        actor = resolve(config, 4).actor
        assert sizes.updated_parameters(actor, 0).total == whole // ep
        assert optimizer_parameters(actor, 0) == whole // 4


@pytest.mark.ranks
def test_a_run_whose_experts_had_no_adapters_resumes_without_them(models, job, tmp_path):
    """Excluding the experts gives what `all-linear` gave when they could have no adapters."""
    base = models("qwen3_moe", num_hidden_layers=1)
    settings = {"model__lora_rank": 2, "trainer__save_freq": 1, "data__train_batch_size": 2}
    ranks.run(1, ranks.just_fit, job(base, model__exclude_modules="['*.experts.*']", **settings))
    want = stored(end := tmp_path / "run/global_step_2")
    shutil.rmtree(end)
    ranks.run(1, ranks.just_fit, job(base, **settings))
    torch.testing.assert_close(stored(end), want, rtol=0, atol=0)
    assert json.loads((end / "checkpoint.json").read_text())["format"] == 3

    for mode, adapts in ("auto", False), ("disable", True):
        config = load_config(job(base, trainer__resume_mode=mode, **settings))
        planned = plan_job(config, Place(0, 1, 0, 1), [])
        assert planned.actor.model.lora.adapts_experts == adapts
        assert any("a new run would adapt them" in each for each in planned.notices()) != adapts


@pytest.mark.ranks
def test_new_adapters_on_experts_learn_and_resume_exactly(models, job, tmp_path):
    base = models("qwen3_moe", num_hidden_layers=1)
    settings = {"model__lora__rank": 2, "trainer__save_freq": 1, "data__train_batch_size": 2}
    overrides = job(
        base, actor__use_kl_loss=True, model__lora__target_modules="['*.experts.*']", **settings
    )
    ranks.run(1, ranks.just_fit, overrides)
    first, second = learning(tmp_path / "run")
    assert first["actor/kl_loss"] < 1e-7 < 1e-4 < second["actor/kl_loss"]
    want = stored(end := tmp_path / "run/global_step_2")
    shutil.rmtree(end)
    ranks.run(1, ranks.just_fit, overrides)
    torch.testing.assert_close(stored(end), want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("size", "family", "rank", "settings"),
    [
        (1, "qwen3_moe", 4, {}),
        (1, "gpt_oss", 12, {}),
        (2, "qwen3_moe", 12, {"tp": 2, "gen_tp": 2}),
        (2, "deepseek_v3", 1, {"ep": 2, "gen_tp": 2, "gen_ep": 2}),
        (2, "qwen3_moe", 32, {"ep": 2, "gen_ep": 2}),
    ],
)
def test_a_gpu_samples_from_pefts_model_and_has_its_gradients(
    size, family, rank, settings, models, job, tmp_path
):
    base = models(family, **tiny.GPU_SHAPE | (tiny.GPU_DEEPSEEK if family == "deepseek_v3" else {}))
    adapted = peft_model(base, tmp_path / "adapters", BOTH, rank)
    settings = settings | REPLAY | {"actor__optim__lr": 2e-3, "trainer__save_freq": 1}
    overrides = job(base, model__lora_adapter_path=tmp_path / "adapters", **settings)
    results = ranks.run(size, ranks.fit, overrides, gpu=True)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["rollout/logprob_diff_mean"] for row in metrics) < 0.05
    plain = oracle.Run(load_config(overrides), adapted)
    plain.step(tiny.read_lines(tmp_path / "samples/1.jsonl"))
    want = plain.gradients["actor"][0]
    got = ranks.assemble([each["gradients"]["actor"][0] for each in results], like=want)
    # In bf16, some tokens go to other experts than the oracle's.
    for letter in "AB":
        names = [name for name in want if ".experts." in name and f"lora_{letter}" in name]
        ours, theirs = (torch.cat([each[n].flatten() for n in names]) for each in (got, want))
        assert torch.cosine_similarity(ours, theirs, dim=0) > 0.9


@pytest.mark.parametrize(
    "family, excluded, message",
    [("qwen3", "[]", "has no routed experts"), ("qwen3_moe", "['*.experts.*']", "excludes all")],
)
def test_target_parameters_that_would_adapt_nothing_are_refused(
    family, excluded, message, models, job
):
    settings = {"model__target_parameters": f"[{STACKED[1]}]", "model__exclude_modules": excluded}
    with pytest.raises(InputError, match=message):
        resolve(load_config(job(models(family), model__lora_rank=2, **settings)), 1)
