"""Reads a whole config as verl dumps it, which has every key, whether its user set it or not."""

from hybrid3d.config.interpolation import MISSING
from hybrid3d.config.keys import KEYS
from hybrid3d.config.settings import Setting
from hybrid3d.config.verl.aliases import canonical

PLACEHOLDERS = MISSING, "~/models/deepseek-llm-7b-chat", "${.save_contents}"


def is_dump(settings: list[Setting]) -> bool:
    return any(key == "actor_rollout_ref.actor._target_" for key, _ in settings)


def without_placeholders(settings: list[Setting]) -> list[Setting]:
    """Turn verl's placeholders into nulls, and drop a default that another spelling overrides.

    A dump has both `grad_clip` and `optim.clip_grad`, for example, of which a user has set one.
    """

    def is_default(key: str, value: object) -> bool:
        return canonical(key) in KEYS and value in (None, KEYS[canonical(key)].default)

    settings = [(key, None if value in PLACEHOLDERS else value) for key, value in settings]
    changed = {canonical(key) for key, value in settings if not is_default(key, value)}
    return [s for s in settings if not (is_default(*s) and canonical(s[0]) in changed)]
