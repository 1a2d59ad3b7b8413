"""The switch, with the real Megatron and vLLM. Each test also has a GPU form, with CUDA graphs."""

import gc
import json

import numpy as np
import psutil
import pytest
import torch

from hybrid3d.commands.bench.workloads import write_config
from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from tests import oracle, ranks, tiny

pytestmark = pytest.mark.ranks
on_both = pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])

PROMPTS = [np.arange(8, 48), np.arange(8, 30), np.arange(60, 63)]  # two share a cache block


def greedy(trainer):
    requests = [tiny.request(prompt, 12, temperature=0.0) for prompt in PROMPTS]
    responses = ranks.generate(ranks.generation_engine(trainer.session), requests)
    return [(each.tokens.ids.tolist(), each.tokens.log_probs.tolist()) for each in responses]


def bits(engine):
    return b"".join(
        values.view(torch.uint8).numpy().tobytes() for _, values in ranks.weight_pieces(engine)
    )


def resident(world):
    """Bytes of live tensors. On a CPU, found by the garbage collector."""
    if world.device.type == "cuda":
        return torch.cuda.memory_allocated()
    gc.unfreeze()
    gc.collect()
    storages = [
        x.untyped_storage()
        for x in gc.get_objects()
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == "cpu"
    ]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def poison(manager):
    """What training may leave in the lent memory: NaN, everywhere."""
    assert manager.block.reclaim()
    manager.block.memory.fill_(0xFF)
    manager.block.lend()


