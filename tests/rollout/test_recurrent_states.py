"""A recurrent state in vLLM belongs to one request, whatever its block held before."""

import pytest
import torch

from hybrid3d.models.families import read_model_spec
from hybrid3d.planner.kv_cache import cache_bytes_for
from tests import oracle, ranks, tiny


def one_after_another(world, overrides, prompts):
    with ranks.trainer_for(world, overrides) as trainer:
        engines, found = ranks.engines(trainer.session), []
        with engines.manager:
            for prompt in prompts:
                (response,) = ranks.generate(engines.replicas.engine, [tiny.request(prompt, 6)])
                found.append((response.tokens.ids.tolist(), response.tokens.log_probs))
    return found


@pytest.mark.ranks
def test_a_prompt_of_one_token_does_not_read_an_earlier_requests_state(models, job):
    folder, prompts = models("qwen3_5"), [[20, 30, 40], [50]] * 8
    overrides = job(folder, rollout__max_num_seqs=1, rollout__ignore_eos=True)
    (found,) = ranks.run(1, one_after_another, overrides, prompts)
    model = oracle.load(folder)
    for prompt, (ids, log_probs) in zip(prompts, found, strict=True):
        want = oracle.log_probs_and_entropy(model, prompt, ids)[0]
        torch.testing.assert_close(torch.from_numpy(log_probs), want, rtol=0, atol=1e-4)


def crowd_the_cache(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine = ranks.generation_engine(trainer.session)
        requests = [tiny.request(range(8, 12 + seed), 90 - 7 * seed, seed) for seed in range(8)]
        return ranks.generate(engine, requests), engine.take_metrics()


@pytest.mark.ranks
def test_states_survive_preemption_and_get_no_drafts(models, job):
    folder = models("qwen3_5")
    overrides = job(
        folder,
        data__max_response_length=90,
        rollout__ignore_eos=True,
        rollout__speculative_tokens=3,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=cache_bytes_for(
            read_model_spec(folder), 1, 4, 3, 100
        ),
    )
    ((turns, metrics),) = ranks.run(1, crowd_the_cache, overrides)
    assert metrics["rollout/preemptions"] and metrics["rollout/fused_decode_share"] > 0.5
    model = oracle.load(folder)
    for turn in turns:
        ids = turn.prompt_ids.tolist(), turn.tokens.ids.tolist()
        want = oracle.log_probs_and_entropy(model, *ids)[0]
        torch.testing.assert_close(torch.from_numpy(turn.tokens.log_probs), want, rtol=0, atol=1e-4)


@pytest.mark.ranks
def test_a_cpu_generates_in_bf16(models, job):
    folder = models("qwen3_5_text")
    prompt = list(range(8, 20))
    overrides = job(folder, model__dtype="bfloat16", rollout__ignore_eos=True)
    (((ids, log_probs),),) = ranks.run(1, one_after_another, overrides, [prompt])
    want = oracle.log_probs_and_entropy(oracle.load(folder), prompt, ids)[0]
    assert (want - torch.tensor(log_probs)).abs().median() < 0.1
