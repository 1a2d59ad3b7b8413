"""Whole runs of agents on the real vLLM, against the oracle."""

import json
from collections import Counter

import numpy as np
import pytest
import transformers

from tests import ranks, tiny
from tests.agents.ledger import Ledger
from tests.agents.runs import LONG, calls_made, mixed_rows, train_and_compare
from tests.agents.scripted import AGENTS, LOOPS, ROLLOUT, TOOLS, USER, call

pytestmark = pytest.mark.ranks

PPO = {
    "algorithm__adv_estimator": "gae",
    "algorithm__use_kl_in_reward": True,
    "algorithm__lam": 0.9,
}
TP2_PP2 = {"tp": 2, "pp": 2, "gen_tp": 2}
FSDP = {"actor__strategy": "fsdp2"}
RUNS = {
    "GRPO, 1 rank": (1, {"actor__use_kl_loss": True}),
    "PPO, 1 rank": (1, PPO),
    "GRPO, TP2.PP2-2": (4, TP2_PP2),
    "PPO, TP2.PP2-2": (4, PPO | TP2_PP2),
    "GRPO, FSDP": (2, FSDP),
    "PPO, FSDP": (2, PPO | FSDP),
}


@pytest.mark.parametrize("run", [*RUNS, pytest.param("GPU", marks=pytest.mark.gpu)])
def test_gradients_are_the_oracles_and_each_tool_call_runs_once(run, models, job, tmp_path):
    size, settings = RUNS.get(run, (1, {"steps": 1}))
    model = models("llama", **LONG | (tiny.GPU_SHAPE if run == "GPU" else {}))
    mini = 4 if run == "GPU" else 2  # After an update in bf16, the oracle has other weights.
    overrides = job(model, actor__ppo_mini_batch_size=mini, **mixed_rows(tmp_path) | settings)
    steps = settings.get("steps", 2)
    lines, metrics = train_and_compare(
        size, [*overrides, TOOLS[0], LOOPS], tmp_path, steps, run == "GPU"
    )
    calls = calls_made(tmp_path)
    assert set(calls.values()) == {1} and len(calls) == sum(
        row["agent/tool_calls"] for row in metrics
    )
    assert max(line.get("segment", 0) for line in lines) == 2
    longest = max((line for line in lines if "turns" in line), key=lambda line: line["num_turns"])
    assert [turn["role"] for turn in longest["turns"][:3]] == [
        "assistant",
        "environment",
        "assistant",
    ]
    assert (
        metrics[0]["training/num_turns/max"] > 4 and metrics[0]["agent/prefix_cache_hit_rate"] > 0.5
    )


def test_with_partial_rollouts_an_episode_goes_on_across_steps(models, job, tmp_path):
    settings = {"trainer__v1__trainer_mode": "colocate_async", "steps": 4, "gen_tp": 2}
    settings |= {"rollout__decode_steps": 2, "data__train_batch_size": 2, "trainer__save_freq": 4}
    overrides = [
        *job(models("llama", **LONG), **mixed_rows(tmp_path, ["eager"]) | settings),
        TOOLS[0],
        LOOPS,
    ]
    lines, _ = train_and_compare(2, overrides, tmp_path, 4)
    assert any(len(set(line["versions"])) > 1 and line["num_turns"] > 2 for line in lines)
    assert set(calls_made(tmp_path).values()) == {1}
    ranks.run(2, ranks.just_fit, [*overrides, "trainer.total_training_steps=6"])
    later = [
        line for step in (5, 6) for line in tiny.read_lines(tmp_path / f"samples/{step}.jsonl")
    ]
    rows = Counter(line["row"] for line in lines + later)
    assert len(rows) == 12 and set(rows.values()) == {4}


