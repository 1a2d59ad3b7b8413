"""Reward pools on code that a test writes."""

import textwrap
from contextlib import closing, suppress

import psutil

from hybrid3d.config import load_config
from hybrid3d.rewards.functions import Response
from hybrid3d.rewards.pool import RewardPool


def write(folder, code):
    (folder / "reward.py").write_text(textwrap.dedent(code))
    return folder / "reward.py"


def pool(folder, code, *settings):
    config = load_config(
        [f"custom_reward_function.path={write(folder, code)}", "reward.num_workers=2", *settings]
    )
    return closing(RewardPool(config, ranks_per_node=1))


def response(text):
    return Response("source", text, [1], {"k": 2})


def score_all(rewards, texts):
    rewards.wait_until_ready()
    futures = [rewards.submit(f"row {text}", [response(text)]) for text in texts]
    results = [future.result(timeout=60) for future in futures]
    return [result and result[0] for result in results]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
