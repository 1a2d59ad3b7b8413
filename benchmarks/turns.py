"""Times the update on episodes of many turns, with and without sharing, in SFT and in RL.

python -m benchmarks.turns qwen3.jinja --shape qwen3-1.7b

The template must drop the reasoning of earlier turns, as Qwen3's does. The weights are random.
"""

import argparse
import asyncio
import json
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hybrid3d.agents.loops import AgentLoopBase, AgentLoopOutput
from hybrid3d.commands.bench.workloads import SHAPES, write_model

TURNS = 16
QUESTION, REASONING, REPLY = 30, 200, 500  # A letter is a token.
LONGEST = 12288
STEPS = 2  # The first one compiles.


def letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_letters, k=count))


def conversation(seed: int | str) -> list[dict[str, str]]:
    rng = random.Random(seed)
    messages = []
    for _ in range(TURNS):
        answer = f"<think>\n{letters(rng, REASONING)}\n</think>\n\n{letters(rng, REPLY)}"
        messages.append({"role": "user", "content": letters(rng, QUESTION)})
        messages.append({"role": "assistant", "content": answer})
    return messages


class Chatter(AgentLoopBase):
    """Samples each turn after a made-up history, since random weights close no reasoning."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        episode = self.server_manager
        messages = conversation(str([row["raw_prompt"], row["session_id"]]))
        sampling = sampling_params | {"max_tokens": REASONING + REPLY}

        async def turn_after(history: list[dict[str, str]]) -> AgentLoopOutput:
            prompt = await self.ct_build_initial_tokens(history)
            ids = (await episode.generate(episode.id, prompt, sampling)).token_ids
            mask = [1] * len(ids)
            return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=mask)

        histories = (messages[:end] for end in range(1, len(messages), 2))
        return await asyncio.gather(*map(turn_after, histories))


def write_sft(folder: Path, episodes: int) -> list[str]:
    rows = [{"messages": conversation(seed)} for seed in range(STEPS * episodes)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["sft", f"data.train_batch_size={episodes}", f"data.max_length={LONGEST}"]


def write_rl(folder: Path, episodes: int) -> list[str]:
    rows = [{"prompt": conversation(seed)[:1]} for seed in range(STEPS * episodes)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "loops.yaml").write_text("- {name: chatter, _target_: benchmarks.turns.Chatter}")
    rollout = "actor_rollout_ref.rollout"
    return [
        "train",
        "algorithm.adv_estimator=grpo",
        "custom_reward_function.path=pkg://hybrid3d.commands.bench.workloads",
        f"data.train_batch_size={episodes // 2}",
        "data.max_prompt_length=256",
        f"data.max_response_length={LONGEST - 256}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={episodes // 2}",
        f"{rollout}.n=2",
        f"{rollout}.ignore_eos=true",
        f"{rollout}.agent.agent_loop_config_path={folder / 'loops.yaml'}",
        f"{rollout}.agent.on_failure=stop",
        f"{rollout}.agent.default_agent_loop=chatter",
    ]


WRITERS = {"SFT": write_sft, "RL": write_rl}


def last_step(command: list[str], folder: Path, share: bool) -> dict[str, float]:
    """Run a command, and return the metrics of its last step."""
    run = folder / f"{command[0]}-{share}"
    overrides = [
        f"actor_rollout_ref.model.path={folder / 'model'}",
        f"actor_rollout_ref.model.share_prompts={share}",
        f"data.train_files={folder / 'rows.jsonl'}",
        f"trainer.default_local_dir={run}",
        f"trainer.total_training_steps={STEPS}",
        "trainer.n_gpus_per_node=1",
        "trainer.save_freq=-1",
    ]
    subprocess.run([sys.executable, "-m", "hybrid3d", *command, *overrides], check=True)
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("template", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-1.7b")
    parser.add_argument("--episodes", type=int, default=4, help="in a step; an even number")
    parser.add_argument("--kinds", nargs="+", choices=WRITERS, default=list(WRITERS))
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", options.shape)
        (folder / "model/chat_template.jinja").write_bytes(options.template.read_bytes())
        for kind in options.kinds:
            command = WRITERS[kind](folder, options.episodes) + overrides
            shared, alone = (last_step(command, folder, share) for share in (True, False))
            seconds = shared["timing_s/update_actor"], alone["timing_s/update_actor"]
            print(
                f"{kind}: the update takes {seconds[0]:.2f} s, and {seconds[1]:.2f} s without "
                f"sharing; {shared['perf/shared_token_ratio']:.0%} of its tokens are shared"
            )


if __name__ == "__main__":
    main()
