"""Generation replicas that share out the experts, and so must make each pass together."""

import numpy as np
import pytest
import torch

from tests import oracle, ranks, tiny
from tests.agents.runs import LONG, calls_made, mixed_rows, train_and_compare
from tests.agents.scripted import LOOPS, TOOLS
from tests.rollout.decoding import gaps_to, is_fitted

pytestmark = pytest.mark.ranks


def generate_on_one_replica(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        replicas = ranks.engines(trainer.session).replicas
        own = [tiny.request([5, 6, 7, 8 + seed], 9, seed) for seed in range(3)] * (world.rank > 1)
        with replicas.switch:
            return ranks.generate(replicas.engine, own)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_replica_without_requests_keeps_the_other_going(family, gpu, models, job):
    shape = tiny.GPU_SHAPE | (tiny.GPU_DEEPSEEK if family == "deepseek_v3" else {})
    folder = models(family, **shape if gpu else {})
    overrides = job(folder, ep=4, gen_tp=2, gen_ep=4, rollout__ignore_eos=True)
    *_, generated = ranks.run(4, generate_on_one_replica, overrides, gpu=gpu)
    model, gaps = oracle.load(folder), []
    for each in generated:
        with torch.no_grad():
            want, _ = oracle.log_probs_and_entropy(
                model, each.prompt_ids.tolist(), each.tokens.ids.tolist()
            )
        assert each.length == 9
        gaps.append(np.abs(each.tokens.log_probs - want.numpy()))
    # In bf16, some tokens go to other experts than the oracle's, which moves those after them too.
    assert np.median(gaps) < 0.05 if gpu else all(each.mean() < 1e-5 for each in gaps)


def generate_unevenly(world, overrides):
    """One replica has a long response. The other starts with none, and then has batches of 1 to 9.

    So each meets the other's prefills, and graphs of changing sizes, in the middle of its bursts.
    """
    with ranks.trainer_for(world, overrides) as trainer:
        replicas, passes = ranks.engines(trainer.session).replicas, set()
        engine = replicas.engine
        with replicas.switch:
            graphs = engine.internals.worker.fused_decode.graphs
            ranks.before(graphs, "run", lambda shape, kind: passes.add((shape.rows, kind.name)))
            long = [tiny.request(range(8, 40), 60)]
            turns = [tiny.request(range(9, 20 + n), 3 + 2 * n, n) for n in range(12)]
            with engine.generating(1.0, 0):
                for _ in range(5 * world.rank):
                    engine.run_dummy_batch()
                fitted = is_fitted(engine)
                for turn in (own := turns if world.rank else long):
                    engine.submit(turn)
                while engine.unfinished:
                    engine.step()
            return own, passes, any(fitted)


@pytest.mark.parametrize("family, fp8", [("qwen3_next", False), ("qwen3_moe", True)])
def test_our_step_runs_beside_another_replicas_prefills_and_batches(family, fp8, models, job):
    settings = {"ep": 2, "gen_ep": 2, "rollout__max_num_seqs": 9, "rollout__decode_steps": 7}
    settings |= {"rollout__kv_cache_dtype": "fp8" if fp8 else "auto"}
    overrides = job(
        models(family), rollout__ignore_eos=True, data__max_response_length=60, **settings
    )
    (long, passes, _), (turns, _, fitted) = ranks.run(2, generate_unevenly, overrides)
    assert {(1, "OUR_STEP"), (9, "OUR_STEP"), (1, "VLLMS_PASS")} <= passes
    assert not fitted
    gaps = gaps_to(oracle.load(models(family)), long + turns)
    assert np.median(gaps) < 0.04 if fp8 else max(gaps) < 1e-4


def test_episodes_and_responses_span_steps(models, job, tmp_path):
    settings = {"trainer__v1__trainer_mode": "colocate_async", "steps": 3, "ep": 2, "gen_ep": 2}
    settings |= {"rollout__decode_steps": 2, "data__train_batch_size": 2}
    rows = mixed_rows(tmp_path, ["eager", "single_turn_agent"])
    overrides = [*job(models("qwen3_moe", **LONG), **rows | settings), TOOLS[0], LOOPS]
    lines, _ = train_and_compare(2, overrides, tmp_path, 3)
    assert any(len(set(line["versions"])) > 1 for line in lines)
    assert set(calls_made(tmp_path).values()) == {1}
