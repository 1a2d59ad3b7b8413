"""Checks whether a run improves, on its training rows and on the held-out ones."""

from collections.abc import Iterator
from contextlib import suppress
from math import exp
from typing import NamedTuple

import numpy as np

from hybrid3d.diagnosis import remedies
from hybrid3d.diagnosis.curve import Curve
from hybrid3d.diagnosis.finding import CannotTell, Finding
from hybrid3d.diagnosis.history import LOSS_NOISE, SCORE, History, is_accuracy
from hybrid3d.diagnosis.trends import Fall, best_level, find_fall, has_risen
from hybrid3d.runs.folder import checkpoints

FALL_STEPS, TREND_STEPS = 6, 15  # Fewer steps show too little of their own noise.


class Measure(NamedTuple):
    """A figure that training should improve. On its curve, higher is better."""

    metric: str
    words: str
    curve: Curve
    is_loss: bool = False

    @property
    def is_held_out(self) -> bool:
        return self.metric.startswith("val")

    def shown(self, value: float) -> str:
        return f"{-value if self.is_loss else value:.3g}"

    def fall(self) -> Fall | None:
        """Return a fall that is beyond the noise, and gives up a fair part of what was gained."""
        if self.is_loss:
            return self._rise_of_loss()
        gain = best_level(self.curve) - min(self.curve.early, self.curve.values[0])
        return find_fall(self.curve, 0.2 * gain, of_batches=not self.is_held_out)

    def _rise_of_loss(self) -> Fall | None:
        """Judge a loss by its logarithm, since its noise grows with it.

        A part of the first loss is added, as the ups and downs of a loss near 0 mean nothing.
        """
        losses = -self.curve.values
        offset = 0.2 * abs(losses[0]) - min(0, losses.min()) + 1e-9
        noise = (LOSS_NOISE, 5 * LOSS_NOISE) if self.is_held_out else (0.0, 0.5)
        logs = Curve(self.curve.steps, -np.log(losses + offset), *noise)
        least = 0.05 if self.is_held_out else 0.15
        if not (fall := find_fall(logs, least, of_batches=not self.is_held_out)):
            return None
        return fall._replace(high=offset - exp(-fall.high), low=offset - exp(-fall.low))

    def evidence(self, fall: Fall) -> str:
        verb = "rose" if self.is_loss else "fell"
        text = f"The {self.words} {verb} from {self.shown(fall.high)} to {self.shown(fall.low)}, "
        text += f"beginning at step {fall.step}."
        if noise := self.curve.between(0, fall.step - 1).noise:
            text += f" Its noise was {noise:.2g}."
        if fall.recovered:
            text += f" It had recovered by step {fall.recovered}."
        return text


def training_measure(history: History, least: int = 1) -> Measure:
    """Return the figure that the run optimises."""
    if history.is_supervised:
        return Measure("train/loss", "training loss", -history.curve("train/loss", least), True)
    if not history.config.uses_rewards:
        name = "distillation/abs_loss"
        return Measure(name, "gap to the teacher", -history.curve(name, least), True)
    return Measure(SCORE, "reward", history.reward(least))


def held_out_measures(history: History) -> list[Measure]:
    """Return the held-out figures, beginning with the mean over the sources if there are many."""
    measures = []
    for name, curve in history.held_out.items():
        source, _, key = name.removeprefix("val-core/").rpartition("/mean@")[0].rpartition("/")
        words = f"held-out {key} of {source}" if source else name.replace("val/", "held-out ")
        measures.append(Measure(name, words, curve, name == "val/loss"))
    curves = [each.curve for each in measures if is_accuracy(each.metric)]
    if len(curves) > 1 and all(np.array_equal(each.steps, curves[0].steps) for each in curves):
        name = next(filter(is_accuracy, history.held_out))
        measures.insert(0, Measure(name, "mean held-out acc", _mean_of(curves)))
    return measures


def _mean_of(curves: list[Curve]) -> Curve:
    """Return the mean of curves with the same steps. At worst they all wander together."""
    mean = np.mean([each.values for each in curves], axis=0)
    least_noise = float(np.linalg.norm([each.least_noise for each in curves])) / len(curves)
    most_noise = float(np.mean([each.most_noise for each in curves]))
    return Curve(curves[0].steps, mean, least_noise, most_noise)


def _training_measures(history: History) -> Iterator[Measure]:
    yield training_measure(history, FALL_STEPS)
    with suppress(CannotTell):
        curve = history.curve("train/accuracy", FALL_STEPS)
        one_pair = 1 / history.config.data.train_batch_size
        yield Measure("train/accuracy", "accuracy", Curve(curve.steps, curve.values, one_pair))


