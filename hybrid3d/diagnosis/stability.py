"""Checks the updates: their gradients, their size, and what they do to the policy's entropy."""

import numpy as np

from hybrid3d.config.keys import ACTOR
from hybrid3d.diagnosis import remedies
from hybrid3d.diagnosis.curve import Curve
from hybrid3d.diagnosis.finding import CannotTell, Finding
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.learning import (
    FALL_STEPS,
    TREND_STEPS,
    improves_since,
    is_solved,
    training_measure,
)
from hybrid3d.diagnosis.trends import best_level, has_risen

MUST_BE_FINITE = [
    "train/loss",
    "actor/pg_loss",
    "actor/kl_loss",
    "distillation/loss",
    "critic/vf_loss",
    "train/grad_norm",
    "actor/grad_norm",
    "critic/grad_norm",
    "val/loss",
    "actor/entropy",
    "critic/score/mean",
]
ENTROPY = "actor/entropy"


def not_finite(history: History) -> Finding | None:
    logged = [name for name in MUST_BE_FINITE if name in history.names]
    if not logged:
        raise CannotTell("no loss was logged")
    bad_steps = {name: steps for name in logged if (steps := _steps_with_nan(history, name))}
    if not bad_steps:
        return None
    name = min(bad_steps, key=lambda each: bad_steps[each][0])  # Later ones are its effects.
    steps = bad_steps[name]
    ongoing = steps[-1] == max(history.column(name))
    evidence = f"{name} was NaN or infinite at step {steps[0]}"
    if len(steps) > 1:
        evidence += f", and in {len(steps) - 1} more"
    if ongoing:
        evidence += ", the latest among them" if len(steps) > 1 else ", the latest"
    advice, overrides = remedies.go_back_with_lower_rate(history, steps[0])
    if list(bad_steps) == ["val/loss"] and steps[0] == min(history.column(name)):
        advice = "No training step had that, so look for a fault in the held-out rows"
        overrides = ()
    elif not ongoing and all(len(each) < 3 for each in bad_steps.values()):
        advice = "Such an update is skipped. If there are more, go on with a lower learning rate"
        overrides = (remedies.lower_rate(history, steps[0]),)
    title = "The loss or its gradient is NaN"
    return Finding("not_finite", title, f"{evidence}.", f"{advice}.", overrides, steps[0], name)


def _steps_with_nan(history: History, name: str) -> list[int]:
    return [step for step, value in history.column(name).items() if value is None]


def _gradients(history: History, least: int) -> tuple[str, Curve]:
    name = "train/grad_norm" if history.is_supervised else "actor/grad_norm"
    return name, history.curve(name, least)


def _usual_before(values: np.ndarray) -> np.ndarray:
    """Return for each value the median of those before it, to within the last eighth."""
    usual, count = np.full(len(values), np.inf), 3
    while count < len(values):
        usual[count:] = np.median(values[:count])
        count += 1 + count // 8
    return usual


def exploding_gradients(history: History) -> Finding | None:
    name, curve = _gradients(history, FALL_STEPS)
    curve = Curve(curve.steps[curve.values > 0], curve.values[curve.values > 0])
    if len(curve) < FALL_STEPS:
        return None
    usual = np.maximum(_usual_before(curve.values), curve.early)
    ratios = curve.values / usual
    found = curve.stretch(ratios > 5) or curve.stretch(ratios > 100, least=1)
    if (spikes := ratios > 20).sum() >= max(3, len(curve) / 100):
        found = found or curve.stretch(spikes, least=1)
    if not found:
        return None
    before = usual[np.searchsorted(curve.steps, found.first)]
    evidence = f"The gradient norm was {found.level:.3g} {found.when}, after {before:.3g} before."
    advice, overrides = remedies.go_back_with_lower_rate(history, found.first)
    title = "Gradients are exploding" if found.ongoing else "Gradients have spiked"
    return Finding("gradients", title, evidence, f"{advice}.", overrides, found.first, name)


