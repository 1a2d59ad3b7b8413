"""The newer algorithms: their gradients in two layouts, and whether they learn a toy task."""

import pytest
import torch

from hybrid3d.config import load_config
from tests import oracle, ranks, tiny
from tests.ppo.comparison import compare

pytestmark = pytest.mark.ranks

REWARD = """
def compute_score(solution_str, **_):
    lower = sum(map(str.islower, solution_str)) / 12
    return {"score": lower, "lower": lower, "has_a": "a" in solution_str}
"""
LOSS, ESTIMATOR = "actor__policy_loss__loss_mode", "algorithm__adv_estimator"
CORRECTION = "algorithm__rollout_correction"
ALGORITHMS = {
    "SAPO": {LOSS: "sapo", "actor__tau_neg": 2},
    "GMPO": {LOSS: "geo_mean", "actor__clip_ratio_low": 0.1},
    "GPG": {LOSS: "gpg", ESTIMATOR: "gpg"},
    "GDPO": {
        ESTIMATOR: "gdpo",
        "algorithm__gdpo_reward_keys": "[lower,has_a]",
        "algorithm__gdpo_reward_weights": "[1,0.3]",
    },
    "DPPO-TV": {LOSS: "dppo_tv", "actor__clip_ratio": 0.005, "actor__clip_ratio_c": 1.3},
    "DPPO-KL": {LOSS: "dppo_kl", "actor__clip_ratio_low": 1e-3, "actor__clip_ratio_high": 2e-3},
    "OTB": {ESTIMATOR: "optimal_token_baseline", "rollout__temperature": 0.7},
    "bypass": {CORRECTION: "{bypass_mode:true,rollout_rs:token_k3,rollout_rs_threshold:0.05}"},
    "bypass, REINFORCE": {
        CORRECTION: "{bypass_mode:true,loss_type:reinforce,rollout_is:sequence,"
        "rollout_is_batch_normalize:true}"
    },
}


@pytest.fixture
def toy(models, job, tmp_path):
    """The task is to write small letters."""
    (tmp_path / "reward.py").write_text(REWARD)
    common = {
        "custom_reward_function__path": tmp_path / "reward.py",
        "actor__ppo_mini_batch_size": 2,
    }
    return lambda **settings: job(models("llama"), **common | settings)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_gradients_equal_a_plain_loops_under_tp_and_cp(name, toy, tmp_path):
    settings = {"actor__ppo_max_token_len_per_gpu": 30, "actor__skip_zero_advantages": False}
    overrides = toy(tp=2, cp=2, **settings | ALGORITHMS[name])
    _, metrics = compare(4, overrides, tmp_path)
    if name.startswith(("GMPO", "DPPO")):
        assert 0 < metrics[0]["actor/pg_clipfrac"] < 0.5
    if name == "bypass":
        assert 0 < metrics[0]["rollout_corr/rollout_rs_masked_fraction"] < 0.5


@pytest.mark.parametrize("name", ALGORITHMS)
def test_gradients_equal_a_plain_loops_on_one_rank_and_the_reward_rises(name, toy, tmp_path):
    overrides = toy(steps=20, **ALGORITHMS[name])
    (result,), plain = ranks.run(1, ranks.fit, overrides), oracle.Run(load_config(overrides))
    plain.step(tiny.read_lines(tmp_path / "samples/1.jsonl"))
    oracle.assert_same_gradients([result["gradients"]["actor"][:2]], plain.gradients["actor"])
    scores = [row["critic/score/mean"] for row in tiny.read_lines(tmp_path / "run/metrics.jsonl")]
    print(f"{name}: {scores[0]:.2f} -> {sum(scores[-5:]) / 5:.2f}")
    assert scores[0] < 0.3 and sum(scores[-5:]) / 5 > 0.6


OWN = """
import pathlib, torch

def estimate(step, config):
    fields = {k: getattr(step, k) for k in ("entropy", "ref_log_probs", "rollout_log_probs")}
    torch.save(fields | dict(step.components), pathlib.Path(__file__).with_name("seen"))
    return step.responses.spread(step.components["lower"]), step.rewards

def loss(x, config):
    logged = {"wrong": x.advantages != x.components["lower"], "own_entropy": x.entropy}
    logged["gap"] = (x.ref_log_probs - x.rollout_log_probs).abs()
    return -x.advantages * x.log_probs, logged
"""


def test_ones_own_functions_get_the_components_entropy_and_other_log_probs(toy, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    settings = {ESTIMATOR: f"{own}:estimate", LOSS: f"{own}:loss", "actor__ppo_mini_batch_size": 4}
    overrides = toy(steps=1, actor__use_kl_loss=True, **settings)
    ranks.run(2, ranks.just_fit, overrides)
    seen, samples = torch.load(tmp_path / "seen"), tiny.read_lines(tmp_path / "samples/1.jsonl")
    plain = oracle.Run(load_config(overrides))
    log_probs, entropy = map(
        torch.cat, zip(*(plain.forward(plain.reference, s) for s in samples), strict=True)
    )
    for name, want in {
        "entropy": entropy,
        "ref_log_probs": log_probs,
        "rollout_log_probs": log_probs,
    }.items():
        assert seen[name].tolist() == pytest.approx(want.tolist(), abs=1e-4)
    assert seen["has_a"].tolist() == ["a" in s["output"] for s in samples]
    (row,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert row["actor/wrong"] == 0 and row["actor/gap"] < 1e-4
    assert row["actor/own_entropy"] == pytest.approx(entropy.mean().item(), abs=1e-4)


def test_a_component_that_the_reward_lacks_stops_gdpo(toy):
    with pytest.raises(
        AssertionError, match=r"prompts\.jsonl, line \d+ the reward has no finite 'lowr'"
    ):
        ranks.run(1, ranks.just_fit, toy(**{ESTIMATOR: "gdpo"}, algorithm__gdpo_reward_keys="lowr"))