def collapse(history: History) -> Finding | None:
    for measure in _training_measures(history):
        if not (fall := measure.fall()):
            continue
        start, overrides = remedies.go_back(history, fall.step)
        title = "Training has collapsed"
        advice = f"{start}, with a lower learning rate."
        if fall.recovered:
            title = "Training collapsed, and then recovered"
            advice = "It may happen again, so go on with a lower learning rate."
            if good := remedies.last_good_step(history, fall.step):
                advice += f" The last good checkpoint before it is global_step_{good}."
            overrides = ()
        advice += " If the gradient norm stayed calm, suspect the data of those steps"
        advice += "." if history.is_supervised else ", or the reward."
        overrides += (remedies.lower_rate(history, fall.step),)
        evidence = measure.evidence(fall)
        return Finding("collapse", title, evidence, advice, overrides, fall.step, measure.metric)
    return None


def hacked_reward(history: History) -> Finding | None:
    """Find a fall in the share of right answers that the reward's other parts make up for."""
    name = "reward/acc/mean"
    curve = history.curve(name, FALL_STEPS)
    one_response = 1 / history.responses_per_step
    measure = Measure(name, "reward's acc", Curve(curve.steps, curve.values, one_response))
    fall = measure.fall()
    if not fall or fall.recovered or _reward_is_lower_than_at(history, fall.step - 1):
        return None
    start, overrides = remedies.go_back_with_stronger_kl(history, fall.step)
    advice = f"The reward has not fallen with it, so give its other parts less weight. {start}."
    title = "The reward pays for wrong answers"
    evidence = measure.evidence(fall)
    return Finding("hacked_reward", title, evidence, advice, overrides, fall.step, name)


