"""Starting, aborting and sharing out trajectories."""

import time
from collections import Counter
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.batch.turn import SamplingParams
from hybrid3d.rollout.claims import Claims, Quota, Tally
from tests import oracle, ranks, tiny
from tests.checkpoints import stored


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 20), st.integers(1, 5), st.randoms())
def test_every_trajectory_is_started_once(prompts, n, places, replicas, rng):
    groups, counter = [index // n for index in range(prompts * n)], [0]

    def add(amount):
        counter[0] += amount
        return counter[0]

    everyone = [
        Claims(dict(enumerate(groups)), places, replica, replicas, add)
        for replica in range(replicas)
    ]
    started = [index for claims in everyone for index in claims.first]
    assert np.ptp([len(claims.first) for claims in everyone]) <= 1
    assert replicas == 1 or all(len(claims.first) <= places for claims in everyone)
    while active := [claims for claims in everyone if not claims.exhausted]:
        started += rng.choice(active).claim(rng.randint(1, 9))
    assert sorted(started) == list(range(len(groups)))


@given(st.integers(1, 30), st.integers(1, 5), st.integers(0, 20), st.integers(1, 5), st.randoms())
def test_whole_groups_are_counted_over_all_replicas(prompts, n, places, replicas, rng):
    groups, counters = {3 * index: index // n for index in range(prompts * n)}, Counter()

    def add(name, amount):
        counters[name] += amount
        return counters[name]

    quota = Quota(rng.randint(0, prompts), rng.sample(range(prompts), rng.randint(0, prompts)))
    claim = partial(add, "claimed")
    everyone = [Claims(groups, places, r, replicas, claim, True) for r in range(replicas)]
    shares = [claims.first + claims.claim(rng.randint(1, 9)) for claims in everyone]
    shares[0] += everyone[0].claim(len(groups))
    assert sorted(index for share in shares for index in share) == list(groups)
    tallies = [Tally(groups.values(), quota, add) for _ in shares]
    endings = [(tallies[r], index) for r, share in enumerate(shares) for index in share]
    rng.shuffle(endings)
    for done, (tally, index) in enumerate(endings, 1):
        whole = set(groups.values()) - {groups[later] for _, later in endings[done:]}
        enough = len(whole) >= quota.groups and whole >= set(quota.due)
        assert tally.has_enough([groups[index]]) == enough


def handed_over(world, overrides):
    """For no hold and an endless one: what each call got, and what had finished in the end."""
    from hybrid3d.rollout import replicas

    found = []
    with ranks.trainer_for(world, overrides) as trainer:
        for replicas.HOLD_S in 0, np.inf:
            calls = []
            requests = [
                tiny.trajectory(i, range(8, 12), sampling=SamplingParams(1 + 40 * i, 0))
                for i in range(4)
            ]
            ranks.engines(trainer.session).replicas.run(
                requests, 1.0, 0, calls.append, Quota(2, set())
            )
            finished = [each.group for each in requests if each.finish_reason]
            found.append(([[each.group for each in call] for call in calls if call], finished))
    return found


@pytest.mark.ranks
def test_each_finished_response_is_handed_to_scoring_once(models, job):
    overrides = job(models("llama"), rollout__ignore_eos=True, data__max_response_length=128)
    ((at_once, held),) = ranks.run(1, handed_over, overrides)
    assert at_once == ([[0], [1]], [0, 1])
    assert held == ([[0, 1]], [0, 1])


def abort_and_go_on(world, overrides):
    def requests():
        return [tiny.request(range(8, 11 + i), 40, i, float(i % 2)) for i in range(6)]

    with ranks.trainer_for(world, overrides) as trainer:
        engine, switch = ranks.generation_engine(trainer.session), ranks.manager(trainer.session)
        with switch:
            unbroken = ranks.generate(engine, requests())
        broken = requests()
        with switch, engine.generating(1.0, 0):
            for each in broken[:3]:
                engine.submit(each)
            for passes in count():
                if passes == 2:  # while the others run
                    for each in broken[3:]:
                        engine.submit(each)
                    engine.abort(broken[5:])
                if passes == 4:
                    engine.abort(broken[:2])
                if not engine.unfinished:
                    break
                engine.step()
        cut = [(each.length, each.finish_reason) for each in broken]
        with switch, engine.generating(1.0, 1):
            for each in broken[0], broken[1], broken[5]:
                engine.submit(each)
            while engine.unfinished:
                engine.step()
        return unbroken, cut, broken


@pytest.mark.ranks
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_aborted_turn_keeps_its_tokens_and_can_go_on(family, gpu, models, job):
    folder, replay = models(family, **tiny.GPU_SHAPE if gpu else {}), family == "qwen3_moe"
    settings = {
        "data__max_response_length": 40,
        "rollout__ignore_eos": True,
        "rollout__decode_steps": 4,
    }
    overrides = job(folder, **settings, **{"actor__router_replay__mode": "R3"} if replay else {})
    ((unbroken, cut, broken),) = ranks.run(1, abort_and_go_on, overrides, gpu=gpu)
    assert all(0 < length < 40 and reason is None for length, reason in cut[:2])
    assert cut[2:] == [(40, "length")] * 3 + [(0, None)]
    model = oracle.load(folder)
    for index, (each, (first, _)) in enumerate(zip(broken, cut, strict=True)):
        ids, mask, log_probs, versions = each.tokens
        assert versions.tolist() == [0] * first + [1] * (40 - first) and mask.all()
        same = first if index == 1 else 40  # a sampled one goes on with new random numbers
        assert gpu or ids[:same].tolist() == unbroken[index].tokens.ids[:same].tolist()
        with oracle.routing(model, chosen := {}):
            want = oracle.log_probs_and_entropy(model, each.prompt_ids.tolist(), ids.tolist())[0]
        assert (torch.tensor(log_probs) - want).abs().mean() < (0.1 if gpu else 1e-5)
        if replay:
            expected = torch.stack([*chosen.values()], dim=1)[: len(each.prompt_ids) + 39]
            agree = torch.tensor(each.routing).sort().values == expected.sort().values
            assert agree.float().mean() >= (0.9 if gpu else 1)


def fit_at_one_pace(world, overrides):
    """Train with no rank's engine far ahead of another's, however the host shares its cores."""
    from hybrid3d.rollout.replicas import Replicas
    from hybrid3d.rollout.vllm.engine import Engine

    def keep_pace(_):
        own = world.store.add(f"passes/{world.rank}", 1)
        while any(world.store.add(f"passes/{rank}", 0) < own - 2 for rank in range(world.size)):
            time.sleep(0.001)

    def generate_and_leave(*arguments, generate=Replicas._generate):
        result = generate(*arguments)
        world.store.add(f"passes/{world.rank}", 10**6)
        return result

    ranks.before(Engine, "step", keep_pace)
    Replicas._generate = generate_and_leave
    ranks.just_fit(world, overrides)


@pytest.mark.ranks
@pytest.mark.parametrize("gen_tp", [1, 2])
def test_replicas_share_the_long_responses_and_draw_what_one_would(gen_tp, models, job, tmp_path):
    rows = [tiny.row(f"row {i}", max_response_length=60 if i < 24 else 2) for i in range(48)]
    settings = {"data__train_files": tiny.write_rows(tmp_path / "sorted.jsonl", rows), "steps": 1}
    settings |= {"data__train_batch_size": 48, "data__shuffle": False, "rollout__ignore_eos": True}
    settings |= {"data__max_response_length": 60, "rollout__n": 2, "rollout__max_num_seqs": 4}

    def run(size, **more):
        ranks.run(size, fit_at_one_pace, job(models("llama"), **settings | more))
        (metrics,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
        samples = tiny.read_lines(tmp_path / "samples/1.jsonl")
        return [(s["row"], s["response_ids"], s["score"]) for s in samples], metrics

    shared, metrics = run(2 * gen_tp, gen_tp=gen_tp)
    print(f"the busier replica's share: {metrics['rollout/busiest_replica_share']:.3f}")
    assert 0.5 <= metrics["rollout/busiest_replica_share"] <= 0.6
    alone, metrics_alone = run(1, rollout__max_num_seqs=96)
    assert shared == alone and metrics_alone["rollout/busiest_replica_share"] == 1
    assert metrics["actor/grad_norm"] == pytest.approx(metrics_alone["actor/grad_norm"], rel=1e-4)


@pytest.mark.ranks
def test_a_run_whose_replicas_claim_their_groups_resumes_to_the_same_weights(models, job, tmp_path):
    def run(name, steps):
        settings = {"data__train_batch_size": 12, "rollout__max_num_seqs": 4, "steps": steps}
        settings |= {"trainer__default_local_dir": tmp_path / name, "trainer__save_freq": 1}
        settings |= {"algorithm__adv_estimator": "gae", "algorithm__use_kl_in_reward": True}
        ranks.run(2, ranks.just_fit, job(models("llama"), **settings))
        return stored(tmp_path / name / f"global_step_{steps}")

    run("parts", 1)
    torch.testing.assert_close(run("parts", 3), run("whole", 3), rtol=0, atol=0)


def limits_in_starting_order(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        engine, epochs = ranks.generation_engine(trainer.session), []
        submit = engine.submit
        engine.submit = lambda each: epochs[-1].append(each.sampling.max_tokens) or submit(each)
        for _ in range(2):
            epochs.append([])
            batch = trainer.session.generate()
            trainer.session.finish_step()
        return epochs, [each.length for each in batch.trajectories]


@pytest.mark.ranks
def test_queued_groups_start_longest_first_once_an_epoch_has_shown_their_lengths(
    models, job, tmp_path
):
    rows = [tiny.row(f"row {i}", max_response_length=n) for i, n in enumerate([2, 9, 4, 7])]
    settings = {"data__train_files": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    settings |= {"data__shuffle": False, "rollout__ignore_eos": True, "rollout__n": 2}
    overrides = job(models("llama"), rollout__max_num_seqs=3, **settings)
    (((first, second), trained),) = ranks.run(1, limits_in_starting_order, overrides)
    assert first == trained == [2, 2, 9, 9, 4, 4, 7, 7]
    assert second == [9, 9, 7, 7, 4, 4, 2, 2]
