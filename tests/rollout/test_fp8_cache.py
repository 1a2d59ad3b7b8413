"""The KV cache in FP8, inside the real vLLM, against transformers."""

import json

import numpy as np
import pytest
import torch

from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from tests import oracle, ranks, tiny
from tests.rollout.decoding import GPU_SHAPES, gaps_to, is_fitted

FP8 = "actor_rollout_ref.rollout.kv_cache_dtype=fp8"
GROWTH = 4096  # A scale of 1, or the last step's, would cut off values that have grown this much.


def grow_values(weights):
    """Make the values larger, and leave the model's function as it was."""
    for name, weight in weights.items():
        if name.endswith("qkv_proj.weight"):
            heads = weights[name.replace("qkv_proj", "o_proj")]
            kv_size = (len(weight) - heads.shape[1]) // 2
            weight[-kv_size:] *= GROWTH
            weights[name.replace(".weight", ".bias")][-kv_size:] *= GROWTH
            heads /= GROWTH


def sample_before_and_after_the_weights_change(world, overrides):
    """The second time, every burst drafts."""
    rng, rounds = np.random.default_rng(0), []
    prompts = [rng.integers(8, 100, length) for length in (3, 20, 50)]
    with ranks.trainer_for(world, overrides) as trainer:
        engine = ranks.generation_engine(trainer.session)
        for width in 1, 2:
            with ranks.manager(trainer.session), torch.no_grad():
                if width == 2:
                    grow_values(engine.weights())
                engine.internals.scheduler.drafter.choose_width = lambda *_, width=width: width
                requests = [tiny.request(prompts[i // 2], 40, i) for i in range(6)]
                rounds.append(ranks.generate(engine, requests))
        return rounds, {cache.itemsize for cache in engine.internals.cache_tensors()}


@pytest.mark.ranks
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tp", [1, 2])
def test_log_probs_stay_near_transformers_as_the_scales_follow_the_weights(tp, gpu, models, job):
    folder = models("qwen2", **tiny.GPU_SHAPE if gpu else {})
    overrides = job(
        folder,
        gen_tp=tp,
        data__max_prompt_length=50,
        data__max_response_length=40,
        rollout__ignore_eos=True,
        rollout__speculative_tokens=1,
    )
    (rounds, item_bytes), *_ = ranks.run(
        tp, sample_before_and_after_the_weights_change, [*overrides, FP8], gpu=gpu
    )
    assert item_bytes == {1}
    model = oracle.load(folder)
    for turns in rounds:
        gaps = gaps_to(model, turns)
        print(json.dumps({"mean_gap": np.mean(gaps)}))
        assert np.mean(gaps) < 0.06


def sample_after_a_prompt_of_one_token(world, overrides):
    prompts = np.random.default_rng(0).integers(8, 100, (4, 20))
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine = ranks.generation_engine(trainer.session)
        ranks.generate(engine, [tiny.request(prompts[0, :1], 2)])
        return ranks.generate(engine, [tiny.request(prompt, 20) for prompt in prompts])


@pytest.mark.ranks
def test_scales_that_one_token_has_set_cut_off_no_later_keys(models, job):
    folder = models("qwen2", **tiny.GPU_SHAPE)
    lengths = {"data__max_prompt_length": 50, "data__max_response_length": 20}
    overrides = [*job(folder, rollout__ignore_eos=True, **lengths), FP8]
    (turns,) = ranks.run(1, sample_after_a_prompt_of_one_token, overrides)
    assert np.mean(gaps_to(oracle.load(folder), turns)) < 0.06


def key_that_is_made_exact(world, overrides, prompts):
    from hybrid3d.kernels.decode.fp8 import Fp8Format

    keys = []
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        ranks.before(Fp8Format, "make_exact", lambda _, key: keys.append(key.flatten().tolist()))
        engine = ranks.generation_engine(trainer.session)
        ranks.generate(engine, [tiny.request(prompt, 2) for prompt in prompts])
    return keys[0]


@pytest.mark.ranks
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_first_tokens_key_is_found_among_prompts_that_share_their_start(gpu, models, job):
    """vLLM puts the requests that start after the shared blocks first, as they are shorter."""
    folder = models("qwen2", **tiny.GPU_SHAPE if gpu else {})
    prompts = [np.r_[10:50, last] for last in (60, 61, 62)]
    overrides = [*job(folder, data__max_prompt_length=50), FP8]
    (found,) = ranks.run(1, key_that_is_made_exact, overrides, prompts, gpu=gpu)
    model = oracle.load(folder).model
    layer = model.layers[0]
    want = layer.self_attn.k_proj(layer.input_layernorm(model.embed_tokens.weight[10]))
    assert (torch.tensor(found) - want).norm() < 0.02 * want.norm()


def sample_from_long_prompts(world, overrides):
    prompts = np.random.default_rng(0).integers(8, 100, (3, 50))
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine = ranks.generation_engine(trainer.session)
        turns = ranks.generate(engine, [tiny.request(prompt, 40) for prompt in prompts])
        return turns, engine.take_metrics()


@pytest.mark.ranks
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_it_serves_sinks_windows_and_the_attention_between_recurrent_layers(
    family, gpu, models, job
):
    folder = models(family, **tiny.GPU_SHAPE | GPU_SHAPES.get(family, {}) if gpu else {})
    lengths = {"data__max_prompt_length": 50, "data__max_response_length": 40}
    overrides = [*job(folder, rollout__ignore_eos=True, **lengths), FP8]
    ((turns, metrics),) = ranks.run(1, sample_from_long_prompts, overrides, gpu=gpu)
    assert metrics["rollout/fused_decode_share"] > 0.9
    assert 1e-4 < np.median(gaps_to(oracle.load(folder), turns)) < (0.07 if gpu else 0.04)


def scales_after_a_warm_up(world, overrides):
    """Only a GPU warms up, so here a prompt is answered in its place."""
    from hybrid3d.rollout.vllm import engine, warm_up

    def prepare(vllm, internals, *rest):
        warm_up.prepare_to_decode(vllm, internals, *rest)
        warm_up._answer_one_prompt(vllm, internals)

    engine.prepare_to_decode = prepare
    fitted = []
    ranks.before(engine.Engine, "wake_up", lambda self: fitted.append(is_fitted(self)))
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        return fitted[0]


@pytest.mark.ranks
def test_the_warm_up_leaves_no_scales_behind_since_eval_never_switches(models, job):
    (fitted,) = ranks.run(1, scales_after_a_warm_up, [*job(models("qwen2")), FP8])
    assert fitted == [False] * 3


def test_importance_correction_is_on_unless_the_user_has_chosen():
    key = "algorithm.rollout_correction.rollout_is"
    assert load_config([]).algorithm.rollout_correction.rollout_is is None
    assert load_config([FP8]).algorithm.rollout_correction.rollout_is == "token"
    for choice, want in ("sequence", "sequence"), ("null", None):
        assert load_config([FP8, f"{key}={choice}"]).algorithm.rollout_correction.rollout_is == want


@pytest.mark.parametrize(
    "family, changes, cause",
    [("deepseek_v3", {}, "latent"), ("qwen2", {"rollout__fused_decode": False}, "fused_decode")],
)
def test_it_is_refused_where_vllms_step_would_run(family, changes, cause, models, job):
    config = load_config([*job(models(family), **changes), FP8])
    with pytest.raises(InputError, match=f"kv_cache_dtype=fp8 needs hybrid3d's decode .*{cause}"):
        resolve(config, 1)
