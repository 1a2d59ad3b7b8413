"""Runs real episodes, with a script in the place of the model."""

import json
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import transformers

from hybrid3d.agents.runner import Ended, Runner
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.batch.turn import SamplingParams, Tokens
from hybrid3d.chat.format import ChatFormat
from hybrid3d.config import load_config
from hybrid3d.data.images import RowImages
from hybrid3d.data.prompts import load_prompts
from tests import tiny
from tests.chat import real

USER = Path(__file__).parent / "user"
ROLLOUT = "actor_rollout_ref.rollout"
TOOLS = [
    f"{ROLLOUT}.multi_turn.tool_config_path={USER / 'tools.yaml'}",
    f"{ROLLOUT}.multi_turn.function_tool_path={USER / 'verl_style_tools.py'}",
    f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
]
LOOPS = f"{ROLLOUT}.agent.agent_loop_config_path={USER / 'loops.yaml'}"
# The agents in user/api_agents.py.
CHAT_APIS = ["chat", "responses", "responses_by_id", "messages"]
FRAMEWORKS = ["on_the_agents_sdk", "on_the_tool_runner"]
AGENTS = [*CHAT_APIS, "completions", "generate", *FRAMEWORKS]

TEMPLATES = ["SmolLM2", "qwen2_5", "qwen3"]  # in all of which a call is Hermes'


@cache
def tokenizer_like(name):
    """The real SmolLM2's, or a small one for a real template, with the EOS of a chat model."""
    if name == "SmolLM2":
        return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return real.tokenizer_for(name, eos="<|im_end|>" if name.startswith("qwen") else "<eos>")


class Stage:
    def __init__(self, runner, config, chat, folder):
        self.runner, self.config, self.chat, self.folder = runner, config, chat, folder
        self.tokenizer = chat.tokenizer

    def spelt_out(self, text):
        """The text a character at a time, as no tokenizer would split it, and then the EOS."""
        if isinstance(text, list):  # These are ids already.
            return text
        ids = self.tokenizer(list(text), add_special_tokens=False)["input_ids"] if text else []
        return [token for each in ids for token in each] + [self.tokenizer.eos_token_id]

    def start(self, rows):
        """Start each row's episode, and return their trajectories."""
        path, data = tiny.write_rows(self.folder / "rows.jsonl", rows), self.config.data
        images = RowImages(processor=self.chat.processor)
        agents = self.runner.agents
        prompts = load_prompts([str(path)], -1, data, self.chat, 10**6, agents, images=images)
        most = [min([data.max_response_length, *prompt.limits]) for prompt in prompts]
        slots = [Trajectory(p, 0, SamplingParams(n, 0)) for p, n in zip(prompts, most, strict=True)]
        for slot in slots:
            self.runner.start(slot, "0-0")
        return slots

    def answer(self, request, text):
        turn, said = request.turn, self.spelt_out(text)
        ids = np.array(said[: turn.sampling.max_tokens], np.int32)
        turn.extend(Tokens(ids, ids >= 0, -1 - ids.astype(np.float32), 0 * ids))
        turn.finish_reason = "stop" if len(ids) == len(said) else "length"
        request.sampled.set_result(None)

    def play(self, rows, scripts):
        """Each row's episode, whose turns say its script's texts and then "done"."""
        slots = self.start(rows)
        lines, results = dict(zip(slots, map(iter, scripts), strict=True)), {}
        self.contexts = {slot: [] for slot in slots}
        self.turns = []
        while len(results) < len(slots):
            for event in self.runner.take_events(1):
                if isinstance(event, Ended):
                    results[event.slot] = event.result
                    continue
                self.turns.append(event.turn)
                self.contexts[event.slot].append(event.turn.prompt_ids.tolist())
                self.answer(event, next(lines[event.slot], "done"))
        self.contexts = list(self.contexts.values())
        return [results[slot] for slot in slots]


@contextmanager
def stage(folder, *overrides, family="SmolLM2", chat=None):
    lengths = "data.max_prompt_length=2048", "data.max_response_length=900"
    config = load_config([*lengths, *overrides])
    options, call_format = config.data.apply_chat_template_kwargs, config.rollout.multi_turn.format
    chat = chat or ChatFormat(tokenizer_like(family), [], options, call_format)
    with closing(Runner(config, chat, len(chat.tokenizer))) as runner:
        yield Stage(runner, config, chat, folder)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def replies(stage, episode):
    """The text of all that was not sampled."""
    return stage.tokenizer.decode(episode.tokens.ids[~episode.tokens.mask])
