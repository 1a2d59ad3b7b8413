"""Makes up the metrics of healthy and broken runs of RL, SFT and DPO.

The noise is that of a real run of SmolLM2-1.7B on GSM8K: 0.025 of the scores' range in the reward,
0.012 in the held-out accuracy and 6% in most other metrics, times a factor for each run. Part of it
lasts for a few steps, and one value in 50 has twice as much.

Most ways of failing follow issues on GitHub:

- NaN, and then no reward: verl 721, 747 and 2626
- a collapse: ZeroSearch 23 and Search-R1 88; with a runaway KL, open-r1 257
- a spike of the gradient, and a dip that recovers: DanceGRPO 55
- a flat reward or loss: open-r1 436 and 474, and minimind 674
- entropy that collapses: verl 5953; or grows into gibberish: rllm 116 and Search-R1 162
- responses that run to their limit: EchoInk 5
- a reward that rises while answers get short and wrong: open-r1 255
- a gain on the training rows alone: OPA-DPO 10
"""

import math
from functools import cache

import numpy as np

from hybrid3d.config import load_config
from hybrid3d.config.keys import ACTOR, ROLLOUT
from hybrid3d.config.programs import SFT

SCALES = [(0, 1), (0, 1), (-1, 1), (0, 100), (-12, -3), (0, 0.01)]
RESPONSES = 128 * 8
SCORE, EQUAL, ENTROPY = "critic/score/mean", "reward/zero_variance_groups", "actor/entropy"
ACCURACY, LENGTH = "val-core/gsm8k/acc/mean@1", "response_length/mean"
RL_ARGUMENTS = [
    "data.train_batch_size=128",
    "data.val_files=held-out.parquet",
    f"{ACTOR}.ppo_mini_batch_size=32",
    f"{ACTOR}.use_kl_loss=true",
    f"{ROLLOUT}.n=8",
    "algorithm.adv_estimator=grpo",
]


@cache
def config_of(method):
    return load_config(RL_ARGUMENTS) if method == "rl" else load_config([], program=SFT)


