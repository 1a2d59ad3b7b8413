"""The learning rate schedule, which advances once per training step."""

import math

from hybrid3d.config.schema import Optim


def learning_rate(config: Optim, steps_done: int, total_steps: int) -> float:
    horizon = config.lr_decay_steps or total_steps
    warmup = config.lr_warmup_steps
    if warmup <= 0:
        warmup = int(config.lr_warmup_steps_ratio * horizon)
    if warmup and steps_done <= warmup:
        return config.lr_warmup_init + (config.lr - config.lr_warmup_init) * steps_done / warmup
    if config.lr_decay_style == "constant":
        return config.lr
    floor = config.min_lr if config.min_lr_ratio is None else config.lr * config.min_lr_ratio
    if steps_done > horizon:
        return floor
    if config.lr_decay_style == "inverse-square-root":
        return max(floor, config.lr * math.sqrt(max(warmup, 1) / max(steps_done, 1)))
    progress = (steps_done - warmup) / (horizon - warmup)
    left = (
        1 - progress
        if config.lr_decay_style == "linear"
        else (1 + math.cos(math.pi * progress)) / 2
    )
    return floor + (config.lr - floor) * left