def _steps_to_judge_by(history: History) -> int:
    """Return how many steps a run gets to show a trend. One that is to run for long gets more."""
    trainer, optim = history.config.trainer, history.config.actor.optim
    planned = history.total_steps
    warm_up = max(optim.lr_warmup_steps, int(optim.lr_warmup_steps_ratio * planned))
    idle = trainer.critic_warmup if history.config.critic.enable else 0
    return int(np.clip(planned // 3, TREND_STEPS, 100)) + warm_up // 2 + idle


def not_improving(history: History) -> Finding | None:
    measure = training_measure(history, _steps_to_judge_by(history))
    held_out = held_out_measures(history)[:1]
    if history.config.algorithm.filter_groups.enable:  # The filter holds the reward level.
        if not held_out or len(held_out[0].curve) < 4:
            raise CannotTell("with algorithm.filter_groups, it takes 4 validations")
        measure = held_out[0]
    if has_risen(measure.curve) or any(has_risen(each.curve, errors=3.5) for each in held_out):
        return None
    curve = measure.curve
    third = max(1, len(curve) // 3)
    first, last = curve.values[:third].mean(), curve.values[-third:].mean()
    evidence = (
        f"The {measure.words} was {measure.shown(first)} in the first third of steps "
        f"{curve.steps[0]} to {curve.steps[-1]}, and {measure.shown(last)} in the last; its noise "
        f"is {curve.noise:.2g}."
    )
    advice, overrides = _against_flatness(history)
    title = "The run is not improving"
    return Finding("not_improving", title, evidence, advice, overrides, None, measure.metric)


def _against_flatness(history: History) -> tuple[str, remedies.Overrides]:
    rate, usual = history.config.actor.optim.lr, remedies.usual_rate(history)
    if rate < 5 * usual:
        advice = f"The learning rate of {rate:g} may be too low to show in this many steps."
        return advice, (remedies.rate(history, max(3 * rate, usual)),)
    if rate > 50 * usual:
        advice = f"The learning rate of {rate:g} is far above the usual, so start again lower."
        return advice, (remedies.new_run(history), remedies.rate(history, 10 * usual))
    suspect = "labels" if history.is_supervised else "reward"
    advice = (
        f"Try to learn one batch by heart. If even that fails, look for a fault in the {suspect}."
    )
    one_batch = f"data.train_max_samples={history.config.data.train_batch_size}"
    return advice, (remedies.new_run(history), one_batch, "trainer.total_epochs=30")


def held_out_worse(history: History) -> Finding | None:
    measures = [each for each in held_out_measures(history) if len(each.curve) > 1]
    if not measures:
        raise CannotTell("it takes 2 validations, which need data.val_files and trainer.test_freq")
    for measure in measures:
        if fall := measure.fall():
            return _held_out_finding(history, measure, fall)
    return None


def _reward_is_lower_than_at(history: History, step: int) -> bool:
    if (reward := history.find(SCORE)) is None:
        return False
    return reward.recent < reward.between(0, max(step, reward.steps[0])).recent


def _held_out_finding(history: History, measure: Measure, fall: Fall) -> Finding:
    before = measure.curve.between(0, fall.step - 1)
    best = int(before.steps[before.values.argmax()]) if len(before) else 0
    title = "The held-out score has got worse"
    evidence = measure.evidence(fall)
    overrides: remedies.Overrides
    if history.is_supervised and best == 0:
        advice = "It was best before training. Compare the two sets of rows, or lower the rate."
        overrides = remedies.new_run(history), remedies.lower_rate(history, fall.step)
    elif history.is_supervised:
        title = "The model is overfitting"
        advice = f"It was best at step {best}, so train no longer than that, or on more rows."
        if best in checkpoints(history.folder):
            advice += f" The last good checkpoint is global_step_{best}."
        overrides = remedies.new_run(history), f"trainer.total_training_steps={best}"
    elif _reward_is_lower_than_at(history, best):
        start, overrides = remedies.go_back(history, best + 2)
        advice = f"The reward has fallen too. {start}, with a lower learning rate."
        overrides += (remedies.lower_rate(history, fall.step),)
    else:
        start, overrides = remedies.go_back_with_stronger_kl(history, best + 2)
        advice = (
            "Read the best late responses: the reward may pay for something other than a right "
            f"answer, and then it needs fixing. {start}."
        )
    return Finding("held_out_worse", title, evidence, advice, overrides, fall.step, measure.metric)


def held_out_flat(history: History) -> Finding | None:
    """Find a gain in training, over the run or its later part, that the held-out rows lack."""
    training, measures = training_measure(history, TREND_STEPS), held_out_measures(history)
    if not measures or len(measures[0].curve) < 4:
        raise CannotTell("it takes 4 validations")
    measure = measures[0]
    if measure.fall():  # That is another finding.
        return None
    whole_gain = training.curve.recent - training.curve.early
    validations = measure.curve.steps[: len(measure.curve) - 3]
    for step in np.unique(np.quantile(validations, [0, 0.25, 0.5, 0.75, 1], method="lower")):
        trained, held_out = training.curve.between(step), measure.curve.between(step)
        if len(trained) < 10 or has_risen(held_out, errors=1.0, least=0.5):
            continue
        before = training.curve.between(0, trained.steps[2])
        gain = trained.recent - max(trained.early, best_level(before))
        is_large = gain > max(6 * training.curve.noise, 0.5 * whole_gain)
        if is_large and not measure.curve.values.any():
            return _always_zero_finding(history, training, measure)
        if is_large and _could_show_a_gain(measure, held_out):
            return _flat_finding(history, training._replace(curve=trained), measure, held_out)
    return None


def _could_show_a_gain(measure: Measure, curve: Curve) -> bool:
    """Tell whether an accuracy is far enough from 1, and from enough answers, to be seen rising."""
    return not is_accuracy(measure.metric) or (curve.recent < 0.9 and curve.noise < 0.04)


def _always_zero_finding(history: History, training: Measure, measure: Measure) -> Finding:
    evidence = (
        f"The {measure.words} was 0 in all {len(measure.curve)} validations, while the "
        f"{training.words} went from {training.shown(training.curve.early)} to "
        f"{training.shown(training.curve.recent)}."
    )
    advice = "Compare the held-out rows with the training rows: their format may differ."
    overrides: remedies.Overrides = ()
    if not history.is_supervised:
        advice = (
            "Read the held-out responses, all of which this override saves. If some are right, the "
            "reward does not fit those rows' data source or ground truth. If none is, hold out "
            "easier rows."
        )
        overrides = (remedies.dump_validations(history),)
    title = "The held-out score is always 0"
    step = int(measure.curve.steps[0])
    return Finding("held_out_flat", title, evidence, advice, overrides, step, measure.metric)


def _flat_finding(history: History, training: Measure, measure: Measure, curve: Curve) -> Finding:
    step, trained = int(curve.steps[0]), training.curve
    evidence = (
        f"Since step {step} the {training.words} went from {training.shown(trained.early)} to "
        f"{training.shown(trained.recent)}, and the {measure.words} only from "
        f"{measure.shown(curve.values[0])} to {measure.shown(curve.values[-1])}."
    )
    if history.is_supervised:
        start, overrides = remedies.go_back(history, step + 2)
        advice = f"The model learns its rows by heart, so add rows. {start}, more gently."
        overrides += (remedies.lower_rate(history, step),)
    else:
        start, overrides = remedies.go_back_with_stronger_kl(history, step + 2)
        advice = (
            "Read the best late responses: the reward may pay for something other than a right "
            f"answer. If they are right, add prompts. {start}."
        )
    title = "The gain does not carry over to the held-out rows"
    return Finding("held_out_flat", title, evidence, advice, overrides, step, measure.metric)


def is_solved(history: History) -> bool:
    """Tell whether the reward has gone nine tenths of the way to the best score of any response."""
    reward, best = history.find(SCORE), history.find("critic/score/max")
    if reward is None or best is None:
        return False
    way = best.values.max() - min(reward.early, reward.values[0])
    return way > 0 and best.values.max() - reward.recent < 0.1 * way


def improves_since(history: History, step: int) -> bool:
    """Tell whether the training figure has improved from a step on, or it is too early to say."""
    whole = training_measure(history).curve
    part = whole.between(step)
    return len(part) < FALL_STEPS or has_risen(Curve(part.steps, part.values, whole.noise))
