"""reasoning-gym's tasks as rows, scored as that package scores them."""

import pytest
import reasoning_gym
from reasoning_gym.utils import SYSTEM_PROMPTS

from hybrid3d.config.schema import Agent
from hybrid3d.data.reasoning_gym import gym_files
from hybrid3d.errors import InputError
from hybrid3d.rewards import compute_score
from tests import ranks, tiny
from tests.commands import command

ONE_DIGIT = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def splits(train_tasks=5, val_tasks=2, **kwargs):
    sizes = {"train_tasks": train_tasks, "val_tasks": val_tasks}
    files = gym_files(Agent(environment="reasoning_gym", environment_kwargs=kwargs, **sizes))
    return [list(files[f"env:environment/{split}"]()) for split in ("train", "test")]


def score(row, response, **extra):
    truth = row["reward_model"]["ground_truth"]
    return compute_score(row["data_source"], response, truth, row["extra_info"] | extra)


@pytest.mark.parametrize("task", ["chain_sum", "word_sorting", "graph_color", "sudoku", "rearc"])
def test_rows_and_scores_are_those_of_the_package(task):
    train, _ = splits(task=task)
    dataset = reasoning_gym.create_dataset(task, seed=0, size=5)
    for row, item in zip(train, dataset, strict=True):
        contents = [message["content"] for message in row["prompt"]]
        assert contents == [SYSTEM_PROMPTS["default"], item["question"]]
        for answer in item["answer"] or "{}", f"maybe {item['answer']}", "no":
            expected = dataset.score_answer(answer, item)
            found = score(row, f"<answer>0</answer> or rather <answer> {answer} </answer>")
            assert found == {"score": expected, "acc": expected == 1}


def test_an_answer_on_which_the_scorer_raises_is_wrong():
    (row, *_), _ = splits(task="boxnet")
    found = score(row, "<answer>7</answer>")
    assert found["score"] == 0 and "TypeError" in found["scorer_error"]


def test_tags_are_needed_only_where_the_system_prompt_asks_for_them():
    (tagged, *_), _ = splits(task="chain_sum", shots=1)
    (plain, *_), _ = splits(task="chain_sum", shots=1, system_prompt=None)
    answer = plain["reward_model"]["ground_truth"]
    assert (score(tagged, answer)["score"], score(plain, f" {answer}\n")["score"]) == (0, 1)
    assert tagged["prompt"][2]["content"] == f"<answer>{plain['prompt'][1]['content']}</answer>"
    thought = [{"role": "assistant", "reasoning_content": "hm", "content": answer}]
    assert score(plain, f"<think>hm</think>{answer}", response_messages=thought)["score"] == 1


def test_no_held_out_question_is_trained_on_or_shown_even_in_a_small_task():
    train, test = splits(2000, 50, task="products", config=ONE_DIGIT, shots=10)
    held_out = {row["prompt"][-1]["content"] for row in test}
    assert len(test) == 50 and 1000 < len(train) < 2000
    assert not held_out & {message["content"] for row in train for message in row["prompt"]}


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"task": "chain_sums"}, "has no 'chain_sums'; it has chain_sum,"),
        ({"task": "chain_sum", "config": {"terms": 2}}, r"kwargs\.config: .*'terms'"),
        ({"task": "chain_sum", "config": {"min_terms": 0}}, "min_terms must be positive"),
        ({"task": "countdown"}, "runs the model's answer as Python.*allow_host_code=true"),
        ({"task": "n_queens"}, "runs the model's answer as Python"),
        ({"task": "products", "config": ONE_DIGIT, "val_tasks": 2000}, "all are held out"),
    ],
)
def test_a_mistake_or_a_scorer_that_runs_the_answer_is_refused(kwargs, message):
    with pytest.raises(InputError, match=message):
        splits(**kwargs)


def test_a_scorer_that_runs_the_answer_works_once_it_is_allowed():
    (row, *_), _ = splits(task="countdown", allow_host_code=True, system_prompt=None)
    assert score(row, row["reward_model"]["ground_truth"])["score"] == 1


@pytest.mark.ranks
def test_a_run_needs_no_file_and_can_be_rescored(models, job, tmp_path):
    settings = job(
        models("llama", max_position_embeddings=512),
        data__train_files="null",
        data__max_prompt_length=200,
        custom_reward_function__path="null",
        rollout__agent__environment="reasoning_gym",
        rollout__agent__environment_kwargs="{task: chain_sum, system_prompt: Sum.}",
        rollout__agent__train_tasks=8,
        rollout__agent__val_tasks=2,
        steps=1,
    )
    ranks.run(1, ranks.just_fit, settings)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert "val-core/reasoning_gym/chain_sum/acc/mean@1" in metrics[0]
    (tmp_path / "new.py").write_text("def compute_score(ground_truth, **_): return 5")
    new = f"custom_reward_function.path={tmp_path / 'new.py'}"
    status, output = command("rescore", tmp_path / "run", new, "--out", tmp_path / "new.jsonl")
    assert status == 0, output
    assert len(tiny.read_lines(tmp_path / "new.jsonl")) == 16
