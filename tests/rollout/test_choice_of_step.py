"""Which decode step runs, and the reason that the log and the benchmarks give."""

from dataclasses import replace

import pytest

from hybrid3d.commands.bench.run import check_decode_step
from hybrid3d.commands.bench.workloads import DECODED_BY_US, SHAPES
from hybrid3d.config import load_config
from hybrid3d.errors import RunError
from hybrid3d.job.decoding import why_config_keeps_vllms_step, why_model_keeps_vllms_step
from hybrid3d.job.job import resolve
from hybrid3d.models.families import describe, read_model_spec
from hybrid3d.models.spec import Family

ROLLOUT = "actor_rollout_ref.rollout"


@pytest.mark.parametrize("shape", DECODED_BY_US)
def test_the_benchmarks_get_our_step_whatever_their_class_is_called(shape):
    model = replace(describe(SHAPES[shape]), family=Family("TransformersForCausalLM"))
    assert why_model_keeps_vllms_step(model, "bfloat16", on_gpu=True) is None
    assert why_model_keeps_vllms_step(model, "float16", on_gpu=True).endswith("for float16")


@pytest.mark.parametrize(
    "family, shape, lacking",
    [
        ("deepseek_v3", {}, "latent attention"),
        ("olmo3", {}, "blocks without a norm before them"),
        ("llama", {"mlp_bias": True}, "biases in the MLP"),
    ],
)
def test_other_models_name_what_our_step_lacks(family, shape, lacking, models):
    model = read_model_spec(models(family, **shape))
    reason = why_model_keeps_vllms_step(model, "float32", on_gpu=False)
    assert reason == f"hybrid3d's has no kernels for {lacking}"


@pytest.mark.parametrize(
    "family, shape, lacking",
    [
        ("llama", {"head_dim": 96}, "heads of 96"),
        ("qwen3_next", {}, "recurrent states of 8 × 12"),
        (
            "glm4_moe",
            {"head_dim": 64, "partial_rotary_factor": 0.75},
            "RoPE on 48 of a head's 64 dimensions",
        ),
    ],
)
def test_sizes_that_only_the_torch_twins_take_are_named_on_a_gpu(family, shape, lacking, models):
    model = read_model_spec(models(family, **shape))
    assert why_model_keeps_vllms_step(model, "bfloat16", on_gpu=False) is None
    assert why_model_keeps_vllms_step(model, "bfloat16", on_gpu=True).endswith(lacking)


@pytest.mark.parametrize(
    "setting, named",
    [
        ("fused_decode=false", "fused_decode"),
        ("enforce_eager=true", "enforce_eager"),
        ("engine_kwargs.vllm.kv_cache_dtype=fp8", "kv_cache_dtype"),
        ("engine_kwargs.vllm.kv_cache_dtype=auto", None),
    ],
)
def test_a_setting_that_keeps_vllms_step_is_named(setting, named):
    reason = why_config_keeps_vllms_step(load_config([f"+{ROLLOUT}.{setting}"]).rollout)
    assert named in reason if named else reason is None


@pytest.mark.parametrize(
    "family, settings, reason",
    [
        ("llama", {"model__lora_rank": 2}, None),
        ("llama", {"rollout__fused_decode": False}, "fused_decode is false"),
        ("olmo3", {}, "vLLM's decode step runs"),
        ("qwen3_next", {}, "a recurrent state"),
        ("qwen3_moe", {"ep": 2, "gen_ep": 2}, "replicas that share experts"),
        (
            "qwen3",
            {"rollout__engine_kwargs__vllm__gdn_prefill_backend": "flashinfer"},
            "FlashInfer",
        ),
    ],
)
def test_a_job_that_gets_no_drafts_is_told_why_before_it_starts(
    family, settings, reason, models, job
):
    overrides = job(models(family), rollout__speculative_tokens=3, **settings)
    config = load_config(overrides, notices := [])
    found = [each for each in notices + resolve(config, 2).notices() if "speculative" in each]
    assert [reason in each for each in found] == ([True] if reason else [])
    by_default = resolve(load_config(job(models(family), **settings)), 2)
    assert not any("speculative" in each for each in by_default.notices())


def test_a_benchmark_fails_if_it_fell_back_without_being_asked_to():
    fell_back = [{"rollout/fused_decode_share": 0.0}]
    with pytest.raises(RunError, match="vLLM's decode step ran"):
        check_decode_step("1.5b", load_config([]), fell_back)
    check_decode_step("1.5b", load_config([]), [{"rollout/fused_decode_share": 0.99}])
    check_decode_step("1.5b", load_config([f"{ROLLOUT}.fused_decode=false"]), fell_back)
    with pytest.raises(RunError, match="vLLM's decode step ran"):
        check_decode_step("7b", load_config(["actor_rollout_ref.model.lora_rank=8"]), fell_back)
    check_decode_step("671b", load_config([]), fell_back)
