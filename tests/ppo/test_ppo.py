"""Whole steps of each algorithm, against the plain implementation on transformers."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hybrid3d.checkpoint.format import checkpoint_files, read_summary
from hybrid3d.commands.bench.workloads import compute_score
from hybrid3d.config import load_config
from hybrid3d.errors import StepError
from hybrid3d.models.pieces import Region
from tests import oracle, ranks, tiny
from tests.ppo.comparison import compare

pytestmark = pytest.mark.ranks


CRITICS = {
    "PP2.DP2": {
        "pipeline_model_parallel_size": 2,
        "param_offload": True,
        "optimizer_offload": True,
    },
    "TP4": {"tensor_model_parallel_size": 4},
    "TP2.CP2": {"tensor_model_parallel_size": 2, "context_parallel_size": 2},
    "TP2.DP2": {
        "tensor_model_parallel_size": 2,
        "sequence_parallel": False,
        "overlap_param_gather": True,
        "param_offload": True,
    },
}


@pytest.mark.parametrize("critic", CRITICS)
def test_ppo_with_all_four_models_at_tp2_pp2(critic, models, job, tmp_path):
    judge = models("llama", classifier=True, seed=1)
    overrides = job(
        models("qwen2", tie_word_embeddings=True),
        steps=3,
        tp=2,
        pp=2,
        gen_tp=2,
        rollout__n=2,
        actor__ppo_mini_batch_size=2,
        actor__ppo_max_token_len_per_gpu=60,
        algorithm__adv_estimator="gae",
        algorithm__gamma=0.95,
        algorithm__lam=0.9,
        algorithm__use_kl_in_reward=True,
        algorithm__kl_ctrl="{type:adaptive,kl_coef:0.2,horizon:10}",
        critic__model__path=models("qwen3", seed=2, tie_word_embeddings=True),
        critic__ppo_epochs=2,
        critic__cliprange_value=0.05,
        critic__optim="{lr:3e-3,eps:1e-3}",
        reward_model__enable=True,
        reward_model__model__path=judge,
        reward_model__rule_weight=0.5,
        reward_model__megatron="{tensor_model_parallel_size:2,pipeline_model_parallel_size:2}",
        trainer__save_freq=3,
        **{f"critic__megatron__{key}": value for key, value in CRITICS[critic].items()},
    )

    def rescore(samples, _):
        for s in samples:
            question = s["input"].removeprefix("user: ").removesuffix("\na:")
            chat = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": s["output"]},
            ]
            s["score"] = oracle.reward_model_score(judge, chat) + 0.5 * compute_score(s["output"])
        return samples

    plain, metrics = compare(4, overrides, tmp_path, steps=3, prepare=rescore)
    assert metrics[-1]["critic/vf_clipfrac"] > 0
    checkpoint = tmp_path / "run/global_step_3"
    assert read_summary(checkpoint).model_dump()["kl_coefficient"] == pytest.approx(
        plain.kl_coefficient, rel=1e-4
    )
    for name, want in plain.models["critic"].named_parameters():
        stored = torch.empty_like(want.data)
        checkpoint_files(checkpoint, "critic").read_into(Region.whole(name, want.shape), stored)
        torch.testing.assert_close(stored, want, rtol=0, atol=1e-4)


ALGORITHMS = {
    "rloo, cispo": {"algorithm__adv_estimator": "rloo", "actor__policy_loss__loss_mode": "cispo"},
    "gspo": {"actor__policy_loss__loss_mode": "gspo", "actor__entropy_coeff": 0.05},
    "Dr.GRPO": {
        "algorithm__norm_adv_by_std_in_grpo": False,
        "actor__loss_agg_mode": "seq-mean-token-sum-norm",
        "actor__loss_scale_factor": 5,
        "actor__optim": "{lr:2e-2,eps:1e-3,lr_warmup_steps:3,lr_warmup_init:5e-3}",
    },
    "reinforce++": {
        "algorithm__adv_estimator": "reinforce_plus_plus",
        "algorithm__gamma": 0.9,
        "algorithm__use_kl_in_reward": True,
        "algorithm__kl_penalty": "mse",
    },
    "reinforce++ baseline": {
        "algorithm__adv_estimator": "reinforce_plus_plus_baseline",
        "actor__ppo_epochs": 2,
        "actor__clip_ratio_high": 0.28,
    },
    "remax": {"algorithm__adv_estimator": "remax"},
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_at_dp2_pp2_with_small_micro_batches(name, models, job, tmp_path):
    folder = models("llama")
    tokenizer = tiny.write_tokenizer(tmp_path / "tokenizer")

    def add_baselines(samples, plain):
        for s in samples if name == "remax" else []:
            prompt = torch.tensor([s["prompt_ids"]])
            ids = plain.models["actor"].generate(
                prompt, max_new_tokens=12, do_sample=False, pad_token_id=100
            )
            s["baseline"] = compute_score(
                tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)
            )
        return samples

    settings = {"actor__ppo_mini_batch_size": 2, "actor__ppo_micro_batch_size_per_gpu": 3}
    _, metrics = compare(
        4, job(folder, pp=2, **settings, **ALGORITHMS[name]), tmp_path, prepare=add_baselines
    )
    assert metrics[-1]["actor/pg_clipfrac"] > 0


RARELY_RIGHT = """
def compute_score(solution_str, **_):
    return float(any(letter in solution_str for letter in "xyz"))
