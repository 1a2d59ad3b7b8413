"""Reads the parameters of a user's reward function."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class Parameters(NamedTuple):
    names: list[str]
    required: list[str]  # those without a default
    takes_any: bool  # whether it has `**kwargs`


def parameters_of(function: Callable[..., Any]) -> Parameters:
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled function may have no signature.
        return Parameters([], [], takes_any=True)
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return Parameters(
        names=[each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        takes_any=any(each.kind is each.VAR_KEYWORD for each in found),
    )
