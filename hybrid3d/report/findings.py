"""Says in plain words what looks wrong in a run's metrics, and which key to try."""

from collections.abc import Callable

from hybrid3d.config.keys import ACTOR, ROLLOUT
from hybrid3d.monitor.validation import count_unscored
from hybrid3d.report.run import Run
from hybrid3d.runs.folder import held_out_score

SCORE = "critic/score/mean"
TREND_STEPS = 12  # Fewer steps are too noisy to show a trend.


def _best_score(run: Run) -> float:
    return max(run.series("critic/score/max").values(), default=0)


def _has_learned(run: Run, share: float = 0.5) -> bool:
    """Tell whether the reward has gone this share of the way to the best of any response."""
    first, best = run.at_first(SCORE), _best_score(run)
    return run.lately(SCORE) - first > share * (best - first) + 1e-6


def _is_still_rising(run: Run) -> bool:
    """Tell whether the reward has risen from each stretch of steps to the next, and by much."""
    means, best = run.means(SCORE), _best_score(run)
    recent = means[-3:]
    steady = len(recent) == 3 and recent[0] < recent[1] < recent[2]
    return steady and recent[2] - means[0] > 0.1 * (best - means[0])


def _not_finite(run: Run) -> str | None:
    names = "actor/grad_norm", "critic/grad_norm", "train/grad_norm"
    if (share := max(map(run.share_not_finite, names))) < 0.25:
        return None
    return (
        f"Updates are being skipped: in {share:.0%} of the last steps the gradient was not finite. "
        f"Go back to an earlier checkpoint, and lower optim.lr from {run.config.actor.optim.lr:g}."
    )


def _getting_worse(run: Run) -> str | None:
    if len(run.rows) < TREND_STEPS:
        return None
    scores, losses = run.means(SCORE), run.means("train/loss")
    spread = _best_score(run) - min(run.series("critic/score/min").values(), default=0)
    if scores and max(scores) - scores[-1] > 0.25 * spread > 0:
        change = f"the reward fell from {max(scores):.2g} to {scores[-1]:.2g}"
    elif losses and losses[-1] > 1.5 * min(losses) + 0.1:
        change = f"the loss rose from {min(losses):.2g} to {losses[-1]:.2g}"
    else:
        return None
    return (
        f"The model is getting worse: {change}. Go back to an earlier checkpoint, and lower "
        f"optim.lr from {run.config.actor.optim.lr:g}."
    )


def _held_out_flat(run: Run) -> str | None:
    scores = [score for row in run.rows if (score := held_out_score(row)) is not None]
    if len(scores) < 4 or not max(scores) == scores[0] < 0.9 or not _has_learned(run, 0.25):
        return None
    return (
        f"The held-out score has not risen from {scores[0]:.2g}, though the reward went from "
        f"{run.at_first(SCORE):.2g} to {run.lately(SCORE):.2g}. Read the best late responses: the "
        "reward may pay for something that is not a right answer. If they are right, there may be "
        "too few prompts in data.train_files."
    )


def _no_signal(run: Run) -> str | None:
    equal = run.lately("reward/zero_variance_groups")
    if run.config.rollout.n == 1:
        equal = float(run.lately("critic/score/max") == run.lately("critic/score/min"))
    if not equal >= 0.9 or not run.config.uses_rewards or _has_learned(run):
        return None
    return (
        f"There is no signal in the groups: in {equal:.0%} of them all responses score the same, "
        "so there is nothing to learn from. Read some samples, and try the reward with "
        f"`hybrid3d check`. If the task is too hard or too easy, raise {ROLLOUT}.n or set "
        "algorithm.filter_groups.enable=true."
    )


def _cut_off(run: Run) -> str | None:
    share = run.lately("response/truncated_ratio")
    if not share >= 0.4 or run.config.rollout.ignore_eos:
        return None
    limits = f"data.max_response_length from {run.config.data.max_response_length}"
    if run.config.model_len_cuts_responses:
        limits += f" and {ROLLOUT}.max_model_len from {run.config.rollout.max_model_len}"
    return (
        f"Responses are cut off: {share:.0%} reach their limit, and are scored unfinished. Raise "
        f"{limits}, or turn the model's thinking off."
    )


