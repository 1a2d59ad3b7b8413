"""The fused decode step inside the real vLLM, against transformers."""

import json

import numpy as np
import pytest
import torch

from hybrid3d.models.families import read_model_spec
from tests import oracle, ranks, tiny
from tests.rollout.decoding import GPU_SHAPES

pytestmark = pytest.mark.ranks

TOP_K = 5


def sample_ragged_groups(world, overrides, groups):
    """Groups outnumber the places and end on their own, so batches of every size are decoded."""
    rng, requests = np.random.default_rng(0), []
    for group in range(groups):
        prompt = [*range(8, 48), *rng.integers(8, 100, rng.integers(1, 260))]
        top_k = TOP_K if group >= groups - 3 else -1
        for _ in range(5):
            requests.append(tiny.request(prompt, 100, len(requests), top_k=top_k))
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine, bursts = ranks.generation_engine(trainer.session), []
        fused = engine.internals.worker.fused_decode
        ranks.before(fused, "run", lambda step: bursts.append(step.burst))
        samples = ranks.generate(engine, requests)
        for seeds in range(1), range(1, 3):  # So few have kernels of their own for experts.
            samples += ranks.generate(engine, [tiny.request(prompt, 100, seed) for seed in seeds])
        return samples, bursts


def shared_tokens_of_interleaved_groups(world, overrides):
    prompts = np.random.default_rng(0).integers(8, 100, [3, 280])
    requests = [tiny.request([*prompt, 8 + n], 40, n) for n in range(4) for prompt in prompts]
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine, shared = ranks.generation_engine(trainer.session), []
        fused = engine.internals.worker.fused_decode
        ranks.before(fused, "run", lambda step: shared.append(step.burst.shared_tokens))
        ranks.generate(engine, requests)
        return shared[0]


def test_requests_share_their_prompt_in_whatever_order_they_start(models, job):
    lengths = {"data__max_prompt_length": 300, "data__max_response_length": 40}
    folder = models("llama", max_position_embeddings=512)
    overrides = job(folder, rollout__ignore_eos=True, rollout__max_num_seqs=12, **lengths)
    (shared,) = ranks.run(1, shared_tokens_of_interleaved_groups, overrides)
    assert (shared > 200).tolist() == 3 * [False, True, True, True]


FAMILIES = [
    ("llama", 1),
    ("qwen3", 1),
    ("qwen2", 2),
    ("mistral", 1),
    ("gemma3_text", 1),
    ("qwen3_moe", 1),
    ("gpt_oss", 2),
    ("glm4_moe", 1),
    ("qwen3_5_text", 2),
    ("qwen3_next", 1),
]
# With these many experts, our kernels serve the batches of up to four or two rows.
OWN_SHAPES = {
    "qwen3_moe": {"num_experts": 32},
    "gpt_oss": {
        "num_local_experts": 24,
        "rope_parameters": tiny.OWN_SHAPES["gpt_oss"]["rope_parameters"] | {"factor": 8.0},
    },
}


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family, tp", FAMILIES)
def test_log_probs_are_transformers_and_responses_end_at_their_stop_token(
    family, tp, gpu, models, job
):
    stops = [0, 1]
    shape = tiny.GPU_SHAPE | GPU_SHAPES.get(family, {}) if gpu else {}
    shape |= {"max_position_embeddings": 512} | OWN_SHAPES.get(family, {})
    folder = models(family, generation={"eos_token_id": stops}, **shape)
    settings = {"data__max_prompt_length": 300, "data__max_response_length": 100, "gen_tp": tp}
    settings["rollout__engine_kwargs__vllm__kv_cache_memory_bytes"] = 2**32 if gpu else 2**26
    groups, device = (48, "cuda") if gpu else (16, "cpu")
    overrides = job(folder, rollout__max_num_seqs=200 if gpu else 70, **settings)
    (samples, bursts), *_ = ranks.run(tp, sample_ragged_groups, overrides, groups, gpu=gpu)
    sizes = [len(burst.shared_tokens) for burst in bursts]
    assert {1, 2} < set(sizes) and max(sizes) > 64
    assert read_model_spec(folder).recurrent or bursts[0].shared_tokens.max() > 200
    model, gaps, outside_top_k = oracle.load(folder).to(device), [], []
    for each in samples:
        ids = torch.tensor([*each.prompt_ids, *each.tokens.ids], device=device).long()
        sampled = ids[-each.length :, None]
        table = model(ids[None]).logits[0, -each.length - 1 : -1].detach().log_softmax(1)
        want = table.gather(1, sampled)
        gaps.append((want[:, 0].cpu() - torch.tensor(each.tokens.log_probs)).abs().numpy())
        assert not np.isin(each.tokens.ids[:-1], stops).any()
        assert each.tokens.ids[-1] in stops or each.length == 100
        if each.sampling.top_k == TOP_K:
            outside_top_k += ((table > want + 0.2).sum(1) >= TOP_K).tolist()
    of_few, gaps = np.concatenate(gaps[-3:]), np.concatenate(gaps)
    found = {"mean": gaps.mean(), "max": gaps.max(), "median": np.median(gaps)}
    found |= {"median of few": np.median(of_few), "90%": np.quantile(gaps, 0.9)}
    print(json.dumps(found, default=float), np.mean(outside_top_k))
    if gpu and read_model_spec(folder).moe:  # In bf16, some tokens go to other experts.
        assert max(found["median"], found["median of few"]) < 0.04 and found["90%"] < 0.2
        assert np.mean(outside_top_k) < 0.05
    else:
        assert found["mean"] < 0.025 and found["max"] < (0.2 if gpu else 1e-4)
        assert not any(outside_top_k)
