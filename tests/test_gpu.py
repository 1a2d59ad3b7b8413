"""What only a GPU can show: bf16, fused kernels, CUDA graphs, NCCL, and lending memory."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.commands.bench.workloads import write_model
from hybrid3d.config import load_config
from hybrid3d.models.families import read_model_spec
from tests import oracle, ranks, tiny
from tests.batches import batch_of, by_hand
from tests.checkpoints import resume_and_save, stored

pytestmark = [pytest.mark.gpu, pytest.mark.ranks]

SPEC = "actor_rollout_ref.model.transformer_engine"
LAYOUTS = {
    "1 rank": (1, "qwen3", {}),
    "TP2.PP2-2": (4, "qwen2", {"tp": 2, "pp": 2, "gen_tp": 2}),
    "TP4.PP2-2": (8, "llama", {"tp": 4, "pp": 2, "gen_tp": 2}),
    "FSDP, DP2": (
        2,
        "qwen3",
        {
            "actor__strategy": "fsdp2",
            "actor__fsdp_config__forward_prefetch": True,
            "model__enable_activation_offload": True,
        },
    ),
    "FSDP, DP2x2, offloaded": (
        4,
        "qwen2",
        {
            "actor__strategy": "fsdp2",
            "actor__fsdp_config": "{fsdp_size:2,offload_policy:true,reshard_after_forward:false}",
            "gen_tp": 2,
        },
    ),
    "FSDP, DP2.PP2": (
        4,
        "qwen2",
        {
            "actor__strategy": "fsdp2",
            "pp": 2,
            "model__enable_activation_offload": True,
            "model__enable_gradient_checkpointing": True,
        },
    ),
    "CP4-2": (4, "qwen2", {"cp": 4, "gen_tp": 2}),
    "TP2.CP2.PP2-2": (8, "qwen3", {"tp": 2, "cp": 2, "pp": 2, "gen_tp": 2}),
    "FSDP, CP2, Adam on the host": (
        2,
        "llama",
        {
            "actor__strategy": "fsdp2",
            "cp": 2,
            "actor__optim__override_optimizer_config__optimizer_cpu_offload": True,
        },
    ),
    "FP8, bf16 moments": (
        1,
        "llama",
        {
            "model__fp8": True,
            "actor__optim__override_optimizer_config": (
                "{use_precision_aware_optimizer:true,exp_avg_dtype:bf16,exp_avg_sq_dtype:bf16}"
            ),
        },
    ),
    "DP2 PPO": (
        2,
        "llama",
        {
            "algorithm__adv_estimator": "gae",
            "actor__megatron__overlap_param_gather": True,
            "actor__megatron__optimizer_offload": True,
            "model__enable_gradient_checkpointing": True,
            "ref__megatron__param_offload": True,
            "critic__megatron__tensor_model_parallel_size": 2,
            "critic__megatron__param_offload": True,
            "critic__megatron__optimizer_offload": True,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_in_bf16_is_close_to_transformers(layout, models, job, tmp_path):
    size, family, settings = LAYOUTS[layout]
    slack = 4 if "FP8" in layout else 1
    if "FP8" in layout and not find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    model = models(family, tie_word_embeddings=family == "qwen2", **tiny.GPU_SHAPE)
    overrides = job(
        model,
        steps=4,
        actor__optim__lr=2e-3,
        actor__use_kl_loss=True,
        actor__entropy_coeff=0.01,
        actor__ppo_max_token_len_per_gpu=128,
        rollout__temperature=1.5,
        trainer__save_freq=2,
        **settings,
    )
    results = ranks.run(size, ranks.fit, overrides, gpu=True)
    plain = oracle.Run(load_config(overrides))
    plain.step(tiny.read_lines(tmp_path / "samples/1.jsonl"))
    first = [result["gradients"]["actor"][:1] for result in results]
    worst = oracle.assert_same_gradients(first, plain.gradients["actor"], 0.15 * slack)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    gaps = [row["rollout/logprob_diff_mean"] for row in metrics]
    print(json.dumps({"worst_gradient_error": worst, "logprob_diff_mean": gaps}))
    assert max(gaps) / slack < 0.05 < metrics[-1]["actor/kl_loss"]
    assert metrics[-1]["switch/recoveries"] == 0


def gaps_with_and_without_replay(world, overrides):
    """Also the first step's gradients, and the experts that its samples were generated with."""
    gaps = {"replayed": [], "chosen anew": []}
    with ranks.trainer_for(world, overrides) as trainer:
        engine, generate, routing = ranks.model(trainer.session), trainer.session.generate, []
        gradients = ranks.record_gradients(engine)

        def measuring():
            batch = generate()
            routing.append(ranks.whole_routing(batch))
            anew = GeneratedBatch.of(
                [replace(each, routing=None) for each in batch.trajectories], world
            )
            for kind, each in zip(gaps, (batch, anew), strict=True):
                gap = ranks.whole(batch, engine.forward(each)[0] - batch.tokens.rollout_log_probs)
                gaps[kind].append(
                    [round(gap.abs().mean().item(), 4), round(gap.abs().max().item(), 3)]
                )
            return batch

        trainer.session.generate = measuring
        ranks.loop(trainer).fit()
    return gaps, gradients[:1], routing[0]


