"""Estimators, losses and schedules, against plain loops and values worked out in the comments."""

import math
from itertools import combinations
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid3d.batch.aggregation import aggregation_weights
from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.batch.mini_batches import split_into_mini_batches
from hybrid3d.batch.ragged import Ragged
from hybrid3d.batch.trajectory import Reward
from hybrid3d.config import load_config
from hybrid3d.config.schema import Aggregation, KlControl, Optim, Trained
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.monitor.validation import pass_at, validation_metrics
from hybrid3d.ppo.advantages import ESTIMATORS, Outcomes
from hybrid3d.ppo.algorithm import choose_algorithm
from hybrid3d.ppo.kl import KL_ESTIMATORS, kl_estimate, next_kl_coefficient
from hybrid3d.ppo.losses import POLICY_LOSSES, PolicyInputs, value_loss
from hybrid3d.ppo.trainer import worth_training
from hybrid3d.rewards.scoring import overlong_penalty
from hybrid3d.rollout.filtering import is_informative
from hybrid3d.training.flops import count_flops
from hybrid3d.training.schedule import learning_rate
from hybrid3d.training.sharing import Branch
from tests import oracle, ranks, tiny

MODES = get_args(Aggregation)
shapes = st.lists(st.lists(st.integers(1, 19), min_size=1, max_size=4), min_size=1, max_size=4)


def flat(rows):
    return torch.tensor([x for row in rows for x in row], dtype=torch.float64)


def ragged(rows):
    return Ragged(torch.tensor([len(row) for row in rows]))


# Those that need more than rewards and values are in test_algorithms.py.
@pytest.mark.parametrize(
    "name", [*(n for n in ESTIMATORS if "gdpo" not in n and "token" not in n), "Dr.GRPO"]
)
@settings(max_examples=25)
@given(shape=shapes, seed=st.integers(0, 99), gamma=st.sampled_from([0, 0.9, 1]))
def test_an_estimator_equals_a_plain_loop(name, shape, seed, gamma):
    special = ["algorithm.adv_estimator=grpo", "algorithm.norm_adv_by_std_in_grpo=false"]
    chosen = special if name == "Dr.GRPO" else [f"algorithm.adv_estimator={name}"]
    config = load_config([*chosen, f"algorithm.gamma={gamma}", "algorithm.lam=0.8"])
    rng = np.random.default_rng(seed)
    rewards, values = ([rng.normal(size=n).tolist() for g in shape for n in g] for _ in range(2))
    groups, baselines = [i for i, g in enumerate(shape) for _ in g], rng.normal(size=len(rewards))
    step = Outcomes(
        flat(rewards), ragged(rewards), ragged(shape), flat(values), torch.tensor(baselines)
    )
    got = choose_algorithm(config).estimator(step, config.algorithm)
    want = oracle.estimate(config.algorithm, rewards, groups, values, baselines)
    torch.testing.assert_close(got, tuple(map(flat, want)))


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_plus_plus_baseline"])
def test_degenerate_groups(name):
    def advantages(scores, sizes):
        step = Outcomes(flat([scores]), ragged([[0]] * len(scores)), Ragged(torch.tensor(sizes)))
        return ESTIMATORS[name](step, load_config([]).algorithm)[0]

    assert advantages([0.1] * 8, [8]).tolist() == [0] * 8
    assert advantages([0.1] * 3 + [1e9 / 7] * 7, [3, 7]).tolist() == [0] * 10
    assert advantages([1, 0, 0, 1, 0.3, 0.3, 0.3, 0.7], [4, 3, 1]).isfinite().all()


