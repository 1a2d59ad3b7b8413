"""A recurrent state in vLLM belongs to one request, whatever its block held before."""

import pytest
import torch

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