def round_trips(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        manager, engine = ranks.manager(trainer.session), ranks.model(trainer.session)
        weights, outputs, memory = bits(engine), [], []
        for trip in range(100):
            if trip:
                poison(manager)
            with manager:
                if trip in (0, 1, 2, 3, 99):
                    outputs.append(greedy(trainer))
            if trip in (3, 99):
                memory.append(resident(world))
        assert bits(engine) == weights
        assert all(output == outputs[0] for output in outputs)
        assert np.isfinite(outputs[0][0][1]).all()
        assert memory[0] == memory[1]
        assert manager.recoveries == 0

        # vLLM holds no weights of its own.
        ours = [*(buffer for buffer, _ in engine.buffers()), manager.block.memory]
        spans = [range(b.data_ptr(), b.data_ptr() + b.nbytes) for b in ours]
        internals = ranks.generation_engine(trainer.session).internals
        for name, parameter in internals.model.named_parameters():
            assert any(parameter.data_ptr() in span for span in spans), name
        assert internals.worker.take_fused_share() > 0.5

        from hybrid3d.rollout.vllm.memory import Memory, bind

        lacking = {k: v for k, v in manager.weights.items() if k != "model.norm.weight"}
        with pytest.raises(RuntimeError, match=r"model\.norm\.weight"):
            bind(internals.model, Memory(lacking, manager.cache, {}, {}))

        # An exception inside, with requests in flight; and one in the middle of the exchange.
        with pytest.raises(KeyError), manager:
            rollout = ranks.generation_engine(trainer.session)
            for index, prompt in enumerate(PROMPTS):
                rollout.submit(tiny.request(prompt, 1 + 5 * index))
            while not rollout.step():
                pass
            raise KeyError
        assert bits(engine) == weights
        rounds = manager._exchange._rounds
        manager._exchange._rounds = [*rounds[:2], ([(None, None)], [], [])]
        with pytest.raises(AttributeError), manager:
            pass
        manager._exchange._rounds = rounds
        assert bits(engine) == weights
        with manager:
            assert greedy(trainer) == outputs[0]


@on_both
@pytest.mark.parametrize(
    "layout", [{}, {"tp": 2}, {"pp": 2, "gen_tp": 2}], ids=["1", "TP2-1", "PP2-2"]
)
def test_round_trips_over_poisoned_memory_change_nothing(layout, gpu, models, job):
    model = models("qwen2", **tiny.GPU_SHAPE if gpu else {})
    ranks.run(2 if layout else 1, round_trips, job(model, **layout), gpu=gpu)


def lose_the_block(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        manager = ranks.manager(trainer.session)
        with manager:
            before = greedy(trainer)
        old, start = manager.block, manager.block.memory.data_ptr()
        intruders = [old.memory]
        if world.rank == world.size - 1 and world.device.type == "cuda":
            while intruders[-1] is old.memory or not 0 <= intruders[-1].data_ptr() - start < len(
                old.memory
            ):
                intruders.append(torch.empty(2**22, dtype=torch.uint8, device="cuda"))
        elif world.rank == world.size - 1:  # a CPU never lends its block, so it cannot lose it
            old.reclaim = lambda: False
        intruder = intruders[-1].fill_(7)
        with manager:
            assert greedy(trainer) == before
        if world.rank == world.size - 1:
            assert (intruder == 7).all()
        assert manager.block is not old
        assert ranks.loop(trainer).step()["switch/recoveries"] == 1
        return ranks.loop(trainer).step()


@on_both
def test_a_block_that_does_not_come_back_is_replaced_on_all_ranks(gpu, models, job):
    model = models("qwen2", **tiny.GPU_SHAPE if gpu else {})
    metrics, _ = ranks.run(2, lose_the_block, job(model, pp=2), gpu=gpu)
    assert metrics["switch/recoveries"] == 1
    assert metrics["rollout/logprob_diff_max"] < (0.3 if gpu else 1e-4)


def watch_memory(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        rollout, actor = ranks.generation_engine(trainer.session), ranks.model(trainer.session)
        offloaded = [
            m
            for state in actor.optimizer._adams[0].state.values()
            for k, m in state.items()
            if k != "step"
        ]
        offloaded += [
            *ranks.model(trainer.session, "ref").param_shards,
            *(p.main_grad for p in actor.param_shards),
        ]
        hosts, wakes, wake_up = (
            [t.data_ptr() for t in actor.optimizer._offload.host],
            [],
            rollout.wake_up,
        )

        def watching_wake():
            assert not any(tensor.untyped_storage().nbytes() for tensor in offloaded)
            if trainer.session.step % 10 == 3:
                wakes.append((resident(world), psutil.Process().memory_info().rss))
            wake_up()

        rollout.wake_up = watching_wake
        ranks.loop(trainer).fit()
        assert hosts == [t.data_ptr() for t in actor.optimizer._offload.host]
        if world.device.type == "cuda":
            assert all(t.is_pinned() for t in actor.optimizer._offload.host)
        return wakes


@on_both
def test_offloaded_state_is_away_at_every_wake_and_memory_is_flat(gpu, models, job, tmp_path):
    overrides = job(
        models("llama", **tiny.GPU_SHAPE if gpu else {}),
        steps=50,
        rollout__n=8,
        data__train_batch_size=2,
        data__max_response_length=4,
        data__val_files=tmp_path / "prompts.jsonl",
        data__val_max_samples=3,
        trainer__test_freq=7,
        trainer__save_freq=11,
        actor__optim__lr=1e-4,
        actor__use_kl_loss=True,
        actor__megatron__optimizer_offload=True,
        ref__megatron__param_offload=True,
    )
    (wakes,) = ranks.run(1, watch_memory, overrides, gpu=gpu)
    tensors, process = zip(*wakes, strict=True)
    assert len(wakes) == 5
    assert max(tensors) - min(tensors) < 2**14  # the latest batch's size varies
    assert process[-1] - process[2] < 32 * 2**20


def train_then_generate(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        with ranks.manager(trainer.session):
            before = greedy(trainer)
        ranks.loop(trainer).step()
        with ranks.manager(trainer.session):
            after = greedy(trainer)
        return before, after, ranks.weight_pieces(ranks.model(trainer.session))


def test_generation_sees_new_weights_and_no_old_prefix(models, job):
    """With overlap_param_gather, the update is still ungathered when the switch begins."""
    folder = models("qwen2")
    overrides = job(folder, actor__optim__lr=0.05, actor__megatron__overlap_param_gather=True)

    def check(model, outputs):
        for prompt, (ids, log_probs) in zip(PROMPTS, outputs, strict=True):
            want = oracle.log_probs_and_entropy(model, prompt.tolist(), ids)[0]
            torch.testing.assert_close(torch.tensor(log_probs), want, rtol=0, atol=1e-4)

    results = ranks.run(2, train_then_generate, overrides)
    model = oracle.load(folder)
    check(model, results[0][0])
    model.load_state_dict(ranks.assemble([r[2] for r in results], model.state_dict()))
    for before, after, _ in results:
        assert before != after
        check(model, after)


def measure(world, overrides):
    from hybrid3d.commands.bench.memory import weight_memory
    from hybrid3d.commands.bench.switch import random_trainer
    from hybrid3d.reshard.manager import MegatronVLLMShardingManager
    from hybrid3d.startup.engines import generation_engine

    job = resolve(load_config(overrides), world.size)
    trainer = random_trainer(job, world)
    rollout = generation_engine(job, world, [])
    manager = MegatronVLLMShardingManager(trainer, rollout, job.actor.model, job.generation, world)
    weights, figures = bits(trainer), weight_memory(manager, world.device)
    assert bits(trainer) == weights
    larger = max(manager.kept_bytes, manager.shard_bytes)
    assert manager.kept_bytes + len(manager.block.memory) > 1.25 * larger, "no room for a sentinel"
    return figures | manager.take_metrics()


@pytest.mark.parametrize(
    ("tp", "pp", "gen_tp"), [(1, 1, 1), (2, 1, 1), (1, 4, 1), (2, 2, 2), (4, 2, 2)]
)
def test_weights_are_held_once(tp, pp, gen_tp, job, tmp_path):
    """On 244 MB of weights: a sentinel in the lent memory, and every allocation counted."""
    write_config(tmp_path / "model", "small")
    cache = {"rollout__engine_kwargs__vllm__kv_cache_memory_bytes": 80 * 2**20}
    overrides = job(tmp_path / "model", tp=tp, pp=pp, gen_tp=gen_tp, **cache)
    figures = ranks.run(tp * pp, measure, overrides)
    print(json.dumps({key: max(each[key] for each in figures) for key in figures[0]}))
    for each in figures:
        assert each["allocated_bytes"] < 2**16
        assert 1 < each["peak_weight_ratio"] <= 1.2
        assert 1 <= each["generating_weight_ratio"] <= 1.02
        assert each["switch/peak_weight_ratio"] == pytest.approx(
            each["peak_weight_ratio"], abs=0.02
        )


def block_and_gradients(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        manager, engine = ranks.manager(trainer.session), ranks.model(trainer.session, "critic")
        with engine.updating():
            (buffer,) = {p.main_grad.untyped_storage().nbytes() for p in engine.param_shards}
        return len(manager.cache), buffer, len(manager.block.memory)


def test_the_lent_block_holds_the_largest_gradient_buffer_in_one_piece(models, job):
    settings = {"algorithm__adv_estimator": "gae", "critic__model__path": models("qwen2")}
    settings["rollout__engine_kwargs__vllm__kv_cache_memory_bytes"] = 2**17
    ((cache, gradients, block),) = ranks.run(
        1, block_and_gradients, job(models("llama"), **settings)
    )
    assert cache == 2**17 < gradients <= block