def test_gae_by_hand():
    # δ = (0 + 0.5·0.4 − 0.2, 1 − 0.4) = (0, 0.6); G = (0 + 0.25·0.6, 0.6); R = G + V
    config = load_config(["algorithm.gamma=0.5", "algorithm.lam=0.5"]).algorithm
    step = Outcomes(flat([[0, 1]]), ragged([[0, 1]]), ragged([[0]]), flat([[0.2, 0.4]]))
    advantages, returns = ESTIMATORS["gae"](step, config)
    assert returns.tolist() == pytest.approx([0.35, 1.0])
    assert advantages.tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5], rel=1e-5)


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_a_loss_and_its_gradient_equal_a_plain_loop_however_the_batch_is_cut(name, mode):
    keys = f"policy_loss.loss_mode={name}", "clip_ratio_high=0.28", "clip_ratio_c=2"
    actor = load_config([f"actor_rollout_ref.actor.{key}" for key in keys]).actor
    torch.manual_seed(0)
    lengths = [1, 2, 7, 30, 3, 1]
    new, old, advantages = torch.randn(3, sum(lengths), dtype=torch.float64)
    new, old = -new.abs(), -old.abs()
    if name == "geo_mean":  # which takes one advantage for each response
        advantages = advantages[Ragged(torch.tensor(lengths)).first()]
    rows = list(
        zip(*(x.split(lengths) for x in (new.requires_grad_(), old, advantages)), strict=True)
    )
    want = oracle.aggregate(mode, [oracle.policy_terms(actor, *row) for row in rows], 32)
    weights = aggregation_weights(mode, torch.tensor(lengths), 32)
    weights = Ragged(torch.tensor(lengths)).spread(weights).split(lengths)
    for cut in [range(6)], [[3], [5, 0], [1, 4, 2]]:
        got = 0
        for part in cut:
            columns = (torch.cat(column) for column in zip(*(rows[i] for i in part), strict=True))
            inputs = PolicyInputs(*columns, ragged([rows[i][0] for i in part]))
            got += (
                torch.cat([weights[i] for i in part]) * POLICY_LOSSES[name](inputs, actor)[0]
            ).sum()
        gradients = [torch.autograd.grad(x, new, retain_graph=True) for x in (got, want)]
        torch.testing.assert_close((got, gradients[0]), (want, gradients[1]), rtol=1e-5, atol=1e-7)


def test_clipping_by_hand():
    actor = load_config(["actor_rollout_ref.actor.clip_ratio_high=0.3"]).actor
    ratios, advantages = torch.tensor([2, 0.5, 2, 0.5, 5]), torch.tensor([1.0, 1, -1, -1, -1])
    inputs = PolicyInputs(ratios.log(), torch.zeros(5), advantages, ragged([ratios]))
    loss, logged = POLICY_LOSSES["vanilla"](inputs, actor)
    assert loss.tolist() == pytest.approx([-1.3, -0.5, 2, 0.8, 3])
    assert logged["pg_clipfrac"].tolist() == [True, False, False, True, False]
    assert logged["pg_clipfrac_lower"].tolist() == [False] * 4 + [True]
    # The value moved from 0 to 2 toward 3, but counts as 0.5; moving away is not clipped.
    loss, logged = value_loss(torch.tensor([2.0, -2]), torch.zeros(2), torch.full([2], 3.0), 0.5)
    assert (loss.tolist(), logged["vf_clipfrac"].tolist()) == ([2.5**2 / 2, 12.5], [True, False])


@pytest.mark.parametrize("kind", KL_ESTIMATORS)
def test_kl_estimators(kind):
    new, ref = (
        torch.tensor([-0.3, -2, -60, -1], requires_grad=True),
        torch.tensor([-1, -0.5, -1, -60]),
    )
    torch.testing.assert_close(kl_estimate(new, ref, kind), oracle.kl(kind, new, ref))
    plus = kl_estimate(new, ref, kind + "+")
    torch.testing.assert_close(plus, oracle.kl(kind, new, ref), rtol=0, atol=1e-3)
    torch.testing.assert_close(torch.autograd.grad(plus.sum(), new)[0], new - ref)