def _entropy_collapse(run: Run) -> str | None:
    first, now = run.at_first("actor/entropy"), run.lately("actor/entropy")
    if not now < 0.2 * first or _has_learned(run, 0.9 if now < 0.02 * first else 0.5):
        return None
    if now >= 0.02 * first and _is_still_rising(run):
        return None
    return (
        f"Entropy is collapsing: it fell from {first:.2g} to {now:.2g} before the task was "
        f"learned, so the model hardly explores. Lower {ACTOR}.optim.lr from "
        f"{run.config.actor.optim.lr:g}, or raise {ACTOR}.clip_ratio_high or "
        f"{ACTOR}.entropy_coeff."
    )


def _drift(run: Run) -> str | None:
    name = "rollout/logprob_diff_mean"
    first, now = run.at_first(name), run.lately(name)
    if not (now > max(0.02, 3 * first) or (now > 0.1 and not run.config.model.fp8)):
        return None
    return (
        f"The engines are drifting apart: vLLM's log-probs differ from the trainer's by {now:.2g} "
        f"on average, after {first:.2g} at first. Set "
        "algorithm.rollout_correction.rollout_is=token, and for a model with experts "
        f"{ACTOR}.router_replay.mode=R3."
    )


def _long_tail(run: Run) -> str | None:
    share = run.lately("rollout/tail_share")
    longest, mean = run.lately("response_length/max"), run.lately("response_length/mean")
    if not (share >= 0.3 and longest > 3 * mean) or run.config.partial_rollouts:
        return None
    return (
        f"Generation has a long tail: it spends {share:.0%} of its time on the last 5% of the "
        f"responses, which reach {longest:.0f} tokens where the mean is {mean:.0f}. Set "
        "trainer.v1.trainer_mode=colocate_async, so that they go on in the next step."
    )


def _left_out(run: Run) -> str | None:
    responses = run.config.data.train_batch_size * run.config.rollout.n
    if not (share := run.lately("reward/left_out") / responses) >= 0.1:
        return None
    return (
        f"Responses are left out: {share:.0%} have no finite score, and are not trained on. The "
        "run's log names their rows. If the reward or an agent is slow, raise reward.timeout or "
        f"{ROLLOUT}.agent.timeout; if a judge is failing, raise reward.retries."
    )


def _held_out_unscored(run: Run) -> str | None:
    counts = {row["step"]: count for row in run.rows if (count := count_unscored(row))}
    if not counts:
        return None
    step = max(counts, key=counts.__getitem__)
    return (
        f"Held-out responses have no score: as many as {counts[step]}, at step {step}. They count "
        "as wrong, so the held-out score is too low there. The run's log names their rows. If a "
        "judge is failing or slow, raise reward.retries or reward.timeout."
    )


def _failing_tools(run: Run) -> str | None:
    faults = sum(run.lately(f"agent/tool_{kind}") for kind in ("errors", "timeouts", "crashes"))
    if not faults > 0.25 * (calls := run.lately("agent/tool_calls")):
        return None
    return (
        f"Tools are failing: {faults:.0f} of a step's {calls:.0f} calls raise, time out or crash. "
        f"Read their replies in the samples, or raise {ROLLOUT}.multi_turn.tool_timeout."
    )


# A metric that a run lacks is NaN, with which no comparison holds.
RULES: list[Callable[[Run], str | None]] = [
    _not_finite,
    _entropy_collapse,
    _getting_worse,
    _held_out_flat,
    _cut_off,
    _no_signal,
    _drift,
    _left_out,
    _held_out_unscored,
    _failing_tools,
    _long_tail,
]


def findings(run: Run) -> list[str]:
    return [text for rule in RULES if (text := rule(run))]


def without_findings(run: Run) -> str:
    """Return what the report says of a run in which no rule has found anything."""
    if (steps := run.rows[-1]["step"]) < TREND_STEPS:
        return f"Nothing looks wrong so far, but step {steps} is too early to show a trend."
    return "Nothing looks wrong."