@pytest.mark.parametrize("ep", [1, 2, 4])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_experts_stay_together_over_five_large_updates(family, ep, models, job, tmp_path):
    shape = tiny.GPU_SHAPE | (tiny.GPU_DEEPSEEK if family == "deepseek_v3" else {})
    settings = {"ep": ep, "gen_tp": min(ep, 2), "gen_ep": ep, "actor__router_replay__mode": "R3"}
    settings["cp"] = 2 if ep == 4 else 1
    overrides = job(
        models(family, **shape), steps=6, actor__optim__lr=2e-3, actor__use_kl_loss=True, **settings
    )
    results = ranks.run(ep, gaps_with_and_without_replay, overrides, gpu=True)
    (gaps, _, routing), last = results[0], tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    print(json.dumps(gaps | {"kl": last["actor/kl_loss"]}))
    replayed, anew = (sum(mean for mean, _ in steps) / 6 for steps in gaps.values())
    assert replayed < anew < 0.1 and replayed < 0.04 and last["actor/kl_loss"] > 0.05
    assert last["switch/recoveries"] == 0
    assert bool(last["rollout/fused_decode_share"]) == (family == "qwen3_moe")
    plain, samples = (
        oracle.Run(load_config(overrides)),
        tiny.read_lines(tmp_path / "samples/1.jsonl"),
    )
    plain.step(plain.with_routing(samples, routing))
    print(oracle.assert_same_gradients([r[1] for r in results], plain.gradients["actor"], 0.2))


WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
WIDE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
WIDE |= {"intermediate_size": 2048, "vocab_size": 4096}  # so that the switch's staging is small
WIDE_EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
KERNEL_SHAPES = {
    "qwen3_5": WIDE,
    "qwen3_5_moe": WIDE | WIDE_EXPERTS,
    "qwen3_next": WIDE | WIDE_EXPERTS,
    "glm4_moe": {"moe_intermediate_size": 128},
    "gpt_oss": {},
    "gemma3": {"head_dim": 256},
    "mistral": {},
    "olmo3": {},
    "kimi_k2": tiny.GPU_DEEPSEEK,
}


def fit_and_measure_weights(world, overrides):
    from hybrid3d.commands.bench.memory import weight_memory

    with ranks.trainer_for(world, overrides) as trainer:
        ranks.loop(trainer).fit()
        return weight_memory(ranks.manager(trainer.session), world.device)


@pytest.mark.parametrize("family", KERNEL_SHAPES)
def test_each_family_trains_in_bf16_on_one_copy_of_the_weights(family, models, job, tmp_path):
    if family.startswith("qwen3") and not find_spec("fla"):
        pytest.skip("needs fla-core")
    model = models(family, **tiny.GPU_SHAPE | {"num_hidden_layers": 3} | KERNEL_SHAPES[family])
    replay = {"actor__router_replay__mode": "R3"} if read_model_spec(model).moe else {}
    overrides = job(model, steps=3, actor__optim__lr=2e-3, actor__use_kl_loss=True, **replay)
    (memory,) = ranks.run(1, fit_and_measure_weights, overrides, gpu=True)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    gaps = [row["rollout/logprob_diff_mean"] for row in metrics]
    print(json.dumps(memory | {"logprob_diff_mean": gaps}))
    assert max(gaps) < 0.05 < metrics[-1]["actor/kl_loss"]
    assert bool(metrics[-1]["rollout/fused_decode_share"]) == (family not in ("olmo3", "kimi_k2"))
    assert memory["peak_weight_ratio"] <= 1.2 and metrics[-1]["switch/recoveries"] == 0


