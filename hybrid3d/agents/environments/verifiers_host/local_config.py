"""Makes a verifiers config that stays on this machine, and keeps the model's commands off it.

verifiers' own defaults are a hosted sandbox, hosted models and a harness that runs a shell.
"""

import inspect
import os
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

# A client that is given no address takes this one in place of Prime's, and can reach nothing.
NO_ADDRESS = "unset:give-this-client-a-base_url"
os.environ["PRIME_INFERENCE_URL"] = NO_ADDRESS

import verifiers.v1 as vf  # noqa: E402 (Its classes' defaults read that variable.)
from pydantic import BaseModel  # noqa: E402
from verifiers.v1.configs.agent import agent_config_fields  # noqa: E402
from verifiers.v1.configs.client import BaseClientConfig  # noqa: E402
from verifiers.v1.runtimes import runtime_is_local  # noqa: E402
from verifiers.v1.utils import loaders  # noqa: E402

ON_THE_HOST = "subprocess"
BEFORE_THE_MODEL_ACTS = "setup", "validate"  # of a task's methods that are given its runtime


class Refused(Exception):
    """The run cannot go on, and the message says which key to change."""


def load(given: dict[str, Any], allow_host_code: bool, key: str) -> Any:
    """Return the environment that a user's `env` describes. `key` is the section above `env`."""
    config = loaders.resolve_env_config(_with_local_defaults(given))
    for path, section in _sections(config, ()):
        _refuse_if_hosted(section, _given_at(given, path), ".".join([key, "env", *path]))
    roles = agent_config_fields(config)
    trained = [name for name, role in roles.items() if role.client is None]
    if len(trained) != 1:
        raise Refused(
            f"{key}.env: exactly one of the agents {', '.join(roles)} must be the model that is "
            "trained; give each of the others a model and a client with a base_url"
        )
    environment = loaders.load_environment(config)
    if not allow_host_code and (cause := next(_host_code(environment), None)):
        raise Refused(
            f"{key}.env: {cause}, with your files and credentials; set its runtime.type to docker, "
            f"podman or apptainer, or set {key}.allow_host_code=true to accept that"
        )
    return environment


def _with_local_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Put a subprocess in the place of a hosted runtime, and there a chat in that of a shell."""
    local = deepcopy(given)
    config = loaders.resolve_env_config(deepcopy(given))
    for name, role in agent_config_fields(config).items():
        settings = local.setdefault(name, {})
        runtime = role.runtime.type
        if "type" not in settings.get("runtime", {}) and not runtime_is_local(role.runtime):
            runtime = ON_THE_HOST
            settings["runtime"] = settings.get("runtime", {}) | {"type": runtime}
        has_own_harness = role.harness or loaders.default_harness_id(config.taskset.id) != "bash"
        if runtime == ON_THE_HOST and not has_own_harness:
            settings["harness"] = {"id": "null"}
    return local


def _sections(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], BaseModel]]:
    """Yield each section of a config, at any depth, with its path."""
    members: Any = ()
    if isinstance(value, BaseModel):
        yield path, value
        members = value
    elif isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    for name, member in members:
        yield from _sections(member, (*path, str(name)))


def _given_at(given: Any, path: tuple[str, ...]) -> dict[str, Any]:
    for name in path:
        if isinstance(given, list):
            given = {str(index): item for index, item in enumerate(given)}
        given = given.get(name) or {}
    return given


def _refuse_if_hosted(section: BaseModel, given: dict[str, Any], key: str) -> None:
    """Refuse a hosted model or sandbox, unless the user's own config has named it."""
    if isinstance(section, BaseClientConfig) and "base_url" not in given:
        raise Refused(f"{key} would call a hosted model; set its base_url")
    runtime = getattr(section, "runtime", None)
    is_hosted = hasattr(runtime, "type") and not runtime_is_local(runtime)
    if is_hosted and "type" not in given.get("runtime", {}):
        raise Refused(f"{key} would run in a hosted sandbox; set its runtime.type")


def _host_code(environment: Any) -> Iterator[str]:
    """Yield each way in which what the model writes might be run on this machine."""
    config = environment.config
    task_class = environment.taskset.task_type()
    roles = agent_config_fields(config)
    on_the_host = [name for name, role in roles.items() if role.runtime.type == ON_THE_HOST]
    for name in on_the_host:
        harness = config.agent_harnesses()[name]
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            yield f"the harness {harness.id} of {name} would run the model's commands here"
        for method in _methods_with_a_runtime(task_class):
            yield f"the task's {method} may run what the model wrote here, in the runtime of {name}"
    toolsets = environment.taskset.toolsets(config.taskset)
    toolsets += task_class.toolsets(config.taskset.task)
    for toolset in toolsets:
        placement = toolset.config
        if getattr(placement, "colocated", False):
            is_here = bool(on_the_host)
        else:
            is_here = placement.runtime.type == ON_THE_HOST
        if is_here and not placement.url:
            yield f"the tools of {type(toolset).__name__} would run here"


def _methods_with_a_runtime(task_class: type) -> Iterator[str]:
    for name, method in inspect.getmembers(task_class, inspect.isfunction):
        is_own = method is not getattr(vf.Task, name, None) and name not in BEFORE_THE_MODEL_ACTS
        if is_own and "runtime" in inspect.signature(method).parameters:
            yield name