def test_an_openai_agent_goes_on_across_steps_and_a_resume_loses_no_row(models, job, tmp_path):
    rows = [tiny.row(f"r{i}", turns=1 if i % 3 else 5) for i in range(24)]
    settings = {"trainer__v1__trainer_mode": "colocate_async", "steps": 4, "trainer__save_freq": 4}
    settings |= {"data__train_batch_size": 2, "data__max_response_length": 256}
    settings |= {"data__train_files": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    overrides = job(models("llama", **LONG), data__shuffle=False, **settings)
    overrides.append(f"{ROLLOUT}.agent.function={USER / 'openai_agents.py'}:chatting")
    lines, _ = train_and_compare(1, overrides, tmp_path, 4)
    sampled_by = (np.array(x["versions"])[np.array(x["response_mask"], bool)] for x in lines)
    assert any(len(set(versions)) > 1 for versions in sampled_by)
    ranks.run(1, ranks.just_fit, [*overrides, "trainer.total_training_steps=12"])
    dumps = (tiny.read_lines(tmp_path / f"samples/{step}.jsonl") for step in range(1, 13))
    trained = Counter(line["row"] for dump in dumps for line in dump if not line["segment"])
    # Earlier rows may have begun a second epoch, and later ones may still be in flight.
    assert all(trained[row] == 4 for row in range(4, 14))


def test_gradients_are_the_oracles_through_every_api_and_sdk(job, tmp_path):
    # Each further token reads as a whole call, which the tokenizer would never make of that text.
    calls = [call("double", a=number).replace(" ", "") for number in range(30)]
    model = tiny.write_model(
        tmp_path / "model", "llama", vocab_size=130, max_position_embeddings=1024
    )
    saved = json.loads((model / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {text: 100 + index for index, text in enumerate(calls)}
    (model / "tokenizer.json").write_text(json.dumps(saved))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    words = [tokenizer.decode([token]) for token in range(130)]
    rows = [tiny.row("go", api=api, stream=s, words=words) for api in AGENTS for s in (False, True)]
    settings = {
        "data__train_files": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "data__train_batch_size": len(rows),
        "data__max_prompt_length": 400,
        "data__max_response_length": 400,
        "actor__ppo_mini_batch_size": len(rows) // 2,
        "rollout__n": 3,
        "rollout__multi_turn__max_assistant_turns": 3,
        "rollout__agent__function": f"{USER / 'api_agents.py'}:solve",
        "rollout__agent__on_failure": "stop",
        "steps": 1,
    }
    lines, _ = train_and_compare(1, job(model, **settings), tmp_path, 1)
    assert len(lines) == 3 * len(rows), "no episode has started a second segment"
    assert {line["row"] for line in lines if line["num_turns"] > 2} == set(range(len(rows)))


def test_routing_is_replayed_across_turns_and_segments(models, job, tmp_path):
    settings = mixed_rows(tmp_path) | {"actor__router_replay__mode": "R3"}
    train_and_compare(
        1, [*job(models("qwen3_moe", **LONG), **settings), TOOLS[0], LOOPS], tmp_path, 2
    )


def test_an_openai_agent_trains_and_is_validated_on_two_replicas(models, job, tmp_path):
    settings = {"data__max_response_length": 48, "data__val_files": tmp_path / "prompts.jsonl"}
    settings |= {
        "data__val_max_samples": 3,
        "trainer__log_val_generations": 1,
        "trainer__test_freq": 2,
    }
    overrides = job(models("llama"), trainer__logger="[console,tensorboard]", **settings)
    overrides.append(f"{ROLLOUT}.agent.function={USER / 'openai_agents.py'}:summarizing")
    ranks.run(2, ranks.just_fit, overrides)
    (events,) = (tmp_path / "run/tensorboard").iterdir()
    assert b"[environment]" in events.read_bytes() and b"[new history]" in events.read_bytes()
    last, lines = (
        tiny.read_lines(tmp_path / name) for name in ("run/metrics.jsonl", "samples/2.jsonl")
    )
    assert last[-1]["val-aux/num_turns/mean"] == 6 and last[-1]["rollout/logprob_diff_max"] < 1e-4
    assert len(lines) == 32 and all(
        a["score"] == b["score"] for a, b in zip(lines[::2], lines[1::2], strict=True)
    )


def test_a_response_ends_with_the_token_that_completes_a_stop_string(models, job, tmp_path):
    def responses(**settings):
        settings |= {"steps": 1, "data__max_response_length": 60, "rollout__ignore_eos": True}
        ranks.run(1, ranks.just_fit, job(models("llama"), **settings))
        return tiny.read_lines(tmp_path / "samples/1.jsonl")

    free, words = responses(), transformers.AutoTokenizer.from_pretrained(models("llama"))
    pairs = [
        line["response_ids"][at : at + 2] for line, at in zip(free, (5, 20, 33, 58), strict=False)
    ]
    stops, token = [words.decode(pair) for pair in pairs], free[5]["response_ids"][9]
    stops = [
        stop for stop in stops if json.dumps(stop) == f'"{stop}"'
    ]  # Overrides have no escapes.
    assert stops
    stopped = responses(rollout__stop=json.dumps(stops), rollout__stop_token_ids=[token])
    for whole, line in zip(free, stopped, strict=True):
        ids = whole["response_ids"]
        ends = [
            n
            for n in range(1, 61)
            if ids[n - 1] == token or any(s in words.decode(ids[:n]) for s in stops)
        ]
        assert line["response_ids"] == ids[: min(ends, default=60)]
        assert line["finish_reason"] == ("stop" if ends else "length")


def test_environments_train_as_the_oracle_does_and_leave_room_for_validation(models, job, tmp_path):
    """Interrupted episodes hold both places when each validation begins."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row(f"r{i}") for i in range(12)])
    settings = {
        "data__train_files": rows,
        "data__val_files": rows,
        "data__val_max_samples": 3,
        "data__train_batch_size": 2,
        "data__max_prompt_length": 300,
        "trainer__test_freq": 1,
        "trainer__v1__trainer_mode": "colocate_async",
        "rollout__agent__environment": f"{USER / 'environments.py'}:Sandbox",
        "rollout__agent__environment_kwargs__ledger": tmp_path / "ledger",
        "rollout__agent__max_environments": 2,
        "gen_tp": 2,
        "steps": 3,
    }
    lines, metrics = train_and_compare(2, job(models("llama", **LONG), **settings), tmp_path, 3)
    assert len(lines) == 24 and len({line["input"] for line in lines}) > 6
    assert not any(row.get("agent/failed_episodes") for row in metrics)
    ledger = Ledger(tmp_path / "ledger")
    assert ledger.most_at_once == 2 and ledger.closed == Counter(list(ledger.made))
