"""Each family learns to use a tool under its real template, through the commands that users run.

`ALL_FAMILIES=1 scripts/test.sh tests/chat/test_families.py` runs all of them, and not only three.
"""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch
import transformers

from tests import tiny
from tests.chat import real

TEMPLATES = {
    "llama": "llama3_2",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_coder",
    "qwen3_5": "qwen3_5_nothink",
    "qwen3_5_moe": "qwen3_6",
    "qwen3_next": "qwen3_instruct_2507",
    "deepseek_v3": "deepseekv3",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gptoss",
    "gemma3": "gemma3",
    "mistral": "mistral_nemo",
    "olmo3": "olmo3_instruct",
    "kimi_k2": "kimi_k2",
}
THINKING = "qwen3", "qwen3_5_moe", "glm4_moe", "gpt_oss"
ALWAYS = "glm4_moe", "gpt_oss", "mistral"
ROLLOUT = "actor_rollout_ref.rollout"

# The tool's answers, which SFT does not reveal: its rows have each place with each weather.
WEATHER = {"a": "x", "b": "y"}
SCHEMA = real.tool("f", place={"type": "string"})
TOOL = f"""
from hybrid3d.agents import function_tool

@function_tool(schema={SCHEMA})
def f(place):
    return {WEATHER}[place]
"""
REWARD = """
def compute_score(ground_truth, extra_info, **_):
    said = [(m["role"], m["content"].strip()) for m in extra_info["response_messages"]]
    return said == [("assistant", ""), ("tool", ground_truth), ("assistant", ground_truth)]
"""


def conversation(family, chat, place, weather):
    turn = {"content": "", "tool_calls": [real.call("f", {"place": place}, "abcdefghi")]}
    if not chat.writes_calls:
        turn = {
            "content": f"<tool_call>{json.dumps(turn['tool_calls'][0]['function'])}</tool_call>"
        }
    answer = {"role": "assistant", "content": weather}
    if family in THINKING:
        turn["reasoning"] = answer["reasoning"] = "hm"
    messages = [{"role": "user", "content": place}, {"role": "assistant"} | turn]
    messages += [{"role": "tool", "content": weather}, answer]
    return {"messages": messages, "tools": [SCHEMA]}


def write_base_model(folder, family):
    """Its weights are random, and its only stop token is an EOS that most templates never write."""
    tokenizer = real.tokenizer_for(TEMPLATES[family])
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    if family in ("deepseek_v3", "kimi_k2"):
        del shape["num_attention_heads"]
    if torch.cuda.is_available():
        from tests.test_gpu import KERNEL_SHAPES

        shape = tiny.GPU_SHAPE | {"num_hidden_layers": 3} | KERNEL_SHAPES.get(family, {})
        shape |= tiny.GPU_DEEPSEEK if family == "deepseek_v3" else {}
    shape |= {"vocab_size": 1024, "max_position_embeddings": 1024}
    own = tiny.OWN_SHAPES.get(family.replace("kimi_k2", "deepseek_v3"), {})
    for key in "rope_parameters", "rope_scaling":
        if "factor" in own.get(key, {}):
            shape[key] = own[key] | {"factor": 4.0, "original_max_position_embeddings": 256}
    if family in ("mistral", "gpt_oss", "gemma3", "olmo3"):
        shape["sliding_window"] = 64
    tiny.write_model(folder, family, generation={"eos_token_id": tokenizer.eos_token_id}, **shape)
    tokenizer.save_pretrained(folder)


def hybrid3d(*arguments):
    command = [sys.executable, "-m", "hybrid3d", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.ranks
@pytest.mark.parametrize("family", TEMPLATES if os.environ.get("ALL_FAMILIES") else ALWAYS)
def test_after_sft_and_export_a_model_calls_its_tool_reads_the_reply_and_stops(family, tmp_path):
    base, run, exported = (tmp_path / name for name in ("base", "sft", "exported"))
    write_base_model(base, family)
    chat = real.chat_for(TEMPLATES[family])
    rows = [conversation(family, chat, *pair) for pair in product(WEATHER, WEATHER.values())]
    hybrid3d(
        "sft",
        f"model.path={base}",
        f"data.train_files={tiny.write_rows(tmp_path / 'sft.jsonl', rows)}",
        f"trainer.default_local_dir={run}",
        *["data.train_batch_size=4", "trainer.total_epochs=100", "optim.lr_warmup_steps=10"],
        *[f"optim.lr={5e-4 if torch.cuda.is_available() else 5e-3}", "optim.lr_decay_style=cosine"],
        *["trainer.logger=console", "trainer.n_gpus_per_node=1"],
    )
    assert tiny.read_lines(run / "metrics.jsonl")[-1]["train/loss"] < 0.02
    hybrid3d("export", run, exported)

    (tmp_path / "tool.py").write_text(TOOL)
    (tmp_path / "reward.py").write_text(REWARD)
    prompts = [tiny.row(place, weather) for place, weather in WEATHER.items()]
    printed = hybrid3d(
        "eval",
        "--json",
        f"actor_rollout_ref.model.path={exported}",
        f"data.val_files={tiny.write_rows(tmp_path / 'prompts.jsonl', prompts)}",
        f"custom_reward_function.path={tmp_path / 'reward.py'}",
        f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path / 'tool.py'}",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"trainer.validation_data_dir={tmp_path / 'answers'}",
        *["data.max_prompt_length=800", "data.max_response_length=200"],
        *["trainer.n_gpus_per_node=1", "reward.num_workers=1"],
    )
    metrics, answers = json.loads(printed), tiny.read_lines(tmp_path / "answers/0.jsonl")
    assert metrics["val-core/tiny/acc/mean@1"] == 1, answers
    assert metrics["val-aux/agent/tool_calls"] == 2
    assert [each["finish_reason"] for each in answers] == ["stop"] * 2

    (row,) = real.load(chat, tmp_path, rows[0])
    stops = transformers.GenerationConfig.from_pretrained(exported).eos_token_id
    assert {turn[-1] for _, turn in real.trained_runs(row)} <= set(
        torch.tensor(stops).view(-1).tolist()
    )
