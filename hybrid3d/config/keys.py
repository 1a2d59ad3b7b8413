"""The schema's dotted keys, and patterns that match them."""

import re
from fnmatch import translate
from functools import cache

from hybrid3d.config.schema import leaves

ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout"))

# Each role's section, and the key that names its model.
_ROLES = {
    "actor": (ACTOR, "actor_rollout_ref.model.path"),
    "ref": (REF, "actor_rollout_ref.model.path"),
    "critic": ("critic", "critic.model.path"),
    "reward_model": ("reward.reward_model", "reward.reward_model.model_path"),
}
ROLE_KEYS = {role: section for role, (section, _) in _ROLES.items()}
PATH_KEYS = {role: path for role, (_, path) in _ROLES.items()}


ROLE_KEYS["teacher"] = TEACHER = "distillation.teacher"  # A teacher's role is `teacher:NAME`.


def path_key(role: str) -> str:
    """Return the key that names the model of a role."""
    kind, _, name = role.partition(":")
    return f"distillation.teacher_models.{name}.model_path" if name else PATH_KEYS[kind]


def full(key: str) -> str:
    """Expand the `@` with which tables abbreviate `actor_rollout_ref.`."""
    return key.replace("@", "actor_rollout_ref.")


def matches(key: str, patterns: str) -> bool:
    """Return whether a key matches any of the space-separated patterns, where `*` is any text."""
    return bool(_compiled(patterns).match(key))


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(full(pattern)) for pattern in patterns.split()))


def parents(key: str) -> list[str]:
    """Return the sections that hold a key, outermost first: `a` and `a.b` for `a.b.c`."""
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


KEYS = leaves()
SECTIONS = {section for key in KEYS for section in parents(key)}
# The prefixes under which any name is a key, as they hold arguments for other code.
OPEN_SECTIONS = tuple(f"{key}." for key, field in KEYS.items() if field.default == {})
