"""Adam on the host, against Adam on the device."""

import pytest

from hybrid3d.checkpoint.format import KINDS, checkpoint_files
from hybrid3d.checkpoint.saver import Saver
from tests import ranks, tiny
from tests.batches import batch_of, by_hand
from tests.checkpoints import stored

pytestmark = pytest.mark.ranks

KEY = "actor_rollout_ref.actor.optim.override_optimizer_config"
BF16_MOMENTS = f"{KEY}={{use_precision_aware_optimizer:true,exp_avg_sq_dtype:bf16}}"


def three_updates(world, overrides, folder):
    """Make the same updates on the device, and on the host with a resume before the last."""
    from hybrid3d.training.strategies import host_adam

    def update(engine, count):
        with engine.updating():
            for _ in range(count):
                engine.backward(batch_of(world, by_hand([9, 30])), lambda out, *_: out[0].sum())
                engine.step(1e-4)

    def save(engine, name):
        Saver(world).save(folder / name, [engine], ranks.A_RUN)
        return ranks.weight_pieces(engine)

    host_adam.CHUNK = 1000
    on_device, _ = ranks.engine_for(world, overrides)
    update(on_device, 3)
    first, resumed = (
        ranks.engine_for(world, [*overrides, f"{KEY}.optimizer_cpu_offload=true"])[0] for _ in "ab"
    )
    update(first, 2)
    save(first, "early")
    resumed.load_state({k: checkpoint_files(folder / "early", kind=k) for k in KINDS}, 2)
    update(resumed, 1)
    held = [
        sum("exp_avg" in state for adam in engine.optimizer._adams for state in adam.state.values())
        for engine in (on_device, resumed)
    ]
    # Transformer Engine's Adam would fill an empty state on the device.
    assert all(each.adam.state[each.master] for each in resumed.optimizer._shards)
    return save(on_device, "device"), save(resumed, "host"), held


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("strategy", "more"), [("megatron", []), ("fsdp2", [BF16_MOMENTS])])
def test_three_updates_in_bf16_equal_the_devices(strategy, more, gpu, models, job, tmp_path):
    model = models("qwen2", **tiny.GPU_SHAPE if gpu else {})
    settings = {"model__dtype": "bfloat16", "actor__optim__weight_decay": 1}
    overrides = [*job(model, actor__strategy=strategy, **settings), *more]
    results = ranks.run(2, three_updates, overrides, tmp_path, gpu=gpu)
    early, device, host = (stored(tmp_path / name) for name in ("early", "device", "host"))
    for key in (key for key in device if key[1] == "weight"):
        assert (host[key] - device[key]).norm() < 0.05 * (device[key] - early[key]).norm(), key
    masters = {name: tensor for (_, kind, name), tensor in host.items() if kind == "weight"}
    computed_with = ranks.assemble([pieces for _, pieces, _ in results], like=masters)
    assert all(computed_with[n].bfloat16().equal(w.bfloat16()) for n, w in masters.items())
    assert all(before > 0 == after for *_, (before, after) in results)
