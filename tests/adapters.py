"""What the tests of LoRA on linear layers, on experts and on vision towers have in common."""

import copy

import peft
import torch

from hybrid3d.checkpoint.export import export
from tests import oracle, tiny

# Two steps in which the reference matters, and then a checkpoint.
TWO_STEPS = {
    "actor__use_kl_loss": True,
    "actor__kl_loss_coef": 0.1,
    "actor__optim__eps": 1e-2,
    "trainer__save_freq": 2,
}


def follow(plain, adapted, out):
    """Make the oracle take a run's two steps, whose samples must be its own. Return the metrics."""
    plain.reference = copy.deepcopy(adapted)
    for step in 1, 2:
        plain.step(tiny.read_lines(out / f"samples/{step}.jsonl"))
    metrics = tiny.read_lines(out / "run/metrics.jsonl")
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4
    return metrics


def assert_both_exports_equal(adapted, base, out, load=oracle.load, logits=oracle.logits):
    export(out / "run/global_step_2", out / "peft")
    export(out / "run/global_step_2", out / "merged", merge=True)
    for model in peft.PeftModel.from_pretrained(load(base), out / "peft"), load(out / "merged"):
        torch.testing.assert_close(logits(model), logits(adapted), rtol=0, atol=1e-3)