def test_the_kl_controller():
    adaptive = KlControl(type="adaptive", target_kl=0.1, horizon=100)
    after = [next_kl_coefficient(1, kl, 50, adaptive) for kl in (0.0, 0.11, 5.0)]
    assert after == pytest.approx([0.9, 1.05, 1.1])
    assert next_kl_coefficient(1, 5.0, 50, KlControl()) == 1


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1] * 7),
        ({"lr_warmup_steps": 2}, [0, 0.5, 1, 1, 1, 1, 1]),
        (
            {"lr_warmup_steps_ratio": 0.34, "lr_decay_style": "linear"},
            [0, 0.5, 1, 0.75, 0.5, 0.25, 0],
        ),
        (
            {"lr_decay_style": "cosine", "lr_decay_steps": 3, "min_lr": 0.2},
            [1, 0.8, 0.4] + [0.2] * 4,
        ),
        (
            {"lr_decay_style": "linear", "lr_decay_steps": 2, "min_lr_ratio": 0.5},
            [1, 0.75] + [0.5] * 5,
        ),
        ({"lr_decay_style": "inverse-square-root"}, [1] + [k**-0.5 for k in range(1, 7)]),
    ],
)
def test_schedules(settings, rates):
    assert [learning_rate(Optim(lr=1, **settings), k, 6) for k in range(7)] == pytest.approx(rates)


def samples(*groups, source="s"):
    def reward(score=0.0, rule_score=None, late=False, **details):
        return Reward(score, details, rule_score, late)

    numbered = ((g, each) for g, group in enumerate(groups) for each in group)
    made = [tiny.trajectory(g, [1], [1], reward=reward(**each)) for g, each in numbered]
    for each in made:
        each.prompt = each.prompt._replace(data_source=source)
    return made


def test_validation_averages_each_key_over_the_samples_that_have_it():
    right, wrong = {"score": 1.0, "acc": 1, "pred": "a"}, {"score": 0.0, "acc": 0, "pred": "b"}
    metrics = validation_metrics(
        samples([right, wrong], [right | {"rare": 4, "note": "x"}, right]), 2
    )
    assert metrics["val-core/s/acc/mean@2"] == metrics["val-aux/s/reward/mean@2"] == 0.75
    assert (metrics["val-aux/s/rare/mean@2"], metrics["val-aux/s/acc/std@2"]) == (4, 0.25)
    # Two draws with replacement from (1, 0) hold the 1 three times in four.
    assert metrics["val-core/s/acc/best@2/mean"] == pytest.approx((0.75 + 1) / 2, abs=0.02)
    assert metrics["val-core/s/acc/maj@2/mean"] == pytest.approx((0.5 + 1) / 2, abs=0.02)
    assert metrics["val-aux/s/acc/worst@2/mean"] == pytest.approx((0.25 + 1) / 2, abs=0.02)
    assert validation_metrics(samples([{"score": 2.0}]), 1) == {"val-core/s/reward/mean@1": 2}


def test_a_held_out_answer_that_timed_out_is_not_right():
    right, late = {"score": 1.0, "acc": 1, "reward": 9}, {"score": 0.0, "late": True}
    assert validation_metrics(samples([right], [late], [late], [late]), 1) == {
        "val-core/s/acc/mean@1": 0.25,
        "val-aux/s/reward/mean@1": 0.25,
        "val-aux/s/timed_out/mean@1": 0.75,
        "val-aux/s/unscored/count": 3,
    }
    voted = validation_metrics(samples([right | {"pred": "a"}] * 2, [late] * 2), 2)
    assert voted["val-core/s/acc/maj@2/mean"] == 0.5


@pytest.mark.parametrize(
    ("estimator", "n", "kept"), [("rloo", 2, [2, 3]), ("grpo", 1, [0, 2, 3]), ("gae", 2, [0, 2, 3])]
)
def test_a_response_left_alone_in_its_group_is_left_out_too(estimator, n, kept):
    config = load_config(
        [f"algorithm.adv_estimator={estimator}", f"actor_rollout_ref.rollout.n={n}"]
    )
    groups = [{"score": 50}, {"score": math.nan}], [{"score": 50}, {"score": 51}]
    assert worth_training(samples(*groups), config) == kept


