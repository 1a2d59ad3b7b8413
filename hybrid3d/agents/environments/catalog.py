"""Makes the environments that a config names, and the agent loop of each."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hybrid3d.agents.environments.base import Environment
from hybrid3d.agents.environments.harness_loop import HarnessLoop
from hybrid3d.agents.environments.loop import EnvironmentLoop
from hybrid3d.agents.environments.objects import ObjectEnvironment
from hybrid3d.agents.replies import warn_once
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.config import Config
from hybrid3d.config.environments import NamedEnvironment, environments_of
from hybrid3d.config.schema import REASONING_GYM, Rollout
from hybrid3d.data.prompts import AGENT_FUNCTION, SINGLE_TURN
from hybrid3d.errors import InputError


def make_environments(config: Rollout) -> dict[str, Environment]:
    """Return the environments that have episodes, by name. They have yet to be opened."""
    entries = [each for each in environments_of(config.agent) if each.has_episodes]
    return {entry.name: _class_of(entry)(entry, config) for entry in entries}


def _class_of(entry: NamedEnvironment) -> type[Environment]:
    if entry.type == "openenv":
        from hybrid3d.agents.environments.openenv_client import OpenEnv

        return OpenEnv
    if entry.type == "verifiers":
        from hybrid3d.agents.environments.verifiers_client import Verifiers

        return Verifiers
    if ":" not in entry.type and "." not in entry.type:
        raise InputError(
            f"{entry.type_key}={entry.type!r:.200} must be FILE.py:CLASS, MODULE.CLASS, "
            f"{REASONING_GYM}, openenv or verifiers"
        )
    return ObjectEnvironment


def loops_of(
    environments: Mapping[str, Environment], taken: Collection[str], toolbox: Toolbox, endpoint: Any
) -> dict[str, Callable[..., Any]]:
    """Return the constructor of each open environment's agent loop. Other loops are `taken`."""
    loops: dict[str, Callable[..., Any]] = {}
    for name, environment in environments.items():
        key = environment.entry.type_key
        if name in (*taken, SINGLE_TURN, AGENT_FUNCTION):
            raise InputError(f"{key}: an agent loop is named {name!r} too")
        if shared := sorted(environment.schemas.keys() & toolbox.schemas.keys()):
            raise InputError(f"{key}: two tools are named {shared[0]!r}")
        if environment.needs_endpoint:
            loops[name] = partial(HarnessLoop, environment, endpoint)
        else:
            loops[name] = partial(EnvironmentLoop, environment, toolbox)
    return loops


def warn_of_unused_rewards(config: Config, environments: Mapping[str, Environment]) -> None:
    """Say that an environment's score stands alone, where TRL would add the other rewards to it."""
    reward = config.reward
    if not (reward.custom_reward_function.path or reward.functions or reward.reward_model.enable):
        return
    for environment in environments.values():
        if environment.gives_scores:
            warn_once(
                f"{environment.entry.type} scores its episodes itself; the reward function and "
                "the reward model are not added to that"
            )