@pytest.mark.parametrize("size", [1, 2])
def test_lora_learns_from_a_teachers_top_k_in_bf16(size, models, job, tmp_path):
    teacher = models("llama", seed=1, **tiny.GPU_SHAPE)
    overrides = job(
        models("qwen3", **tiny.GPU_SHAPE),
        steps=8,
        tp=size,
        model__lora_rank=8,
        distillation__enabled=True,
        distillation__teacher_models__teacher_model__model_path=teacher,
        distillation__distillation_loss="{loss_mode:forward_kl_topk,use_task_rewards:false}",
    )
    ranks.run(size, ranks.just_fit, overrides, gpu=True)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["rollout/logprob_diff_mean"] for row in metrics) < 0.05
    assert metrics[-1]["distillation/loss"] < 0.8 * metrics[0]["distillation/loss"]
    assert metrics[-1]["switch/recoveries"] == 0


def test_a_run_resumes_under_either_layer_spec(models, job, tmp_path):
    model = models("qwen3", **tiny.GPU_SHAPE)
    settings = {"steps": 3, "actor__optim__lr": 2e-3, "trainer__save_freq": 1}
    ranks.run(1, ranks.just_fit, job(model, **settings), gpu=True)
    source, end = (tmp_path / f"run/global_step_{step}" for step in (2, 3))

    def resume(spec):
        place = f"resume_from_path:{source},default_local_dir:{tmp_path / spec}"
        more = {"trainer": f"{{resume_mode:resume_path,rollout_data_dir:null,{place}}}"}
        overrides = job(model, model__transformer_engine=spec, **settings, **more)
        ranks.run(1, resume_and_save, overrides, gpu=True)
        start, want = stored(source), stored(end)
        torch.testing.assert_close(stored(tmp_path / spec / source.name), start, rtol=0, atol=0)
        got = stored(tmp_path / spec / end.name)
        return max(((got[k] - want[k]).norm() / (want[k] - start[k]).norm()).item() for k in want)

    with ThreadPoolExecutor() as pool:
        same, local = pool.map(resume, ["null", "false"])
    print(json.dumps({"error of the next update": same, "under the local spec": local}))
    assert same < 0.03 and local < 0.15


def fit_and_name_the_adams(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        engine = ranks.model(trainer.session)
        ranks.loop(trainer).fit()
        return {(type(a).__module__, a.param_groups[0]["step"]) for a in engine.optimizer._adams}


@pytest.mark.skipif(
    not find_spec("amp_C") or bool(find_spec("transformer_engine")),
    reason="needs NVIDIA's Apex, and no Transformer Engine",
)
def test_a_run_under_apexs_adam_saves_and_resumes(models, job, tmp_path):
    model = models("qwen3", **tiny.GPU_SHAPE)
    settings = {"steps": 3, "actor__optim__lr": 2e-3, "trainer__save_freq": 1}
    source, place = tmp_path / "run/global_step_2", f"default_local_dir:{tmp_path / 'again'}"
    resumed = {"trainer": f"{{resume_mode:resume_path,resume_from_path:{source},{place}}}"}
    for more in {}, resumed:
        overrides = job(model, **settings, **more)
        adams = ranks.run(1, fit_and_name_the_adams, overrides, gpu=True)
        assert adams == [{("apex.optimizers.fused_adam", 3)}]
    start, want, got = map(
        stored, (source, *(tmp_path / f"{name}/global_step_3" for name in ("run", "again")))
    )
    error = max(((got[k] - want[k]).norm() / (want[k] - start[k]).norm()).item() for k in want)
    print(json.dumps({"error of the next update": error}))
    assert error < 0.03


def fit_within(world, overrides, gib):
    card = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / card)
    return ranks.just_fit(world, overrides)


def test_a_real_out_of_memory_error_is_survived(job, tmp_path):
    write_model(tmp_path / "model", "small")
    rows = [tiny.row(letter * 2000) for letter in string.ascii_letters]
    overrides = job(
        tmp_path / "model",
        data__train_files=tiny.write_rows(tmp_path / "long.jsonl", rows),
        data__train_batch_size=24,
        data__max_prompt_length=2000,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=2**30,
        actor__optim__lr=1e-6,
        actor__ppo_max_token_len_per_gpu=60_000,
    )
    (logged,) = ranks.run(1, fit_within, overrides, 9, gpu=True)
    last = tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    print(json.dumps({k: v for k, v in last.items() if k.startswith(("fallback", "memory"))}))
    assert "ran out of memory in phase update_actor" in logged
    assert last["step"] == 2 and last["fallback/out_of_memory"] and not last["switch/recoveries"]


