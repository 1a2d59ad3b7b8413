"""Runs real episodes, with a script in the place of the model."""

import json
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import transformers

from hybrid3d.agents.runner import Ended, Runner
from hybrid3d.batch.trajectory import SamplingParams, Tokens, Trajectory
from hybrid3d.config import load_config
from hybrid3d.data.prompts import load_prompts
from tests import tiny

USER = Path(__file__).parent / "user"
ROLLOUT = "actor_rollout_ref.rollout"
TOOLS = [
    f"{ROLLOUT}.multi_turn.tool_config_path={USER / 'tools.yaml'}",
    f"{ROLLOUT}.multi_turn.function_tool_path={USER / 'verl_style_tools.py'}",
    f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
]
LOOPS = f"{ROLLOUT}.agent.agent_loop_config_path={USER / 'loops.yaml'}"

CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}"
)
TEMPLATES = {
    "SmolLM2": None,
    # It drops all but the last answer's reasoning, and puts a round's replies into one user turn.
    "Qwen3": (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
        "{{ '\n' }}<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
        "{% else %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}" + CALLS + "<|im_end|>\n"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # It has a BOS, nothing between turns, and replies as JSON strings under another role.
    "Llama 3": (
        "<|endoftext|>"
        "{% if tools %}<|start|>system<|end|>\n\n{{ tools | tojson }}<|eot|>{% endif %}"
        "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end|>\n\n"
        "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}" + CALLS + "<|eot|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|end|>\n\n{% endif %}"
    ),
}


@cache
def tokenizer_like(family):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TEMPLATES[family] or tokenizer.chat_template
    if family == "Qwen3":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    if family == "Llama 3":
        tokenizer.add_tokens(["<|start|>", "<|end|>", "<|eot|>"], special_tokens=True)
        tokenizer.eos_token = "<|eot|>"
    return tokenizer


class Stage:
    def __init__(self, runner, config, tokenizer, folder):
        self.runner, self.config, self.tokenizer, self.folder = runner, config, tokenizer, folder

    def spelt_out(self, text):
        """The text a character at a time, as no tokenizer would split it, and then the EOS."""
        ids = self.tokenizer(list(text), add_special_tokens=False)["input_ids"] if text else []
        return [token for each in ids for token in each] + [self.tokenizer.eos_token_id]

    def play(self, rows, scripts):
        """Each row's episode, whose turns say its script's texts and then "done"."""
        path, data = tiny.write_rows(self.folder / "rows.jsonl", rows), self.config.data
        prompts = load_prompts([str(path)], -1, data, self.tokenizer, 10**6, self.runner.agents)
        most = [min([data.max_response_length, *prompt.limits]) for prompt in prompts]
        slots = [Trajectory(p, 0, SamplingParams(n, 0)) for p, n in zip(prompts, most, strict=True)]
        lines, results = dict(zip(slots, map(iter, scripts), strict=True)), {}
        self.contexts = {slot: [] for slot in slots}
        for slot in slots:
            self.runner.start(slot, "0-0")
        while len(results) < len(slots):
            for event in self.runner.take_events(1):
                if isinstance(event, Ended):
                    results[event.slot] = event.result
                    continue
                turn, said = event.trajectory, self.spelt_out(next(lines[event.slot], "done"))
                self.contexts[event.slot].append(turn.prompt.ids.tolist())
                ids = np.array(said[: turn.sampling.max_tokens], np.int32)
                turn.extend(Tokens(ids, ids >= 0, -1 - ids.astype(np.float32), 0 * ids))
                turn.finish_reason = "stop" if len(ids) == len(said) else "length"
                event.sampled.set_result(None)
        self.contexts = list(self.contexts.values())
        return [results[slot] for slot in slots]


@contextmanager
def stage(folder, *overrides, family="SmolLM2"):
    lengths = "data.max_prompt_length=1024", "data.max_response_length=900"
    config, tokenizer = load_config([*lengths, *overrides]), tokenizer_like(family)
    with closing(Runner(config, tokenizer, [tokenizer.eos_token_id], len(tokenizer))) as runner:
        yield Stage(runner, config, tokenizer, folder)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def replies(stage, episode):
    """The text of all that was not sampled."""
    return stage.tokenizer.decode(episode.tokens.ids[~episode.tokens.mask])