def no_updates(history: History) -> Finding | None:
    name, gradients = _gradients(history, FALL_STEPS)
    rate_name = name.replace("grad_norm", "lr")
    title = "The weights no longer change"
    rates = history.find(rate_name)
    if rates and (found := rates.stretch(rates.values == 0)) and found.ongoing:
        rate = history.config.actor.optim.lr or remedies.usual_rate(history)
        constant = f"{remedies.optimizer_key(history)}.lr_decay_style=constant"
        overrides: remedies.Overrides = remedies.rate(history, rate), constant
        evidence = f"The learning rate is 0 {found.when}."
        advice = "Its schedule has ended before the run."
        if history.config.actor.optim.lr == 0:
            advice = "The config sets it to 0."
        return Finding("no_updates", title, evidence, advice, overrides, found.first, rate_name)
    has_signal = history.beside(gradients, "reward/zero_variance_groups") < 0.9
    found = gradients.stretch((gradients.values == 0) & has_signal, least=5)
    if not found or not found.ongoing:
        return None
    start, overrides = remedies.go_back(history, found.first)
    advice = f"No token has a loss: see what a mask, a filter or a custom loss leaves. {start}."
    evidence = f"The gradient norm is 0 {found.when}."
    return Finding("no_updates", title, evidence, advice, overrides, found.first, name)


def swings(history: History) -> Finding | None:
    measure = training_measure(history, 2 * TREND_STEPS)
    curve, third = measure.curve, len(measure.curve) // 3
    first, last = curve.between(0, curve.steps[third]), curve.between(curve.steps[-third])
    gain = best_level(curve) - curve.early
    if last.noise <= max(3 * first.noise, 0.25 * gain, 1e-9):
        return None
    changes = Curve(curve.steps[1:], np.abs(np.diff(curve.values)))
    step = changes.since(2 * first.noise)
    evidence = (
        f"The noise of the {measure.words} grew from {first.noise:.2g} to {last.noise:.2g}, from "
        f"step {step} on."
    )
    advice, overrides = remedies.go_back_with_lower_rate(history, step)
    advice += ". If the rows are sorted by source or difficulty, shuffle them instead."
    title = "Training swings up and down"
    return Finding("swings", title, evidence, advice, overrides, step, measure.metric)


def entropy_collapse(history: History) -> Finding | None:
    curve = history.curve(ENTROPY, FALL_STEPS)
    share = curve.recent / curve.early if curve.early > 0 else 1
    if share > 0.2 or is_solved(history) or not history.config.uses_rewards:
        return None
    step = (-curve).since(-0.2 * curve.early)
    if share > 0.04 and improves_since(history, step if share < 0.12 else 0):
        return None
    evidence = (
        f"Entropy fell from {curve.early:.2g} to {curve.recent:.2g}, most of the way by step "
        f"{step}. The task is not solved, and the model hardly explores any more."
    )
    bonus = f"{ACTOR}.entropy_coeff={max(0.001, 2 * history.config.actor.entropy_coeff):.2g}"
    advice, overrides = remedies.go_back_with_lower_rate(history, step, (bonus,))
    advice += " and a bonus for entropy."
    title = "Entropy has collapsed"
    return Finding("entropy_collapse", title, evidence, advice, overrides, step, ENTROPY)


def entropy_explosion(history: History) -> Finding | None:
    curve = history.curve(ENTROPY, FALL_STEPS)
    usual = np.maximum(_usual_before(curve.values), 0.6 * curve.early)
    has_jumped = curve.values > np.maximum(2.5 * usual, usual + 0.3)
    has_crept_up = curve.values > max(3 * curve.early, 1.0)
    if not (found := curve.stretch(has_jumped | has_crept_up)):
        return None
    before = min(usual[np.searchsorted(curve.steps, found.first)], curve.early)
    peak = curve.between(found.first, found.last).values.max()
    evidence = f"Entropy rose from {before:.2g} to as much as {peak:.2g} {found.when}."
    advice, overrides = remedies.go_back_with_lower_rate(history, found.first)
    if history.config.uses_rewards and history.config.actor.entropy_coeff > 0:
        advice += " and no bonus for entropy"
        overrides += (f"{ACTOR}.entropy_coeff=0",)
    advice = f"Read late responses, which may be gibberish. {advice}."
    title = "Entropy has exploded"
    return Finding("entropy_explosion", title, evidence, advice, overrides, found.first, ENTROPY)