def test_the_cache_and_training_together_need_more_than_the_card(job, tmp_path):
    """Needs the whole GPU. Prompts grow with every step, up to one micro-batch of half the card."""
    card = torch.cuda.get_device_properties(0).total_memory
    steps, batch, rng = 50, int(card / 2**30 * 0.7), random.Random(0)
    write_model(tmp_path / "model", "small")
    lengths = [40 * step - rng.randrange(30) for step in range(1, steps + 1) for _ in range(batch)]
    rows = [tiny.row("".join(rng.choices(string.ascii_letters, k=length))) for length in lengths]
    prompts = tiny.write_rows(tmp_path / "growing.jsonl", rows)
    overrides = job(
        tmp_path / "model",
        steps=steps,
        data__train_files=prompts,
        data__val_files=prompts,
        data__val_max_samples=16,
        data__shuffle=False,
        data__train_batch_size=batch,
        data__max_prompt_length=2000,
        rollout__n=2,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=int(0.7 * card),
        actor__optim__lr=1e-6,
        actor__use_kl_loss=True,
        actor__ppo_max_token_len_per_gpu=10**6,
        trainer__test_freq=7,
        trainer__save_freq=20,
        trainer__rollout_data_dir="null",
    )
    ranks.run(1, ranks.just_fit, overrides, gpu=True)
    last = tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    print(
        json.dumps(
            {"card_gb": card / 2**30}
            | {k: last[k] for k in last if "memory/" in k or "switch" in k}
        )
    )
    assert (last["step"], last["switch/recoveries"]) == (steps, 0)
    assert last["memory/kv_cache_gb"] + last["memory/training_peak_gb"] > card / 2**30


def gradients_with_and_without(world, key, overrides, samples):
    found, batch = [], batch_of(world, samples)
    batch.tokens.weights = torch.arange(len(batch.responses.run)).cos()
    for value in "true", "false":
        engine, _ = ranks.engine_for(world, [*overrides, f"{key}={value}"])
        recorded = ranks.record_gradients(engine)
        with engine.updating():
            engine.backward(batch, lambda out, tokens, *_: (out * tokens.weights).sum())
            engine.step(0.0)
        found += recorded
    return found


def assert_both_alike(results, model, tolerance):
    like = dict(oracle.load(model).named_parameters())
    without = ranks.assemble([recorded[1] for recorded in results], like)
    worst = oracle.assert_same_gradients([each[:1] for each in results], [without], tolerance)
    print(json.dumps({"worst_gradient_error": worst}))


@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
@pytest.mark.parametrize("split", [1, 2], ids=["1 rank", "TP2.PP2"])
def test_transformer_engine_gives_the_local_specs_gradients(split, models, job):
    model = models("qwen2", **tiny.GPU_SHAPE)
    overrides = job(model, tp=split, pp=split, actor__ppo_max_token_len_per_gpu=600)
    samples = by_hand([1, 2, 70, 300, 200, 150, 9, 129], per_group=4, prompt_length=40)
    results = ranks.run(split**2, gradients_with_and_without, SPEC, overrides, samples, gpu=True)
    assert_both_alike(results, model, 0.08)


def with_late_copies(world, *arguments):
    """Whatever does not wait for a copy then comes before it."""
    from hybrid3d.training import activation_offload as activations

    copy = activations._Saved._copy

    def late(*given):
        with torch.cuda.stream(activations._side_stream(world.device)):
            torch.cuda._sleep(4_000_000)  # cycles
        copy(*given)

    activations._Saved._copy = late
    return gradients_with_and_without(world, *arguments)


def test_activations_that_return_from_the_host_give_the_same_gradients(job, tmp_path):
    """Each micro-batch saves about twice the window."""
    write_model(model := tmp_path / "model", "small")
    overrides = job(model, actor__strategy="fsdp2", actor__ppo_max_token_len_per_gpu=8192)
    arguments = "enable_activation_offload", overrides, by_hand([1000] * 24, per_group=1)
    assert_both_alike(ranks.run(1, with_late_copies, *arguments, gpu=True), model, 1e-3)
