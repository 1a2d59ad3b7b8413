"""Rows for runs of agents, and their comparison with the oracle."""

from collections import Counter
from itertools import groupby

import numpy as np

from hybrid3d.config import load_config
from tests import oracle, ranks, tiny

LONG = {"max_position_embeddings": 512}  # for the tools' descriptions


def mixed_rows(folder, agents=("eager", "forgetful", "eager", "single_turn_agent")):
    options = {"tools_kwargs": {"note": {"create_kwargs": {"log": str(folder / "calls")}}}}
    rows = [
        tiny.row(f"r{i}", agent_name=agents[i % len(agents)], extra_info=options) for i in range(24)
    ]
    path = tiny.write_rows(folder / "agents.jsonl", rows)
    lengths = {"data__max_prompt_length": 300, "data__max_response_length": 64}
    return {"data__train_files": path, "data__shuffle": False} | lengths


def for_the_oracle(lines):
    """One sample for each episode."""
    samples = []
    for _, group in groupby(enumerate(lines), lambda pair: pair[1].get("episode", pair[0])):
        parts = [line | {"mask": np.array(line["response_mask"], bool)} for _, line in group]
        sampled = [np.array(part["rollout_log_probs"], np.float32)[part["mask"]] for part in parts]
        samples.append(parts[0] | {"segments": parts, "rollout_log_probs": np.concatenate(sampled)})
    return samples


def train_and_compare(size, overrides, folder, steps, gpu=False):
    results = ranks.run(size, ranks.fit, overrides, gpu=gpu)
    plain, metrics = (
        oracle.Run(load_config(overrides)),
        tiny.read_lines(folder / "run/metrics.jsonl"),
    )
    dumps = [tiny.read_lines(folder / f"samples/{step + 1}.jsonl") for step in range(steps)]
    for lines in dumps:
        plain.step(for_the_oracle(lines))
    for name, want in plain.gradients.items():
        found = [result["gradients"][name] for result in results]
        oracle.assert_same_gradients(found, want, 0.15 if gpu else 1e-4)
    gaps = [row.get("rollout/logprob_diff_max", 0) for row in metrics]
    assert max(gaps) < (0.3 if gpu else 1e-4)
    return [line for lines in dumps for line in lines], metrics


def calls_made(folder):
    return Counter((folder / "calls").read_text().splitlines())
