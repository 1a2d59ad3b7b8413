"""Checks the responses' lengths, and their calls of tools."""

import numpy as np

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.diagnosis import remedies
from hybrid3d.diagnosis.curve import Curve
from hybrid3d.diagnosis.finding import CannotTell, Finding
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.learning import FALL_STEPS, held_out_measures, improves_since
from hybrid3d.diagnosis.trends import best_level, has_risen

LENGTH, CUT, CALLS = "response_length/mean", "response/truncated_ratio", "agent/tool_calls"
PATIENCE = 12  # A model that is cut off only at times gets this many steps to learn to finish.


def _length_penalty(history: History) -> remedies.Overrides:
    """Return the overrides that penalise responses near the limit."""
    config, section = history.config, "reward.reward_kwargs.overlong_buffer_cfg"
    if not config.uses_rewards or config.reward.reward_kwargs.overlong_buffer_cfg.enable:
        return ()
    return f"{section}.enable=true", f"{section}.len={max(1, config.data.max_response_length // 4)}"


def _more_room(history: History) -> remedies.Overrides:
    """Return the overrides that double the limit of a response."""
    config = history.config
    doubled = 2 * config.data.max_response_length
    overrides = [f"data.max_response_length={doubled}"]
    if "max_model_len" in config.rollout.model_fields_set:
        overrides.append(f"{ROLLOUT}.max_model_len={config.data.max_prompt_length + doubled}")
    return tuple(overrides)


def cut_off(history: History) -> Finding | None:
    if history.config.rollout.ignore_eos:
        raise CannotTell("with ignore_eos, every response runs to its limit")
    curve = history.curve(CUT)
    is_young = curve.steps[-1] < min(PATIENCE, history.total_steps or PATIENCE)
    limit = 0.75 if is_young else min(0.4, max(0.2, 4 * curve.early))
    if curve.recent < limit:
        return None
    step = curve.since(limit)
    evidence = f"{curve.recent:.0%} reach their limit from step {step} on"
    if curve.recent > 2 * curve.early:
        evidence += f", after {curve.early:.0%} at first."
        start, overrides = remedies.go_back(history, step)
        advice = (
            "If late responses reason for longer, raise data.max_response_length. More often they "
            f"repeat themselves. {start}, with a penalty near the limit and a lower learning rate."
        )
        overrides += (*_length_penalty(history), remedies.lower_rate(history, step))
    else:
        evidence += ", and are scored unfinished."
        advice, overrides = "Raise the limit, or turn thinking off.", _more_room(history)
    return Finding("cut_off", "Responses are cut off", evidence, advice, overrides, step, CUT)


def _held_out_rises_since(history: History, step: int) -> bool:
    """Tell whether the held-out score has risen since the last validation before a step."""
    for measure in held_out_measures(history)[:1]:
        curve = measure.curve
        part = curve.between(max(curve.steps[curve.steps < step], default=0))
        return len(part) > 1 and has_risen(Curve(part.steps, part.values, curve.noise), errors=3)
    return False


def length_collapse(history: History) -> Finding | None:
    curve = history.curve(LENGTH, FALL_STEPS)
    usual = best_level(curve)
    if curve.recent > 0.25 * usual or usual < 40:
        return None
    step = (-curve).since(-0.5 * usual)
    if _held_out_rises_since(history, step):
        return None
    evidence = f"They fell from {usual:.0f} tokens to {curve.recent:.0f}, from step {step} on."
    start, overrides = remedies.go_back_with_stronger_kl(history, step)
    advice = (
        "Read late responses: the reward may pay for an empty or a guessed answer, or a length "
        f"penalty may outweigh it. {start}."
    )
    title = "Responses have become very short"
    return Finding("length_collapse", title, evidence, advice, overrides, step, LENGTH)


def length_explosion(history: History) -> Finding | None:
    curve = history.curve(LENGTH, FALL_STEPS)
    usual = float(np.median(curve.values[: max(3, len(curve) // 3)]))
    if curve.recent < max(2 * usual, usual + 40):
        return None
    step = curve.since(1.25 * usual)
    if improves_since(history, step) or _held_out_rises_since(history, step):
        return None
    evidence = (
        f"They grew from {usual:.0f} tokens to {curve.recent:.0f} from step {step} on, and the "
        "score did not rise with them."
    )
    start, overrides = remedies.go_back(history, step)
    advice = (
        f"Read late responses, which may repeat themselves. {start}, with a penalty near the limit "
        "and a lower learning rate."
    )
    overrides += (*_length_penalty(history), remedies.lower_rate(history, step))
    title = "Responses grow longer for nothing"
    return Finding("length_explosion", title, evidence, advice, overrides, step, LENGTH)


def _calls(history: History, least: int = 1) -> Curve:
    if CALLS not in history.names:
        raise CannotTell("the run has no tools")
    return history.curve(CALLS, least)


def failing_tools(history: History) -> Finding | None:
    calls = _calls(history)
    verbs = {"errors": "raised", "timeouts": "timed out", "crashes": "crashed"}
    counts = {kind: history.beside(calls, f"agent/tool_{kind}") for kind in verbs}
    shares = Curve(calls.steps, sum(counts.values()) / np.maximum(calls.values, 1))
    enough = calls.values >= 8
    found = shares.stretch(enough & (shares.values > 0.25))
    found = found or shares.stretch(enough & (shares.values > 0.8), least=1)
    if not found or (found.first == calls.steps[0] and shares.recent < 0.25):  # It has learned.
        return None
    during = (found.first <= calls.steps) & (calls.steps <= found.last)
    kind = max(counts, key=lambda name: counts[name][during].sum())
    evidence = f"{found.level:.0%} of the calls failed {found.when}; most {verbs[kind]}."
    multi_turn = history.config.rollout.multi_turn
    if kind == "timeouts":
        advice = "Give them more time, unless they hang."
        override = f"tool_timeout={3 * (multi_turn.tool_timeout or 100):g}"
    else:
        advice = "Their replies in the samples say why. If the tool is overloaded, call it less."
        override = f"max_concurrent_calls={max(1, multi_turn.max_concurrent_calls // 4)}"
    overrides = (f"{ROLLOUT}.multi_turn.{override}",) if multi_turn.has_tools else ()
    title = "Tools are failing"
    metric = f"agent/tool_{kind}"
    return Finding("failing_tools", title, evidence, advice, overrides, found.first, metric)


def abandoned_tools(history: History) -> Finding | None:
    calls = _calls(history, FALL_STEPS)
    usual = best_level(calls)
    if calls.recent > 0.1 * usual or usual < 0.2 * history.responses_per_step:
        return None
    step = (-calls).since(-0.5 * usual)
    evidence = f"A step had {usual:.0f} calls, and has {calls.recent:.0f} from step {step} on."
    start, overrides = remedies.go_back_with_stronger_kl(history, step)
    advice = (
        "The reward may pay as much for a guess, or calls may no longer be readable, which "
        f"agent/broken_calls counts. {start}."
    )
    title = "The model has stopped calling its tools"
    return Finding("abandoned_tools", title, evidence, advice, overrides, step, CALLS)