"""


def dapo(job, folder, out, **changes):
    (out / "reward.py").write_text(RARELY_RIGHT)
    settings = {
        "custom_reward_function__path": out / "reward.py",
        "algorithm__filter_groups__enable": True,
    }
    return job(folder, rollout__n=2, data__gen_batch_size=3, **settings | changes)


def test_dapo_trains_only_on_groups_that_differ(models, job, tmp_path):
    overlong = {"reward_model__overlong_buffer": "{enable:true,len:4,penalty_factor:0.5,log:true}"}
    overlong |= {"reward__reward_kwargs__max_resp_len": 11}
    overlong |= {"algorithm__filter_groups__metric": "score"}
    _, metrics = compare(2, dapo(job, models("llama"), tmp_path, **overlong), tmp_path)
    assert all(row["train/num_gen_batches"] > 1 for row in metrics)
    samples = tiny.read_lines(tmp_path / "samples/1.jsonl")
    assert [s["uid"] for s in samples] == [f"1-{group}" for group in range(4) for _ in range(2)]
    assert all(a["acc"] != b["acc"] for a, b in zip(samples[::2], samples[1::2], strict=True))
    penalties = [-0.5 * max(0, len(s["response_ids"]) - 7) / 4 for s in samples]
    assert (
        [s["score"] - s["acc"] for s in samples]
        == [s["overlong_reward"] for s in samples]
        == penalties
    )
    assert any(penalties)


def test_dapo_saves_when_the_prompts_run_out_and_stops_at_its_limit(models, job, tmp_path):
    overrides = dapo(
        job, models("llama"), tmp_path, steps=99, trainer__total_epochs=1, trainer__save_freq=50
    )
    ranks.run(1, ranks.just_fit, overrides)
    steps = [row["step"] for row in tiny.read_lines(tmp_path / "run/metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1)) and len(steps) < 10
    assert read_summary(tmp_path / f"run/global_step_{steps[-1]}").model_dump()["step"] == steps[-1]
    limited = ["algorithm.filter_groups.max_num_gen_batches=1", "trainer.resume_mode=disable"]
    with pytest.raises(AssertionError, match=f"{StepError.__name__}.*max_num_gen_batches=1"):
        ranks.run(1, ranks.just_fit, [*overrides, *limited])


def test_the_critic_warms_up_alone_and_a_reward_model_scores_alone(models, job, tmp_path):
    judge = models("llama", classifier=True, seed=1)
    overrides = job(
        models("llama"),
        steps=4,
        custom_reward_function__path="null",
        algorithm__adv_estimator="gae",
        trainer__critic_warmup=3,
        actor__optim__lr_warmup_steps=4,
        critic__model__path=judge,
        reward_model__enable=True,
        reward_model__model__path=judge,
    )
    ranks.run(1, ranks.just_fit, overrides)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [row.get("actor/lr") for row in metrics] == [None, None, 0, 0.0025]
    assert all(
        row["critic/lr"] == 1e-5 and row["rollout/logprob_diff_max"] < 1e-4 for row in metrics
    )
    assert metrics[0]["critic/values/max"] > 0, "the critic's head comes from its files"
    assert all(s["score"] == s["rm_score"] for s in tiny.read_lines(tmp_path / "samples/1.jsonl"))


def test_validation_alone_with_a_reward_model_that_reads_only_the_end(models, job, tmp_path):
    judge = models("llama", classifier=True, seed=1)
    overrides = job(
        models("llama"),
        data__val_files=tmp_path / "prompts.jsonl",
        data__val_max_samples=3,
        trainer__val_only=True,
        trainer__validation_data_dir=tmp_path / "held-out",
        reward_model=f"{{enable:true,model_path:{judge},max_length:6}}",
    )
    ranks.run(1, ranks.just_fit, overrides)
    assert [row["step"] for row in tiny.read_lines(tmp_path / "run/metrics.jsonl")] == [0]
    samples = tiny.read_lines(tmp_path / "held-out/0.jsonl")
    chats = ([{"role": "assistant", "content": s["output"]}] for s in samples)
    expected = [oracle.reward_model_score(judge, chat, last=7) for chat in chats]  # with its pad
    assert [s["rm_score"] for s in samples] == pytest.approx(expected, abs=1e-4)
    assert len(samples) == 3


OWN_ESTIMATOR = """
import json, pathlib, torch

