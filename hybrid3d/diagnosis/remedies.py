"""Writes the overrides that findings give, in the keys of the run's own command."""

import json
import re
from pathlib import Path

from hybrid3d.config.keys import ACTOR
from hybrid3d.diagnosis.history import History
from hybrid3d.runs.folder import checkpoints, unused

Overrides = tuple[str, ...]


def _path(path: Path) -> str:
    """Return a path as an override's value, in quotes unless all of it is plain."""
    text = str(path.absolute())
    return text if re.fullmatch(r"[\w./-]+", text) else json.dumps(text, ensure_ascii=False)


def optimizer_key(history: History) -> str:
    return "optim" if history.is_supervised else f"{ACTOR}.optim"


def rate(history: History, value: float) -> str:
    """Return the override that sets the learning rate."""
    return f"{optimizer_key(history)}.lr={value:.2g}"


def usual_rate(history: History) -> float:
    """Return the learning rate at which most runs of this kind work."""
    whole_model = 1e-5 if history.is_supervised and not history.is_dpo else 1e-6
    return whole_model * (10 if history.config.lora_spelling else 1)


def lower_rate(history: History, step: int) -> str:
    """Return the override for a third of the highest learning rate up to a step.

    The override sets the schedule's peak, so a rate that has already decayed is no guide to it.
    """
    logged = history.column("train/lr" if history.is_supervised else "actor/lr")
    so_far = [value for at, value in logged.items() if at <= step and value]
    configured = history.config.actor.optim.lr
    highest = min(max(so_far, default=configured), configured)
    return rate(history, min(highest / 3, 20 * usual_rate(history)))


def stronger_kl(history: History) -> Overrides:
    """Return the overrides that hold the policy closer to its reference."""
    config = history.config
    if config.algorithm.use_kl_in_reward:
        weight = max(0.01, 5 * config.algorithm.kl_ctrl.kl_coef)
        return (f"algorithm.kl_ctrl.kl_coef={weight:.2g}",)
    if not config.uses_rewards:
        return ()
    in_force = config.actor.kl_loss_coef if config.actor.use_kl_loss else 0
    weight = max(0.01, 5 * in_force)
    return f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef={weight:.2g}"


def new_run(history: History) -> str:
    """Return the override that starts afresh in a new folder, beside the run's own."""
    return f"trainer.default_local_dir={_path(unused(history.folder.resolve()))}"


def dump_validations(history: History) -> str:
    """Return the override that saves every held-out response in the run's folder."""
    return f"trainer.validation_data_dir={_path(history.folder / 'validations')}"


def last_good_step(history: History, first_bad_step: int) -> int | None:
    """Return the latest saved step whose weights were not yet those behind a bad step.

    A step's metrics come from the weights that the step before it has left.
    """
    saved = [step for step in checkpoints(history.folder) if step < first_bad_step - 1]
    return max(saved, default=None)


def go_back(history: History, first_bad_step: int) -> tuple[str, Overrides]:
    """Return a sentence on the last good checkpoint, and the overrides that go on from it."""
    if (step := last_good_step(history, first_bad_step)) is None:
        return "No checkpoint is from before that, so start again", (new_run(history),)
    path = checkpoints(history.folder)[step]
    resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={_path(path)}"
    return f"The last good checkpoint is {path.name}: go on from it", resume


def go_back_with_lower_rate(
    history: History, step: int, more: Overrides = ()
) -> tuple[str, Overrides]:
    """Return the advice and the overrides to go back to before a step, with a lower rate."""
    start, overrides = go_back(history, step)
    return f"{start}, with a lower learning rate", (*overrides, lower_rate(history, step), *more)


def go_back_with_stronger_kl(history: History, step: int) -> tuple[str, Overrides]:
    """Return the advice and the overrides to go back to before a step, with a stronger KL."""
    start, overrides = go_back(history, step)
    return f"{start}, held closer to the reference", overrides + stronger_kl(history)