class MadeUp:
    """A run's metrics as arrays. `levels` are free of noise, so that a fault can bend them."""

    def __init__(self, method, seed):
        self.method, self.random = method, np.random.default_rng(seed)
        self.count = round(self.between(15, 2000, log=True))
        self.steps = np.arange(1, self.count + 1)
        self.onset = int(self.random.integers(max(7, self.count // 5), self.count - 4))
        self.test_freq = max(1, self.count // int(self.random.integers(6, 20)))
        self.validates = self.random.random() < 0.8
        self.roughness = self.between(0.6, 1.5)
        pace = self.between(0.3, 6, log=True)
        self.progress = np.expm1(-pace * np.linspace(0, 1, self.count)) / np.expm1(-pace)
        self.levels = {"rl": self._rl, "sft": self._sft, "dpo": self._dpo}[method]()
        self.exact = {}  # These replace values after the noise is added, and NaN leaves one alone.
        self.not_finite = {}  # These steps are logged as NaN.

    def between(self, low, high, log=False):
        if log:
            return math.exp(self.random.uniform(math.log(low), math.log(high)))
        return self.random.uniform(low, high)

    def learning(self, first, last):
        return first + (last - first) * self.progress

    def constant(self, value):
        return np.full(self.count, float(value))

    def _rl(self):
        start, gain = self.between(0.1, 0.5), self.between(0.2, 0.4)
        entropy, length = self.between(0.3, 1.5), self.between(150, 3000, log=True)
        return {
            SCORE: self.learning(start, start + gain),
            ACCURACY: self.learning(start, start + gain * self.between(0.45, 0.9)),
            EQUAL: self.learning(0.23, self.between(0.3, 0.7)),
            ENTROPY: self.learning(entropy, entropy * self.between(0.2, 1.2, log=True)),
            LENGTH: self.learning(length, length * self.between(0.6, 2.5, log=True)),
            "response/truncated_ratio": self.learning(0.02, self.between(0.005, 0.1)),
            "actor/grad_norm": self.learning(0.2, self.between(0.1, 0.4)),
            "actor/pg_loss": self.constant(0.02),
            "actor/kl_loss": self.learning(0.001, self.between(0.005, 0.1)),
            "actor/pg_clipfrac": self.constant(0.003),
            "actor/lr": self.constant(1e-6),
            "rollout/logprob_diff_mean": self.learning(0.013, 0.008),
            "rollout/tail_share": self.constant(0.06),
            "reward/left_out": self.constant(self.random.choice([0, 0, 10])),
            "timing_s/reward": self.constant(self.between(0.02, 4, log=True)),
            "timing_s/step": self.constant(self.between(20, 200)),
        }

    def _sft(self):
        first = self.between(0.5, 3)
        last = first * self.between(0.2, 0.6)
        return {
            "train/loss": self.learning(first, last),
            "val/loss": self.learning(first, last + 0.2 * (first - last)),
            "train/grad_norm": self.learning(self.between(2, 12), 1),
        }

    def _dpo(self):
        last, accuracy = self.between(0.25, 0.5), self.between(0.7, 0.9)
        return {
            "train/loss": self.learning(math.log(2), last),
            "val/loss": self.learning(math.log(2), last + 0.06),
            "train/accuracy": self.learning(0.5, accuracy),
            "val/accuracy": self.learning(0.5, accuracy - 0.06),
            "train/grad_norm": self.learning(3, self.between(2, 6)),
        }

    def ramp(self, longest=0.5):
        """Return 0 before the onset and 1 once a fault is complete, which is soon or slowly."""
        left = self.count - self.onset
        steps = self.random.choice([1, self.between(1, max(1, longest * left))])
        return np.clip((self.steps - self.onset + 1) / steps, 0, 1)

    def bend(self, name, target, ramp):
        self.levels[name] = self.levels[name] * (1 - ramp) + target * ramp

    def at_onset(self, name):
        return self.levels[name][self.onset - 2]

    def freeze(self, *names):
        for name in filter(self.levels.__contains__, names):
            self.levels[name][self.onset - 1 :] = self.at_onset(name)

    def from_onset(self, name, value):
        self.exact[name] = np.where(self.steps >= self.onset, value, np.nan)

    def _noise(self):
        memory = self.between(0, 0.4)
        shocks = self.random.normal(size=self.count) * (1 + (self.random.random(self.count) < 0.02))
        noise = np.convolve(shocks, memory ** np.arange(8))[: self.count]
        return self.roughness * noise * math.sqrt(1 - memory**2)

    def _noisy(self, name, level):
        shares = {SCORE: 0.025, EQUAL: 0.04, "train/accuracy": 0.03}
        shares |= {ACCURACY: 0.012, "val/accuracy": 0.012}
        if name in shares:
            spread = shares[name] * 2 * np.sqrt(np.clip(level * (1 - level), 0, 1))
            return np.clip(level + spread * self._noise(), 0, 1)
        share = {"val/loss": 0.005, "train/loss": 0.04, "actor/lr": 0}.get(name, 0.06)
        values = level * np.exp(share * self._noise())
        if name.endswith("grad_norm"):  # Healthy runs have a lone spike now and then.
            values *= np.where(self.random.random(self.count) < 0.01, self.between(2, 8), 1)
        return values

    def rows(self):
        columns = {name: self._noisy(name, level) for name, level in self.levels.items()}
        if self.method == "rl":
            columns |= {"critic/score/min": self.constant(0), "critic/score/max": self.constant(1)}
            columns["response_length/max"] = 2.5 * columns[LENGTH]
        for name, values in self.exact.items():
            columns[name] = np.where(np.isnan(values), columns.get(name, 0), values)
        low, high = SCALES[self.random.integers(len(SCALES))]
        for name in (name for name in columns if name.startswith("critic/score/")):
            columns[name] = low + (high - low) * columns[name]
        held_out = {name: columns.pop(name) for name in list(columns) if name.startswith("val")}
        table = np.column_stack(list(columns.values())).tolist()
        named = (dict(zip(columns, row, strict=True)) for row in table)
        rows = [{"step": step, **row} for step, row in enumerate(named, 1)]
        for row in rows[:: -self.test_freq] * self.validates:
            row |= {name: values[row["step"] - 1].item() for name, values in held_out.items()}
        for name, steps in self.not_finite.items():
            for step in steps:
                rows[step - 1][name] = None
        if self.validates:
            rows.insert(0, {"step": 0} | {name: self.levels[name][0].item() for name in held_out})
        return rows


FAULTS = {}  # Each has the methods that it befalls, the kind of its finding, and its function.


def fault(methods, kind):
    def register(function):
        FAULTS[function.__name__] = methods.split(), kind, function
        return function

    return register


def _worsen(run, ramp):
    """Lose a large part of the score, or multiply the loss."""
    if run.method == "rl":
        left = run.between(0, 0.4)
        for name in SCORE, ACCURACY:
            run.bend(name, left * run.at_onset(name), ramp)
        return
    factor = run.between(1.8, 8, log=True)
    for name in "train/loss", "val/loss":
        run.bend(name, factor * run.at_onset(name), ramp)


@fault("rl sft dpo", "collapse")
def collapse(run):
    _worsen(run, run.ramp())


@fault("rl sft", "collapse")
def late_collapse(run):
    run.onset = run.count - int(run.random.integers(0, 4))
    _worsen(run, run.steps >= run.onset)


@fault("rl sft dpo", "collapse")
def recovered_collapse(run):
    steps = max(2, run.between(0.05, 0.5) * (run.count - run.onset))
    _worsen(run, (run.onset <= run.steps) & (run.steps < run.onset + steps))


@fault("rl sft dpo", "not_improving")
def flat(run):
    run.levels = {name: run.constant(level[0]) for name, level in run.levels.items()}


@fault("rl sft dpo", "not_finite")
def nan_gradients(run):
    name = "actor/grad_norm" if run.method == "rl" else "train/grad_norm"
    run.not_finite[name] = range(run.onset, run.count + 1, int(run.random.integers(1, 4)))


@fault("rl sft dpo", "not_finite")
def last_loss_nan(run):
    run.not_finite["actor/pg_loss" if run.method == "rl" else "train/loss"] = [run.count]


@fault("rl sft dpo", "gradients")
def exploding_gradients(run):
    name = "actor/grad_norm" if run.method == "rl" else "train/grad_norm"
    run.levels[name] = run.levels[name] * run.between(30, 1000, log=True) ** run.ramp()


@fault("rl", "no_signal")
def constant_reward(run):
    run.onset = run.random.choice([1, run.onset])
    run.freeze(ACCURACY) if run.onset > 1 else flat(run)
    value = run.random.choice([0, 0.1, 1])
    for name in "mean", "min", "max":
        run.from_onset(f"critic/score/{name}", value)
    run.from_onset(EQUAL, 1)


@fault("rl", "entropy_collapse")
def entropy_collapse(run):
    run.freeze(SCORE, ACCURACY)
    run.bend(ENTROPY, run.levels[ENTROPY][0] * run.between(0.005, 0.08, log=True), run.ramp())


@fault("rl", "entropy_explosion")
def gibberish(run):
    run.bend(ENTROPY, run.between(4, 11), run.ramp())


@fault("rl", "held_out_worse")
def reward_hacking(run):
    run.validates, ramp = True, run.ramp()
    run.bend(SCORE, run.between(0.9, 0.97), ramp)
    run.bend(ACCURACY, run.at_onset(ACCURACY) * run.between(0, 0.5), ramp)


@fault("rl", "held_out_flat")
def memorised_prompts(run):
    run.validates = True
    run.levels[SCORE] = run.learning(run.levels[SCORE][0], run.between(0.8, 0.95))
    run.levels[ACCURACY] = run.constant(run.levels[ACCURACY][0])


@fault("sft dpo", "held_out_worse")
def overfitting(run):
    run.validates = True
    run.bend("val/loss", run.at_onset("val/loss") * run.between(1.25, 3), run.ramp(1))


@fault("rl", "cut_off")
def repetition(run):
    ramp = run.ramp()
    run.bend("response/truncated_ratio", run.between(0.45, 1), ramp)
    run.bend(LENGTH, 3 * run.at_onset(LENGTH), ramp)


@fault("rl", "length_collapse")
def empty_answers(run):
    run.freeze(ACCURACY)
    run.bend(LENGTH, run.at_onset(LENGTH) * run.between(0.01, 0.15), run.ramp())


@fault("rl", "kl_runaway")
def kl_runaway(run):
    run.bend("actor/kl_loss", run.between(1.5, 50, log=True), run.ramp())


@fault("rl", "engines_drift")
def engines_drift(run):
    run.bend("rollout/logprob_diff_mean", run.between(0.06, 0.25), run.ramp())


@fault("rl", "failing_reward")
def judge_down(run):
    failed = RESPONSES * run.between(0.2, 1)
    run.from_onset("reward/left_out", failed)
    run.from_onset(run.random.choice(["reward/errors", "reward/timeouts"]).item(), failed)


@fault("rl", "slow_reward")
def slow_judge(run):
    wait = run.levels["timing_s/step"][0] * run.between(1, 6)
    ramp = run.random.choice([run.constant(1), run.ramp()])
    run.bend("timing_s/reward", wait, ramp)
    run.levels["timing_s/step"] += wait * ramp


@fault("rl", "failing_tools")
def crashing_tools(run):
    run.levels["agent/tool_calls"] = run.constant(2 * RESPONSES)
    name = f"agent/tool_{run.random.choice(['errors', 'timeouts', 'crashes'])}"
    run.from_onset(name, 2 * RESPONSES * run.between(0.35, 0.9))


@fault("rl", "no_updates")
def schedule_ends(run):
    run.freeze(SCORE, ACCURACY, ENTROPY)
    run.from_onset("actor/lr", 0)


def healthy(count, seed=0):
    methods = "rl", "rl", "sft", "dpo"
    return (MadeUp(methods[index % 4], [seed, index]) for index in range(count))


def broken(count_of_each, seed=0):
    """Yield each fault's name, the kind of finding that it should get, and a run that has it."""
    for number, (name, (methods, kind, apply)) in enumerate(FAULTS.items()):
        for index in range(count_of_each):
            run = MadeUp(methods[index % len(methods)], [seed, number + 1, index, 1])
            apply(run)
            yield name, kind, run
