"""A run says so when its rewards teach it nothing, and users' keys steer nothing."""

import shutil

import pytest

from hybrid3d.cli import main
from tests import ranks, tiny

pytestmark = pytest.mark.ranks


def train(job, models, tmp_path, returned, **settings):
    (reward := tmp_path / "reward.py").write_text(
        f"def compute_score(solution_str, **_):\n    return {returned}"
    )
    return ranks.Launched(1, job(models("llama"), custom_reward_function__path=reward, **settings))


@pytest.mark.parametrize("n", [4, 1])
def test_equal_scores_and_cut_responses_are_measured_and_warned_of_once(n, job, models, tmp_path):
    rows = [tiny.row("a", max_response_length=1)] * 8
    prompts = tiny.write_rows(tmp_path / "short.jsonl", rows)
    said = train(job, models, tmp_path, "0.5", rollout__n=n, data__train_files=prompts).succeeds()
    assert said.count("no signal in the groups") == said.count("Responses are cut off") == 1
    row = tiny.read_lines(tmp_path / "run/metrics.jsonl")[0]
    samples = tiny.read_lines(tmp_path / "samples/1.jsonl")
    cut = sum(s["response_ids"][-1] not in tiny.STOP_IDS for s in samples) / len(samples)
    assert row["response/truncated_ratio"] == cut and f"cut off {cut:.0%}" in said
    assert n == 1 or (row["reward/zero_variance_groups"] == 1 and "equal groups 100%" in said)


def test_a_rewards_own_keys_do_not_steer_the_filter_or_the_counts(job, models, tmp_path):
    returned = "{'score': len(solution_str), 'timed_out': False, 'rule_score': 0}"
    settings = {"algorithm__filter_groups": "{enable:true,metric:score,max_num_gen_batches:3}"}
    said = train(job, models, tmp_path, returned, **settings).succeeds()
    row = tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (row["step"], row["reward/timeouts"], row["reward/timed_out/mean"]) == (2, 0, 0)
    assert row["reward/zero_variance_groups"] == 0 and "no signal" not in said
    assert row["training/rollout_probs_diff_valid"] == 1


def test_a_run_that_trained_nothing_does_not_end_well(job, models, tmp_path):
    run = train(job, models, tmp_path, "float('nan')", steps=1)
    assert run.statuses() == [1] and "nothing has been trained" in run.output()
    (row,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert row["training/rollout_probs_diff_valid"] == 0


def test_a_template_file_is_exported_and_the_reward_models_template_is_checked(
    job, models, tmp_path
):
    (template := tmp_path / "mine.jinja").write_text(f"mine {tiny.TEMPLATE}")
    settings = {"model__custom_chat_template": template, "trainer__save_freq": 1, "steps": 1}
    train(job, models, tmp_path, "1", **settings).succeeds()
    assert main(["export", str(tmp_path / "run/global_step_1"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/chat_template.jinja").read_text() == template.read_text()

    judge = shutil.copytree(models("llama", classifier=True, seed=1), tmp_path / "judge")
    tiny.write_tokenizer(judge, "{{ messages[-1].content }}")
    run = train(job, models, tmp_path, "1", reward_model=f"{{enable:true,model_path:{judge}}}")
    assert run.statuses() == [2] and "line 1, for the reward model: the chat" in run.output()