def kl_runaway(history: History) -> Finding | None:
    in_reward = history.config.algorithm.use_kl_in_reward and "actor/kl_loss" not in history.names
    name = "actor/reward_kl_penalty" if in_reward else "actor/kl_loss"
    if name not in history.names:
        raise CannotTell("the run has no KL term")
    curve = history.curve(name, FALL_STEPS)
    usual = _usual_before(curve.values)
    usual[: min(20, len(curve) // 2)] = np.inf  # It starts at 0, so it multiplies at first.
    if not (found := curve.stretch(curve.values > np.clip(10 * usual, 0.2, 1.0))):
        return None
    peak = curve.between(found.first, found.last).values.max()
    evidence = f"The KL from the reference grew to {peak:.2g} per token {found.when}."
    advice, overrides = remedies.go_back_with_lower_rate(
        history, found.first, remedies.stronger_kl(history)
    )
    advice += " and more weight on the KL."
    title = "The policy is running away from its reference"
    return Finding("kl_runaway", title, evidence, advice, overrides, found.first, name)


def large_updates(history: History) -> Finding | None:
    name = "actor/pg_clipfrac"
    curve = history.curve(name, 3)
    moved = np.abs(history.beside(curve, "actor/ppo_kl"))
    by_sequence = history.config.policy_loss in ("gspo", "geo_mean")  # These clip much by design.
    found = curve.stretch((moved > 0.1) | (curve.values > (0.6 if by_sequence else 0.2)))
    if not found:
        return None
    within = np.median(moved[(curve.steps >= found.first) & (curve.steps <= found.last)])
    evidence = (
        f"{found.level:.0%} of the tokens were clipped {found.when}, and the policy moved by a KL "
        f"of {within:.2g} within a step."
    )
    advice, overrides = remedies.go_back_with_lower_rate(history, found.first)
    title = "Updates are too large"
    return Finding("large_updates", title, evidence, f"{advice}.", overrides, found.first, name)


def engines_drift(history: History) -> Finding | None:
    name, config = "rollout/logprob_diff_mean", history.config
    curve = history.curve(name, 3)
    limit = max(0.02, 3 * curve.early)
    if not (config.model.fp8 or config.rollout.fp8_cache):
        limit = min(limit, 0.1)
    if curve.recent <= limit:
        return None
    step = curve.since(limit)
    evidence = (
        f"vLLM's log-probs differ from the trainer's by {curve.recent:.2g} on average from step "
        f"{step} on, after {curve.early:.2g} at first."
    )
    advice = "Correct for the gap by importance sampling."
    overrides: remedies.Overrides = ("algorithm.rollout_correction.rollout_is=token",)
    correction = config.algorithm.rollout_correction
    if correction.rollout_is or correction.bypass_mode:
        advice, overrides = remedies.go_back_with_lower_rate(history, step)
        advice += "."
    advice += f" For a model with experts, also set {ACTOR}.router_replay.mode=R3."
    title = "The engines are drifting apart"
    return Finding("engines_drift", title, evidence, advice, overrides, step, name)


def weak_critic(history: History) -> Finding | None:
    name = "critic/vf_explained_var"
    if name not in history.names:
        raise CannotTell("the run has no critic")
    curve = history.curve(name, 30)
    if curve.recent > -0.1 or has_risen(curve.between(curve.steps[len(curve) // 2])):
        return None
    step = (-curve).since(0)
    evidence = (
        f"Its values explain {curve.recent:.2g} of the returns' variance from step {step} on, "
        "where a constant would explain 0."
    )
    rate = history.config.critic.optim.lr
    advice = "The advantages are mostly the critic's noise, so change its learning rate."
    once_learned = curve.values.max() > 0.1
    overrides = (f"critic.optim.lr={rate / 3 if once_learned else rate * 3:.2g}",)
    title = "The critic does not predict the returns"
    return Finding("weak_critic", title, evidence, advice, overrides, step, name)
