"""The training engine alone, on batches made by hand, against transformers."""

import dataclasses
import itertools
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hybrid3d import Session
from hybrid3d.batch.agreement import check_log_probs
from hybrid3d.checkpoint.format import checkpoint_files
from hybrid3d.checkpoint.saver import Saver
from hybrid3d.config import load_config
from hybrid3d.config.copies import with_given
from hybrid3d.config.programs import TRAINING
from hybrid3d.errors import Disagreement
from hybrid3d.job.job import resolve
from hybrid3d.job.role import Budget
from hybrid3d.ppo.actor import Actor
from hybrid3d.ppo.losses import vanilla
from hybrid3d.training.strategies.optimizer import MOMENTS
from tests import oracle, ranks
from tests.batches import batch_of, by_hand

pytestmark = pytest.mark.ranks

MODES = "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
BUDGETS = Budget(99, sequences=1), Budget(99, sequences=2), Budget(16), Budget(999)


def update_in_every_way(world, overrides, samples, advantages):
    without_vllm = TRAINING._replace(command="sft", has_own_loop=True)
    config = load_config([*overrides, "data.train_files=[]"], program=without_vllm)
    with Session.for_training(resolve(config, world.size), world) as session:
        engine = ranks.model(session)
        recorded = ranks.record_gradients(engine)
        for mode, budget in itertools.product(MODES, BUDGETS):
            ranks.set_loss_agg_mode(session, mode)
            engine.role = dataclasses.replace(engine.role, update_budget=budget)
            actor = Actor(session, vanilla)
            batch = batch_of(world, samples)
            runs = advantages.split(batch.lengths.tolist())
            batch.tokens.advantages = torch.cat([advantages[:0], *(runs[i] for i in batch.own)])
            actor.add_missing_log_probs(batch)
            actor.update(batch)
    return recorded


@pytest.mark.parametrize(
    ("dp", "pp", "kind"),
    [
        *((dp, pp, "dense") for dp, pp in [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1)]),
        (2, 1, "ep"),
        (4, 1, "ep"),
        (3, 1, "fsdp2"),
    ],
)
def test_gradients_do_not_depend_on_the_cut(dp, pp, kind, models, job):
    """At DP3, two-sequence micro-batches leave one rank with nothing at all."""
    overrides = job(
        models("qwen3_moe" if kind == "ep" else "llama"),
        pp=pp,
        ep=dp if kind == "ep" else 1,
        actor__strategy="fsdp2" if kind == "fsdp2" else "megatron",
        data__train_batch_size=2,
        data__max_response_length=30,
        actor__optim__lr=0,
        actor__entropy_coeff=0.1,
        actor__megatron__overlap_grad_reduce=dp == 3,
        rollout__logprob_tolerance=99,
    )
    samples, plain = by_hand([1, 2, 7, 30]), oracle.Run(load_config(overrides))
    for mode in MODES:
        plain.config = with_given(plain.config, {"actor_rollout_ref.actor.loss_agg_mode": mode})
        plain.step(samples)
    recorded = ranks.run(dp * pp, update_in_every_way, overrides, samples, plain.advantages[0])
    oracle.assert_same_gradients(recorded, [g for g in plain.gradients["actor"] for _ in BUDGETS])


def learn(world, overrides, samples):
    with ranks.trainer_for(world, overrides) as trainer:
        recorded = ranks.record_gradients(ranks.model(trainer.session))
        trainer.session.generate = lambda: batch_of(world, samples)
        return recorded, trainer.step()


