"""A frozen model whose weights arrive during its pass, against one that stays on the device."""

import pytest
import torch

from tests import ranks, tiny
from tests.batches import batch_of, by_hand

pytestmark = pytest.mark.ranks


def outputs_with_and_without(world, overrides):
    """Fresh device memory holds NaNs, and on a GPU each copy starts late."""
    from hybrid3d.training.strategies.offload import Offload

    allocate, copy = Offload._allocate, Offload._copy

    def poisoned(self):
        allocate(self)
        for tensor in self._tensors:
            tensor.fill_(torch.nan)

    def late(self, *tensors):
        if self._stream:
            with torch.cuda.stream(self._stream):
                torch.cuda._sleep(40_000_000)  # cycles
        copy(self, *tensors)

    Offload._allocate, Offload._copy = poisoned, late
    found, batch = [], batch_of(world, by_hand([9, 30, 4, 17]))
    for value in "false", "true":
        key = f"actor_rollout_ref.ref.megatron.param_offload={value}"
        engine, _ = ranks.engine_for(world, [*overrides, key], "ref")
        found += [engine.forward(batch), engine.forward(batch)]
    return found, sum(p.untyped_storage().nbytes() for p in engine.param_shards)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("pp", "tied"), [(1, False), (2, True)])
def test_weights_that_arrive_during_the_pass_give_the_same_outputs(pp, tied, gpu, models, job):
    shape = (tiny.GPU_SHAPE if gpu else {}) | {"num_hidden_layers": 10}
    model = models("qwen2", tie_word_embeddings=tied, **shape)
    overrides = job(model, pp=pp, actor__use_kl_loss=True)
    for (want, *others), held in ranks.run(pp, outputs_with_and_without, overrides, gpu=gpu):
        assert all(torch.equal(each, want) for each in others)
        assert held == 0
