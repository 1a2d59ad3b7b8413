"""Checks where a run loses time or memory."""

import numpy as np

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.diagnosis.finding import Finding
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.learning import FALL_STEPS
from hybrid3d.diagnosis.remedies import Overrides
from hybrid3d.diagnosis.trends import best_level

STEP = "timing_s/step"
LEAST_SECONDS = 5  # A step that loses less than this is not worth a finding.


def slow_reward(history: History) -> Finding | None:
    name, reward = "timing_s/reward", history.config.reward
    waits, steps = history.curve(name), history.curve(STEP)
    if waits.recent < max(LEAST_SECONDS, 0.4 * steps.recent):
        return None
    evidence = f"A step of {steps.recent:.0f} s waits {waits.recent:.0f} s for its scores."
    if reward.reward_model.enable and not reward.has_own_function:
        advice = "Give the reward model larger micro-batches, if memory allows."
        tokens = 2 * reward.reward_model.forward_max_token_len_per_gpu
        override = f"reward.reward_model.forward_max_token_len_per_gpu={tokens}"
    else:
        advice = (
            "If the reward waits for a judge, make it `async def`, so that each worker has 64 "
            "calls under way. More workers also help, until the judge or the cores are busy."
        )
        override = f"reward.num_workers={min(1024, 4 * (reward.num_workers or 8))}"
    step = waits.since(0.5 * waits.recent)
    return Finding("slow_reward", "The reward is slow", evidence, advice, (override,), step, name)


def long_tail(history: History) -> Finding | None:
    name = "rollout/tail_share"
    share = history.curve(name, 3).recent
    longest = history.curve("response_length/max").recent
    mean = history.curve("response_length/mean").recent
    if share < 0.3 or longest <= 3 * mean or history.config.partial_rollouts:
        return None
    evidence = (
        f"It spends {share:.0%} of its time on the last 5% of the responses, which reach "
        f"{longest:.0f} tokens where the mean is {mean:.0f}."
    )
    advice = "With partial rollouts, they go on in the next step."
    overrides = ("trainer.v1.trainer_mode=colocate_async",)
    title = "Generation has a long tail"
    return Finding("long_tail", title, evidence, advice, overrides, None, name)


def slow_pauses(history: History) -> Finding | None:
    """Find validation or saving that takes longer than the steps between them."""
    steps = history.curve(STEP, FALL_STEPS)
    for phase, words, key in (
        ("testing", "Validation", "test"),
        ("save_checkpoint", "Saving", "save"),
    ):
        name = f"timing_s/{phase}"
        pauses = history.find(name)
        if pauses is None or len(pauses) < 2 or pauses.recent < 6 * LEAST_SECONDS:
            continue
        every = int(np.diff(pauses.steps).max())
        if pauses.recent < every * steps.recent:
            continue
        evidence = (
            f"It takes {pauses.recent:.0f} s for every {every * steps.recent:.0f} s of steps."
        )
        overrides = (f"trainer.{key}_freq={int(np.ceil(5 * pauses.recent / steps.recent))}",)
        title = f"{words} takes most of the time"
        return Finding("slow_pauses", title, evidence, "Do it less often.", overrides, None, name)
    return None


def slowdown(history: History) -> Finding | None:
    name = "perf/throughput"
    rates, steps = history.curve(name, 2 * FALL_STEPS), history.curve(STEP)
    usual = best_level(rates)
    lost = steps.recent + best_level(-steps)
    if rates.recent > 0.5 * usual or lost < LEAST_SECONDS:
        return None
    step = (-rates).since(-0.7 * usual)
    evidence = (
        f"A rank did {usual:,.0f} tokens/s, and does {rates.recent:,.0f} from step {step} on."
    )
    advice = "See which phase has grown, and try the nodes with `hybrid3d doctor`. Then resume."
    overrides: Overrides = ("trainer.resume_mode=auto",)
    if (preemptions := history.find("rollout/preemptions")) and preemptions.recent > 0:
        advice, overrides = _against_preemptions(history)
    return Finding("slowdown", "Steps have slowed down", evidence, advice, overrides, step, name)


def _against_preemptions(history: History) -> tuple[str, Overrides]:
    """Advise a larger KV cache, or fewer responses in one that cannot grow."""
    rollout = history.config.rollout
    advice = "The KV cache is too small for today's responses, so some are computed twice."
    if rollout.gpu_memory_utilization < 0.85:
        share = min(0.9, rollout.gpu_memory_utilization + 0.1)
        return advice, (f"{ROLLOUT}.gpu_memory_utilization={share:.2g}",)
    if rollout.max_num_seqs is None:
        return f"{advice} Set {ROLLOUT}.max_num_seqs below a replica's share of the batch.", ()
    return advice, (f"{ROLLOUT}.max_num_seqs={max(1, rollout.max_num_seqs // 2)}",)


def memory_leak(history: History) -> Finding | None:
    name = "perf/cpu_memory_used_gb"
    curve = history.curve(name, 4 * FALL_STEPS)
    levels = np.array([np.median(part) for part in np.array_split(curve.values, 6)])
    growth = np.diff(levels[-4:])
    if growth.min() < 0.1 * growth.sum() or growth.sum() < max(16, 0.3 * levels[-4]):
        return None
    evidence = f"It grew steadily from {curve.early:.0f} to {curve.recent:.0f} GB."
    advice = "See what the reward and the tools keep. Save often, since the job may be killed."
    every = max(1, len(curve) // 10)
    overrides: Overrides = (f"trainer.save_freq={every}",)
    if len(history.column("timing_s/save_checkpoint")) >= len(curve) // every:
        advice = "See what the reward and the tools keep, since the job may be killed."
        overrides = ()
    title = "Host memory keeps growing"
    return Finding("memory_leak", title, evidence, advice, overrides, None, name)