@pytest.mark.parametrize(
    "correction",
    [
        {"rollout_is": "token"},
        {"rollout_is": "sequence", "rollout_is_threshold": 1.2},
        {"rollout_is": "token", "rollout_is_threshold": 1.1, "rollout_is_batch_normalize": True},
        {"rollout_is": "token", "rollout_is_threshold": "0.8_1.3"},
        {"rollout_rs": "token_k1,seq_max_k2", "rollout_rs_threshold": "0.7_1.2,0.15"},
        {"rollout_rs": "seq_mean_k3,seq_sum_k1", "rollout_rs_threshold": "0.06,0.3_2.0"},
        {
            "bypass_mode": True,
            "rollout_rs": "token_k2",
            "rollout_rs_threshold": 0.1,
            "rollout_is": "token",
        },
    ],
)
def test_masked_empty_and_unscored_responses_carry_nothing(correction, models, job):
    """Also rollout correction, which is what reads vLLM's log-probs."""
    overrides = job(
        models("qwen3"),
        actor__ppo_micro_batch_size_per_gpu=1,
        actor__ppo_epochs=2,
        actor__optim__lr=1e-3 if "bypass_mode" in correction else 1e-2,
        rollout__logprob_tolerance=1,
        **{f"algorithm__rollout_correction__{key}": value for key, value in correction.items()},
    )
    plain = oracle.Run(load_config(overrides))
    samples = by_hand([0, 1, 5, 9, 4, 6, 3, 7, 2, 4, 5, 6], 3)
    samples[3]["mask"][[0, 4, 5, 8]] = False
    samples[4]["mask"][:] = False
    for index in 7, 9, 10:  # which leaves the last without a group
        samples[index]["score"] = math.nan
    torch.manual_seed(0)
    for s in samples[1:]:
        near = plain.forward(plain.reference, s)[0].detach()
        s["rollout_log_probs"] = near + 0.3 * torch.randn(len(near))
        dirty = np.resize(np.array([np.nan, -200], np.float32), len(s["mask"]))
        dirty[s["mask"].numpy()] = s["rollout_log_probs"].numpy()
        s["sampled_with"] = dirty

    results = ranks.run(2, learn, overrides, samples)
    plain.step([s for index, s in enumerate(samples) if index in (1, 2, 3, 5, 6, 8)])
    oracle.assert_same_gradients([recorded for recorded, _ in results], plain.gradients["actor"])
    metrics = results[0][1]
    assert all(map(math.isfinite, metrics.values()))
    assert (metrics["reward/left_out"], metrics["response/aborted_ratio"]) == (6, 1 / 12)