def test_shuffled_mini_batches_keep_groups_whole_and_differ_by_epoch_and_step():
    batch = GeneratedBatch.of(samples(*[[{}, {}]] * 12), ranks.ALONE)
    config = Trained(ppo_mini_batch_size=4, ppo_epochs=2, shuffle=True)
    drawn = [
        tuple(each) for step in (1, 2) for each in split_into_mini_batches(batch, config, [0, step])
    ]
    assert len(set(drawn)) == 12
    for first in 0, 3, 6, 9:
        assert sorted(sum(drawn[first : first + 3], ())) == list(range(24))
    assert all(len(each) == 8 and {i ^ 1 for i in each} == set(each) for each in drawn)


def test_dapo_keeps_groups_that_differ_and_penalises_length():
    same_answer = samples([{"score": 1.0, "acc": 1}, {"score": 0.5, "acc": 1}, {"score": math.nan}])
    assert not is_informative(same_answer, "acc")
    assert is_informative(same_answer, "seq_reward")
    assert is_informative(same_answer[:1], "acc")
    penalised = samples([{"score": -1.0, "rule_score": -1}, {"score": -1.9, "rule_score": -1}])
    assert is_informative(penalised, "seq_reward") and not is_informative(penalised, "score")
    assert [overlong_penalty(n, 100, 20, 0.5) for n in (10, 80, 90, 100)] == [0, 0, -0.25, -0.5]


def test_users_name_their_own_functions(tmp_path):
    (tmp_path / "mine.py").write_text("def loss(x, config):\n    return 'mine'\n")
    loss = f"actor_rollout_ref.actor.policy_loss.loss_mode={tmp_path}/mine.py:loss"
    chosen = choose_algorithm(
        load_config(["algorithm.adv_estimator=hybrid3d.ppo.advantages.rloo", loss])
    )
    assert (chosen.estimator, chosen.policy_loss(0, 0)) == (ESTIMATORS["rloo"], "mine")
    for name in "gpro", "no.such.module", "math.nothing":
        with pytest.raises(InputError, match=r"algorithm\.adv_estimator"):
            choose_algorithm(load_config([f"algorithm.adv_estimator={name}"]))


def test_flops_as_verl_counts_them_and_without_credit(models, job):
    role = resolve(load_config(job(models("llama"))), 1).actor
    sample = tiny.sample(0, np.ones(10), np.ones(4))
    layers, table = 3 * 32 * (3 * 48 + 2 * 128 + 2 * 32), 101 * 32
    assert count_flops(role, [sample] * 2, [Branch(0, 0), Branch(1, 10)]) == {
        "mfu": 6 * (layers + 2 * table) * 28 + 6 * 3 * 128 * 2 * 14**2,
        "mfu_computed": 6 * (layers * (10 + 3 + 3) + table * 8 + 3 * 128 * (2 * 14**2 - 10**2)),
    }


@given(st.lists(st.sampled_from([0, 0.25, 1]), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_mean_best_of_all_subsets(values, k):
    subsets = list(combinations(values, min(k, len(values))))
    assert pass_at(k, values) == pytest.approx(sum(map(max, subsets)) / len(subsets))


def test_validation_reports_pass_at_k_of_the_accuracy():
    right, wrong = {"score": 1.0, "acc": 1}, {"score": -1.0, "acc": 0}
    metrics = validation_metrics(samples([right, wrong, wrong, wrong], [wrong] * 4), 4)
    found = {name: value for name, value in metrics.items() if "pass@" in name}
    assert found == {
        "val-aux/s/acc/pass@1": 1 / 8,
        "val-aux/s/acc/pass@2": 1 / 4,
        "val-core/s/acc/pass@4": 1 / 2,
    }


def test_the_ends_of_runs_are_found_on_the_device_that_a_loss_runs_on():
    assert Ragged(torch.tensor([2, 0, 1])).is_last().tolist() == [False, True, True]
    assert Ragged(torch.tensor([2, 0, 1], device="meta"), total=3).is_last().is_meta