def estimate(step, config):
    fields = step.rewards, step.responses.lengths, step.groups.lengths, step.values
    assert step.rewards.dtype == step.values.dtype == torch.float64
    with pathlib.Path(__file__).with_name("seen").open("a") as file:
        print(json.dumps([field.tolist() for field in fields]), file=file)
    return torch.arange(len(step.rewards)) / 100, step.values + 1
"""


def test_ones_own_estimator_sees_the_whole_step_whichever_ranks_hold_it(models, job, tmp_path):
    (tmp_path / "own.py").write_text(OWN_ESTIMATOR)
    settings = {"algorithm__adv_estimator": f"{tmp_path}/own.py:estimate", "critic__enable": True}
    settings |= {"critic__model__path": models("llama", classifier=True, seed=1), "steps": 1}
    overrides = job(models("llama"), pp=2, **settings)
    results, critic = ranks.run(4, ranks.fit, overrides), oracle.Run(load_config(overrides))
    ((rewards, lengths, groups, values),) = tiny.read_lines(tmp_path / "seen")
    samples = tiny.read_lines(tmp_path / "samples/1.jsonl")
    assert lengths == [len(s["response_ids"]) for s in samples] and groups == [4] * 4
    runs = zip(samples, lengths, strict=True)
    assert rewards == [x for s, length in runs for x in [0] * (length - 1) + [s["score"]]]
    head = load_file(Path(critic.config.critic.model.path, "model.safetensors"))["score.weight"]
    critic.models["critic"].score.weight.data = head
    plain = [critic.models["critic"](s["prompt_ids"], s["response_ids"]) for s in samples]
    assert values == pytest.approx(torch.cat(plain).tolist(), abs=1e-4)
    for result in results:
        torch.testing.assert_close(result["advantages"], [torch.arange(len(rewards)) / 100])


def test_a_dump_tells_how_each_response_was_sampled_and_trained_on(models, job, tmp_path):
    plain, _ = compare(2, job(models("llama"), pp=2, data__shuffle=False), tmp_path)
    model = oracle.load(models("llama"))
    for step, advantages in enumerate(plain.advantages):
        samples = tiny.read_lines(tmp_path / f"samples/{step + 1}.jsonl")
        runs = advantages.split([len(s["response_ids"]) for s in samples])
        assert [s["row"] for s in samples] == [4 * step + index // 4 for index in range(16)]
        for s, run in zip(samples, runs, strict=True):
            ids = s["response_ids"]
            assert (s["data_source"], s["num_turns"]) == ("tiny", 2)
            assert s["finish_reason"] == ("stop" if ids[-1] in tiny.STOP_IDS else "length")
            assert (s["response_mask"], s["versions"]) == ([1] * len(ids), [step] * len(ids))
            assert s["advantage"] == pytest.approx(run.mean().item(), abs=1e-4)
            if step == 0:
                want = oracle.log_probs_and_entropy(model, s["prompt_ids"], ids)[0]
                assert s["rollout_log_probs"] == pytest.approx(want.tolist(), abs=1e-4)
