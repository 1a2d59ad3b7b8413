"""Lists a job's environments alike, whether `agent.environment` or `.environments` names them."""

from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import REASONING_GYM, Agent
from hybrid3d.errors import InputError

AGENT = f"{ROLLOUT}.agent"
DEFAULT_NAME = "environment"  # of the one that `agent.environment` gives
FILE_PREFIX = "env:"
HELD_OUT_SEED = 2**30  # The seeds of the training tasks count up from 0, and stay below this.

Options = TypeVar("Options", bound=BaseModel)


class NamedEnvironment(NamedTuple):
    name: str
    type: str
    kwargs: dict[str, Any]
    type_key: str  # for messages
    kwargs_key: str

    @property
    def has_episodes(self) -> bool:
        """Whether an agent plays its rows. Those of reasoning-gym take a single turn."""
        return self.type != REASONING_GYM

    def file_name(self, held_out: bool) -> str:
        """Return the name under which `data.train_files` or `.val_files` finds its own tasks."""
        split = "test" if held_out else "train"
        return f"{FILE_PREFIX}{self.name}/{split}"


def read_options(entry: NamedEnvironment, kind: type[Options]) -> Options:
    """Return an adapter's arguments, or raise an InputError that names the bad one."""
    try:
        return kind.model_validate(entry.kwargs)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([entry.kwargs_key, *map(str, first["loc"])])
        known = ", ".join(kind.model_fields)
        raise InputError(f"{key}: {first['msg']}; {entry.type} takes {known}") from None


def environments_of(agent: Agent) -> list[NamedEnvironment]:
    found = []
    if agent.environment:
        keys = f"{AGENT}.environment", f"{AGENT}.environment_kwargs"
        kwargs = agent.environment_kwargs
        found.append(NamedEnvironment(DEFAULT_NAME, agent.environment, kwargs, *keys))
    for name, entry in agent.environments.items():
        keys = f"{AGENT}.environments.{name}.type", f"{AGENT}.environments.{name}.kwargs"
        found.append(NamedEnvironment(name, entry.type, entry.kwargs, *keys))
    return found
