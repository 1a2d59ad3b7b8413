"""Measure the CPU time that a turn takes on the episodes' thread: python -m benchmarks.endpoints

A script stands in for the model, and answers at once with 128 tokens that end in a call. Each API
is measured twice: with the agents on that thread, as in a run, and with them in another process,
which leaves the server's share.
"""

import argparse
import asyncio
import gc
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from hybrid3d.commands.bench import api_agents
from hybrid3d.commands.bench.workloads import APIS
from hybrid3d.garbage import collecting_rarely

TURNS, TURN_TOKENS, WARM_UP_EPISODES = 4, 128, 4
PROSE = "The tool has not answered yet, so I will call it once more and wait for it. " * 20
_waiting: list[tuple[dict, str, asyncio.Future]] = []


async def in_another_process(row, base_url, api_key):
    """Wait for all the other episodes, and have one process play them."""
    played = asyncio.get_running_loop().create_future()
    _waiting.append((row, api_key, played))
    if len(_waiting) == row["of"]:
        episodes = [(each, base_url, key) for each, key, _ in _waiting]
        command = sys.executable, "-m", "benchmarks.endpoints", "--play"
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
        await process.communicate(json.dumps(episodes).encode())
        while _waiting:
            _waiting.pop()[2].set_result(None)
    await played


async def play(episodes):
    from hybrid3d.agents.endpoints.certificates import loading_certificates_once

    with loading_certificates_once():
        await asyncio.gather(*(getattr(api_agents, e[0]["api"])(*e) for e in episodes))


def milliseconds_per_turn(episodes: int, api: str | None, *settings: str) -> float:
    from tests import tiny
    from tests.agents.scripted import ROLLOUT, call, stage

    limit = f"{ROLLOUT}.multi_turn.max_assistant_turns={TURNS}"
    with (
        tempfile.TemporaryDirectory() as folder,
        stage(Path(folder), limit, *settings, family="qwen2_5") as found,
    ):
        ending = found.tokenizer.encode(call("sleep", seconds=0) + found.tokenizer.eos_token)
        turn = found.tokenizer.encode(PROSE)[: TURN_TOKENS - len(ending)] + ending
        thread = [each for each in threading.enumerate() if each.name == "episodes"][-1]
        clock = time.pthread_getcpuclockid(thread.ident)
        for count in WARM_UP_EPISODES, episodes:
            own = {"api": api, "of": count, "episodes": [(TURN_TOKENS, [0] * (TURNS - 1))]}
            rows = [tiny.row(f"{n} {PROSE[:300]}", number=n, **own) for n in range(count)]
            gc.freeze()  # A run does both of these to the garbage collector.
            start = time.clock_gettime(clock)
            with collecting_rarely():
                results = found.play(rows, [[turn] * TURNS] * count)
            seconds = time.clock_gettime(clock) - start
    for result in results:
        assert result.trained_length == TURNS * TURN_TOKENS, result.episode.failure
    return round(1000 * seconds / (episodes * TURNS), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--apis", nargs="*", choices=APIS, default=APIS)
    parser.add_argument("--play", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return asyncio.run(play(json.load(sys.stdin)))

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    section = "actor_rollout_ref.rollout"
    tools = (
        f"{section}.agent.default_agent_loop=tool_agent",
        f"{section}.multi_turn.function_tool_path=pkg://hybrid3d.commands.bench.tools",
    )
    result = {"tool_agent": milliseconds_per_turn(options.episodes, None, *tools)}
    for api in options.apis:
        functions = {
            "server": "benchmarks.endpoints.in_another_process",
            "server and SDK": f"{api_agents.__name__}.{api}",
        }
        result[api] = {
            name: milliseconds_per_turn(options.episodes, api, f"{section}.agent.function={each}")
            for name, each in functions.items()
        }
        print(api, result[api], file=sys.stderr)
    print(json.dumps({"episodes": options.episodes, "ms_per_turn": result}))


if __name__ == "__main__":
    main()