@pytest.mark.parametrize("skip", [True, False])
def test_skipping_groups_without_advantage_keeps_the_gradient(skip, models, job):
    overrides = job(
        models("llama"),
        data__train_batch_size=6,
        actor__ppo_mini_batch_size=2,
        actor__skip_zero_advantages=skip,
        rollout__logprob_tolerance=99,
    )
    samples = by_hand([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
    for index in 0, 1, 6, 7:
        samples[index]["score"] = 0.1
    ((recorded, metrics),) = ranks.run(1, learn, overrides, samples)
    plain = oracle.Run(load_config(overrides))
    plain.step(samples)
    oracle.assert_same_gradients([recorded], plain.gradients["actor"])
    everything = torch.cat([plain.forward(plain.reference, s)[1] for s in samples]).mean().item()
    assert (metrics["actor/entropy"] == pytest.approx(everything, rel=1e-5)) != skip


def overflow(world, overrides):
    engine, _ = ranks.engine_for(world, overrides)
    before, batch = ranks.weight_pieces(engine), batch_of(world, by_hand([3, 4, 5, 6]))
    with engine.updating():
        factor = math.inf if world.rank == world.size - 1 else 1.0
        engine.backward(batch, lambda outputs, *_: factor * outputs[0].sum())
        assert not math.isfinite(engine.step(0.1))
        assert all(
            torch.equal(a, b)
            for (_, a), (_, b) in zip(before, ranks.weight_pieces(engine), strict=True)
        )
        engine.backward(batch, lambda outputs, *_: outputs[0].sum())
        assert math.isfinite(engine.step(0.1))
    assert all(values.isfinite().all() for _, values in ranks.weight_pieces(engine))
    assert engine.optimizer.updates == 1


def test_a_gradient_that_overflows_on_one_rank_updates_none(models, job):
    ranks.run(4, overflow, job(models("llama"), pp=2))


def forward_each(world, jobs, samples):
    batch = batch_of(world, samples)
    return [ranks.whole(batch, ranks.engine_for(world, each)[0].forward(batch)) for each in jobs]


ROPES = [
    {"rope_type": "default", "rope_theta": 123.0},
    {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 32,
    },
    {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
]


def test_log_probs_and_entropy_with_each_rope_past_its_original_limit(models, job):
    """Hidden 32, 4 heads of size 16, TP2. With 30 words, one rank has nothing but padding."""
    shapes = [{"rope_parameters": rope, "num_attention_heads": 4} for rope in ROPES]
    folders = [models("llama", **shape) for shape in [*shapes, {"vocab_size": 30}]]
    samples = by_hand([12, 7], prompt_length=46)
    for s in samples:
        s["prompt_ids"], s["response_ids"] = (
            [i % 30 for i in s[k]] for k in ("prompt_ids", "response_ids")
        )
    outputs = ranks.run(2, forward_each, [job(folder, tp=2) for folder in folders], samples)[0]
    for folder, got in zip(folders, outputs, strict=True):
        model = oracle.load(folder)
        want = [
            oracle.log_probs_and_entropy(model, s["prompt_ids"], s["response_ids"]) for s in samples
        ]
        torch.testing.assert_close(
            got, torch.cat([*map(torch.stack, want)], dim=1), rtol=0, atol=2e-5
        )
    assert all((outputs[0] - other).abs().max() > 0.01 for other in outputs[1:4])


@pytest.mark.parametrize("rope", ROPES[1:], ids=lambda rope: rope["rope_type"])
def test_vllm_uses_the_same_rope(rope, models, job):
    overrides = job(models("llama", rope_parameters=rope, num_attention_heads=4))
    assert ranks.run(1, one_step, overrides)[0]["rollout/logprob_diff_max"] < 1e-4


def one_step(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        return ranks.loop(trainer).step()


def chunked(world, overrides, samples):
    from hybrid3d.job import role

    role.LOGIT_ROWS = 20
    engine, _ = ranks.engine_for(world, overrides)
    recorded = ranks.record_gradients(engine)
    for parameter in engine.param_shards:  # as running out of memory in Megatron's hook leaves it
        parameter.grad = torch.ones_like(parameter)
    with engine.updating():
        engine.backward(
            batch_of(world, samples), lambda out, *_: (out[0] + 0.1 * out[1] ** 2).sum()
        )
        engine.step(0)
    return recorded


@pytest.mark.parametrize("chunking", [True, False])
def test_entropy_and_log_probs_have_autograds_gradient_at_tp2(chunking, models, job):
    folder, samples = models("llama", tie_word_embeddings=True), by_hand([9, 1, 8, 4])
    overrides = job(folder, tp=2, actor__entropy_from_logits_with_chunking=chunking)
    model = oracle.load(folder)
    for s in samples:
        log_probs, entropy = oracle.log_probs_and_entropy(model, s["prompt_ids"], s["response_ids"])
        (log_probs + 0.1 * entropy**2).sum().backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    oracle.assert_same_gradients(ranks.run(2, chunked, overrides, samples), [expected])


def step_at_rate_zero(world, overrides, checkpoint):
    def step(lr):
        with engine.updating():
            engine.backward(batch_of(world, by_hand([3, 4])), lambda outputs, *_: outputs[0].sum())
            engine.step(lr)
        return ranks.weight_pieces(engine)

    engine, _ = ranks.engine_for(world, overrides)
    loaded = step(0)
    Saver(world).save(checkpoint, [engine], ranks.A_RUN)
    moved = step(0.1)
    engine.load_state({"weight": checkpoint_files(checkpoint)}, updates=0)
    group = engine.optimizer.groups[0]
    return loaded, moved, step(0), (group["betas"], group["eps"])


@pytest.mark.parametrize("offload", [False, True])
def test_the_optimizer_starts_from_the_loaded_weights_and_settings(offload, models, job, tmp_path):
    folder = models("qwen2")
    overrides = job(
        folder,
        model__dtype="bfloat16",
        actor__megatron__optimizer_offload=offload,
        actor__optim__betas="[0.5,0.6]",
        actor__optim__eps="1e-6",
    )
    loaded, moved, restored, held = zip(
        *ranks.run(2, step_at_rate_zero, overrides, tmp_path / "c"), strict=True
    )
    files = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    for pieces in loaded, restored:
        torch.testing.assert_close(ranks.assemble(pieces, files), files, rtol=0, atol=0)
    assert not any(torch.equal(t, files[name]) for name, t in ranks.assemble(moved, files).items())
    assert held[0] == ((0.5, 0.6), 1e-6)


def count_reads(world, overrides):
    from hybrid3d.models import tensor_files as files

    read, open_file = [], files.open_file

    class Counting:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            assert name in ("keys", "get_shape", "get_dtype"), f"{name} may read a whole tensor"
            return getattr(self.inner, name)

        def get_slice(self, key):
            return Counting(self.inner.get_slice(key))

        def __getitem__(self, index):
            read.append(self.inner[index].numel())
            return self.inner[index]

    files.open_file = lambda *arguments: Counting(open_file(*arguments))
    engine, _ = ranks.engine_for(world, overrides)
    return sum(read), sum(region.size for region, _ in ranks.weight_pieces(engine))


def test_each_rank_reads_only_its_own_slices(models, job):
    folder = models("llama")
    whole = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    for read, held in ranks.run(4, count_reads, job(folder, tp=2, pp=2)):
        assert read == held < 0.4 * whole


def steps_on_one_batch(world, overrides):
    engine, _ = ranks.engine_for(world, overrides)
    with engine.updating():
        for _ in range(4):
            engine.backward(batch_of(world, by_hand([9, 30])), lambda output, *_: output[0].sum())
            engine.step(1e-3)
        dtypes = {t[m].dtype for *_, t in engine.optimizer.state() for m in MOMENTS}
    return ranks.weight_pieces(engine), dtypes


@pytest.mark.parametrize("strategy", ["megatron", "fsdp2"])
def test_bf16_moments_take_nearly_the_steps_of_adamw(strategy, models, job):
    compact = "{use_precision_aware_optimizer:true,exp_avg_dtype:bf16,exp_avg_sq_dtype:bf16}"
    settings = {"actor__optim__override_optimizer_config": compact, "actor__strategy": strategy}
    overrides = job(
        models("llama"), actor__optim__lr=1e-3, actor__optim__weight_decay=1, **settings
    )
    results, plain = ranks.run(2, steps_on_one_batch, overrides), oracle.Run(load_config(overrides))
    model, start = plain.models["actor"], oracle.as_stored(plain.reference)
    for _ in range(4):
        model.zero_grad()
        sum(plain.forward(model, sample)[0].sum() for sample in by_hand([9, 30])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        plain.optimizers["actor"].step()
    trained = ranks.assemble([pieces for pieces, _ in results], like=start)
    assert results[0][1] == {torch.bfloat16}
    for name, want in oracle.as_stored(model).items():
        assert (trained[name] - want).norm() < 0.02 * (want - start[name]).norm(), name


@pytest.mark.parametrize(("fp8", "gap", "stops"), [(0, 0.55, 1), (1, 0.55, 0), (1, 1.5, 1)])
def test_the_log_prob_check_allows_for_fp8(fp8, gap, stops):
    """0.55 is what FP8 gives at Qwen2-7B's shape."""
    config = load_config([f"actor_rollout_ref.model={{path:m,dtype:bfloat16,fp8:{bool(fp8)}}}"])
    batch = batch_of(ranks.ALONE, by_hand([3, 4]))
    with pytest.raises(Disagreement) if stops else nullcontext():
        check_log_probs(batch, torch.full([7], -gap), 0, config.model, config.rollout)
