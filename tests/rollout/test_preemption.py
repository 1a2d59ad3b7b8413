"""Requests that lose their KV cache while a burst is sampling for them."""

import numpy as np
import pytest
import torch

from hybrid3d.models.families import read_model_spec
from hybrid3d.planner.kv_cache import cache_bytes_for
from tests import oracle, ranks, tiny

pytestmark = pytest.mark.ranks

LIMITS = [*range(60, 110, 4)]


def sample_in_a_small_cache(world, overrides):
    """The responses, the tokens in flight at each preemption, and what the scheduler has left."""
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine, in_flight, left = ranks.generation_engine(trainer.session), [], []
        scheduler = engine.internals.scheduler
        ranks.before(
            scheduler, "_preempt_request", lambda r, *_: in_flight.append(r.num_in_flight_tokens)
        )
        ranks.before(
            scheduler,
            "_free_request",
            lambda r: left.append((r.num_in_flight_tokens, r.num_stale_output_tokens)),
        )
        requests = [tiny.request(range(8, 28 + i % 3), n, i) for i, n in enumerate(LIMITS)]
        return ranks.generate(engine, requests), in_flight, left, engine.take_metrics()


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [True, False], ids=["our step", "vLLM's step"])
def test_a_request_preempted_during_a_burst_keeps_its_tokens_and_log_probs(fused, gpu, models, job):
    folder = models("llama", **tiny.GPU_SHAPE if gpu else {})
    four_sequences = cache_bytes_for(read_model_spec(folder), 1, 2 if gpu else 4, 4, 100)
    overrides = job(
        folder,
        data__max_response_length=max(LIMITS),
        rollout__ignore_eos=True,
        rollout__fused_decode=fused,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=four_sequences,
    )
    ((responses, in_flight, left, metrics),) = ranks.run(
        1, sample_in_a_small_cache, overrides, gpu=gpu
    )
    assert in_flight.count(16) >= 3, in_flight
    assert set(left) == {(0, 0)}
    assert (metrics["rollout/fused_decode_share"] > 0.5) == fused
    assert [each.length for each in responses] == LIMITS
    model = oracle.load(folder)
    for each in responses:
        ids = each.prompt_ids.tolist(), each.tokens.ids.tolist()
        want = oracle.log_probs_and_entropy(model, *ids)[0]
        found = torch.from_numpy(np.asarray(each.tokens.log_probs))
        torch.testing.assert_close(found, want, rtol=0, atol=0.15 if gpu else 1e-4)
