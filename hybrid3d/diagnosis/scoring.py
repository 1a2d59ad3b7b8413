"""Checks that the reward scores the responses, and tells them apart."""

import numpy as np

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.diagnosis import remedies
from hybrid3d.diagnosis.curve import Curve, Stretch
from hybrid3d.diagnosis.finding import CannotTell, Finding
from hybrid3d.diagnosis.history import History, is_accuracy

EQUAL = "reward/zero_variance_groups"


def _equal_shares(history: History, reward: Curve) -> Curve:
    """Return each step's share of groups with equal scores, which is 1 if the whole step has."""
    lowest = history.beside(reward, "critic/score/min", missing=-np.inf)
    all_equal = lowest == history.beside(reward, "critic/score/max", missing=np.inf)
    return Curve(reward.steps, np.maximum(history.beside(reward, EQUAL), all_equal))


def no_signal(history: History) -> Finding | None:
    if not history.config.uses_rewards:
        raise CannotTell("the run learns from no reward")
    reward = history.reward()
    equal = _equal_shares(history, reward)
    if (equal.values == 1).all():
        found = equal.stretch(equal.values == 1, least=1)
    else:
        found = equal.stretch(equal.values >= 0.9, least=5 if equal.recent < 0.9 else 3)
    if not found:
        return None
    level = float(np.median(reward.between(found.first, found.last).values))
    best = history.beside(reward, "critic/score/max", missing=-np.inf).max()
    at_the_top = level >= best - 0.1 * abs(best - reward.values.min())
    if at_the_top and _was_learned(history, reward, found):
        return None
    if not found.ongoing and found.first == reward.steps[0]:  # A hard task has got going.
        return None
    evidence = (
        f"In {found.level:.0%} of the groups all responses scored the same {found.when}, with a "
        f"mean of {level:.3g}, so there was nothing to learn from."
    )
    advice, overrides = _against_equal_scores(history, reward, found)
    title = "There is no signal in the groups"
    return Finding("no_signal", title, evidence, advice, overrides, found.first, EQUAL)


def _was_learned(history: History, reward: Curve, equal: Stretch) -> bool:
    """Tell whether the best score was reached step by step, and no held-out accuracy denies it."""
    before = reward.between(0, equal.first - 1)
    if not len(before):
        return False
    top = reward.between(equal.first).early
    gain = top - min(before.early, before.values[0])
    jumped = len(before) > 5 and top - before.values[-2] > max(8 * before.noise, 0.4 * gain)
    accuracies = [curve for name, curve in history.held_out.items() if is_accuracy(name)]
    latest = [curve.values[-1] for curve in accuracies if curve.steps[-1] >= equal.first]
    if latest and max(latest) >= 0.9:
        return gain > 0
    return gain > 0 and not jumped and max(latest, default=1) >= 0.3


def _against_equal_scores(
    history: History, reward: Curve, equal: Stretch
) -> tuple[str, remedies.Overrides]:
    """Give advice by whether the groups ever differed. Filtering them would leave nothing."""
    try_it = "Try the reward on a right and on a wrong answer, with `hybrid3d check --response`."
    if equal.first > reward.steps[0] + 2:
        start, overrides = remedies.go_back_with_lower_rate(history, equal.first)
        advice = (
            f"{try_it} If it works, the model has settled on one kind of response, which the "
            f"samples show. {start}."
        )
        return advice, overrides
    advice = (
        f"{try_it} If it works, the task is too hard or too easy for this model: change the "
        "prompts, give partial credit, or fine-tune first. Larger groups find more rare answers."
    )
    return advice, (f"{ROLLOUT}.n={max(8, 2 * history.config.rollout.n)}",)


def failing_reward(history: History) -> Finding | None:
    left_out = history.curve("reward/left_out")
    causes = "reward/errors", "reward/timeouts", "agent/failed_episodes"
    counts = {name: history.beside(left_out, name) for name in causes}
    failed = np.maximum(left_out.values, sum(counts.values()))
    shares = Curve(left_out.steps, np.minimum(1, failed / history.responses_per_step))
    found = shares.stretch(shares.values >= 0.1) or shares.stretch(shares.values >= 0.5, least=1)
    if not found:
        return None
    during = (found.first <= shares.steps) & (shares.steps <= found.last)
    cause = max(counts, key=lambda name: counts[name][during].sum())
    if counts[cause][during].sum() < 0.3 * failed[during].sum():
        cause = "reward/left_out"
    what, advice, overrides = _against_failures(history, cause, found.level)
    evidence = f"For {found.level:.0%} of the responses {what} {found.when}."
    advice += " The run's log names their rows."
    title = "Responses get no score"
    return Finding("failing_reward", title, evidence, advice, overrides, found.first, cause)


def _more_time(history: History) -> str:
    return f"reward.timeout={3 * (history.config.reward.timeout or 100):g}"


def _more_retries(history: History) -> str:
    return f"reward.retries={min(1000, max(5, 2 * history.config.reward.retries))}"


def _against_failures(
    history: History, cause: str, share: float
) -> tuple[str, str, remedies.Overrides]:
    """Return what has happened, what to do about it, and the overrides for that."""
    reward, agent = history.config.reward, history.config.rollout.agent
    is_down = "Its judge seems to be down: bring that back. Let the run save and stop next time."
    if cause == "reward/timeouts":
        what = f"the reward took over {reward.timeout:g} s"
        if share >= 0.8:
            return what, is_down, ("reward.on_timeout=stop",)
        return what, "Give it more time.", (_more_time(history),)
    if cause == "reward/errors":
        what = "the reward failed in every attempt"
        if share >= 0.8:
            return what, is_down, ("reward.on_error=stop",)
        return what, "If its judge is overloaded, try for longer.", (_more_retries(history),)
    if cause == "agent/failed_episodes":
        advice = "Let the run save and stop at the first failure, and fix the error that it shows."
        overrides = () if agent.on_failure == "stop" else (f"{ROLLOUT}.agent.on_failure=stop",)
        return "the agent raised or timed out", advice, overrides
    advice = (
        "If the reward returns that when its judge is down, bring the judge back, and let the "
        "reward raise instead. It is then tried again, and the run saves and stops if that fails."
    )
    return "the reward gave NaN or infinity", advice, ("reward.on_error=stop",)


def held_out_unscored(history: History) -> Finding | None:
    if not any(name.startswith("val-") for name in history.names):
        raise CannotTell("the run has not validated")
    if not (counts := history.unscored):
        return None
    step = max(counts, key=counts.__getitem__)
    evidence = (
        f"As many as {counts[step]} had none, at step {step}. They count as wrong, so the held-out "
        "score is too low there."
    )
    advice = "The run's log names their rows. Give a slow or failing judge more time and attempts."
    overrides = (
        _more_time(history),
        _more_retries(history),
    )
    title = "Held-out responses get no score"
    return Finding("held_out_unscored", title, evidence, advice, overrides, step)
