"""Compares a run's updates with the oracle's."""

import pytest
import torch

from hybrid3d.config import load_config
from tests import oracle, ranks, tiny


def compare(size, overrides, out, steps=2, prepare=lambda samples, plain: samples):
    results, plain = ranks.run(size, ranks.fit, overrides), oracle.Run(load_config(overrides))
    for step in range(steps):
        plain.step(prepare(tiny.read_lines(out / f"samples/{step + 1}.jsonl"), plain))
    for result in results:
        torch.testing.assert_close(
            result["advantages"], plain.advantages, rtol=0, atol=1e-4, check_dtype=False
        )
    for name, expected in plain.gradients.items():
        worst = oracle.assert_same_gradients([r["gradients"][name] for r in results], expected)
        print(f"{name}: gradients within {worst:.1e}")
    metrics = tiny.read_lines(out / "run/metrics.jsonl")
    for name, values in plain.logged.items():
        each_step = torch.tensor(values).view(steps, -1).mean(1).tolist()
        assert [row[name] for row in metrics] == pytest.approx(each_step, abs=1e-4), name
    return plain, metrics
