"""The fused decode step inside the real vLLM, against transformers."""

import json

import numpy as np
import pytest
import torch

from tests import oracle, ranks, tiny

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
        worker, fused = engine.internals.worker, engine.internals.worker.fused_burst
        worker.fused_burst = lambda step: bursts.append(step.burst) or fused(step)
        return ranks.generate(engine, requests), bursts


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family, tp", [("llama", 1), ("qwen3", 1), ("qwen2", 2)])
def test_log_probs_are_transformers_and_responses_end_at_their_stop_token(
    family, tp, gpu, models, job
):
    stops = [0, 1]
    shape = tiny.GPU_SHAPE | {"head_dim": 128 if family == "qwen3" else 64}
    shape = shape if gpu else {}
    shape["max_position_embeddings"] = 512
    folder = models(family, generation={"eos_token_id": stops}, **shape)
    settings = {"data__max_prompt_length": 300, "data__max_response_length": 100, "gen_tp": tp}
    groups, device = (48, "cuda") if gpu else (16, "cpu")
    overrides = job(folder, rollout__max_num_seqs=200 if gpu else 70, **settings)
    (samples, bursts), *_ = ranks.run(tp, sample_ragged_groups, overrides, groups, gpu=gpu)
    sizes = [len(burst.shared_tokens) for burst in bursts]
    assert min(sizes) <= 64 < max(sizes) and bursts[0].shared_tokens.max() > 200
    model, gaps = oracle.load(folder).to(device), []
    for each in samples:
        ids = torch.tensor([*each.prompt_ids, *each.tokens.ids], device=device).long()
        sampled = ids[-each.length :, None]
        table = model(ids[None]).logits[0, -each.length - 1 : -1].detach().log_softmax(1)
        want = table.gather(1, sampled)
        gaps += (want[:, 0].cpu() - torch.tensor(each.tokens.log_probs)).abs().tolist()
        assert not np.isin(each.tokens.ids[:-1], stops).any()
        assert each.tokens.ids[-1] in stops or each.length == 100
        if each.sampling.top_k == TOP_K:
            assert (table > want + 0.2).sum(1).max() < TOP_K
    print(json.dumps({"mean_gap": np.mean(gaps), "max_gap": max(gaps), "batches": sizes}))
    assert np.mean(gaps) < 0.025 and max(gaps) < (0.2 if gpu else 1e-4)
