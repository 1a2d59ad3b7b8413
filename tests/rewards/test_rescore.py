"""`hybrid3d rescore` gives an unchanged reward's scores again, and shows what a change does."""

import shutil

import pytest

from tests import ranks, tiny
from tests.agents.scripted import ROLLOUT, TOOLS, USER
from tests.commands import command

pytestmark = pytest.mark.ranks

# Both read all that they can be given, so that any loss on the way through a dump shows.
REWARD = """
import json, zlib

def digest(*values):
    return zlib.crc32(json.dumps(values, sort_keys=True).encode()) / 2**32

def usual(data_source, solution_str, ground_truth, extra_info, prompt, row, finish_reason):
    if not solution_str:
        return float("nan")
    return digest(data_source, solution_str, ground_truth, extra_info, prompt, row, finish_reason)

def trl(prompts, completions, completion_ids, level, trainer_state, **_):
    whole = digest(prompts, completions, completion_ids, level, trainer_state.global_step)
    return [whole * len(ids) for ids in completion_ids]
"""
AGENT = """
import openai

def solve(row, base_url, api_key):
    if row["level"] == 3:
        raise RuntimeError("no sandbox")
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        client.chat.completions.create(model="", messages=row["prompt"], max_tokens=6)
    return 0.5 if row["level"] == 7 else None
"""


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    """A run of single turns and of episodes, under every part that a score can have."""
    folder = tmp_path_factory.mktemp("rescore")
    agents = "single_turn_agent", "eager", "forgetful", "agent_function"
    options = {"tools_kwargs": {"note": {"create_kwargs": {"log": str(folder / "calls")}}}}
    rows = [
        tiny.row(f"r{n}", source=f"s{n % 2}", level=n, agent_name=agents[n % 4], extra_info=options)
        for n in range(12)
    ]
    (folder / "reward.py").write_text(REWARD)
    (folder / "agent.py").write_text(AGENT)
    long = {"max_position_embeddings": 512}
    judge = models("llama", classifier=True, **long)
    overrides = tiny.overrides(
        models("llama", **long),
        tiny.write_rows(folder / "train.jsonl", rows),
        folder,
        custom_reward_function__path="null",
        reward__functions__usual__path=folder / "reward.py",
        reward__functions__trl=f"{{path:{folder / 'reward.py'},weight:0.5}}",
        reward__reward_kwargs__overlong_buffer_cfg="{enable:true,len:60}",
        reward__reward_model=f"{{enable:true,model_path:{judge}}}",
        data=f"{{max_prompt_length:300,max_response_length:64,val_files:{folder / 'test.jsonl'}}}",
        trainer=f"{{validation_data_dir:{folder / 'run/held-out'},test_freq:3}}",
        rollout__agent__function=f"{folder / 'agent.py'}:solve",
        steps=3,
    )
    tiny.write_rows(folder / "test.jsonl", rows[4:6])
    loops = f"{ROLLOUT}.agent.agent_loop_config_path={USER / 'loops.yaml'}"
    ranks.Launched(2, [*overrides, TOOLS[0], loops]).succeeds()
    return (folder / "run").rename(folder / "lr=1")


def test_an_unchanged_reward_gives_every_score_again(run, tmp_path):
    status, output = command("rescore", run, "--out", tmp_path / "scores.jsonl")
    assert status == 0, output
    dumps = [*sorted(run.parent.glob("samples/*")), *sorted(run.glob("held-out/*"))]
    lines = [line for path in dumps for line in tiny.read_lines(path)]
    assert any(line.get("segment") for line in lines)
    scored = [line for line in lines if not (line.get("segment") or line.get("failure"))]
    again = tiny.read_lines(tmp_path / "scores.jsonl")
    assert [line["after"] for line in again] == [line["score"] for line in scored]
    assert len(again) == 48 and len({line["after"] for line in again}) > 35
    assert "In all, 0 of 48 scores changed" in output and "4 episodes are left out" in output
    assert "16 of them were NOT rescored" in output  # those of `forgetful`, and of level 7


def test_a_changed_weight_shows_with_its_largest_change_first(run):
    changes = "reward.functions.trl.weight=2.5", "trainer.total_epochs=9"
    status, output = command("rescore", run, *changes, "--steps", "1:2", "--examples", 1)
    assert status == 0, output
    lines = [
        line | {"where": f"{step}.jsonl, line {number}"}
        for step in (1, 2)
        for number, line in enumerate(tiny.read_lines(run.parent / f"samples/{step}.jsonl"), 1)
    ]
    changed = [x for x in lines if x.get("trl") and x["score"] is not None and not x.get("segment")]
    most = max(changed, key=lambda line: line["trl"])
    assert f"In all, {len(changed)} of" in output
    assert f"{most['score']:.4g} -> {most['score'] + 2 * most['trl']:.4g}" in output
    assert most["where"] in output and output.count("  prompt ") == 1
    assert "no effect (`hybrid3d rescore` does not use it): trainer.total_epochs" in output


def test_what_cannot_be_rescored_is_refused(run, tmp_path):
    rows = tiny.read_lines(run.parent / "train.jsonl")
    reordered = tiny.write_rows(tmp_path / "train.jsonl", rows[::-1])
    for arguments, message in (
        ([run, f"data.train_files={reordered}"], "answers another prompt than row"),
        ([run, "reward_model.model.path=other"], "rescore runs no model"),
        ([run, "--steps", "50:"], "has no dumps of those steps"),
        ([run, "--out", shutil.copy(reordered, tmp_path / "kept")], "File exists"),
        ([tmp_path], "is no run's folder"),
    ):
        status, output = command("rescore", *arguments)
        assert status == 2 and message in output, output
