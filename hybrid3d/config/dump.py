"""Writes a config as YAML, for a run's `config.yaml`."""

import json
from functools import reduce
from operator import getitem

import yaml

from hybrid3d.config.defaults import DERIVED_DEFAULTS, is_left_out
from hybrid3d.config.interpolation import escape
from hybrid3d.config.keys import full
from hybrid3d.config.schema import Config


def dump_config(config: Config) -> str:
    """Return YAML that loads as this config.

    Derived defaults are written as comments, so that they follow later edits of other keys.
    """
    tree, comments = escape(config.model_dump(mode="json")), ["\n# Left out, and so derived:"]
    for key in [*DERIVED_DEFAULTS, full("@model.dtype")]:
        if is_left_out(config, key):
            *sections, name = key.split(".")
            comments.append(f"# {key}: {json.dumps(reduce(getitem, sections, tree).pop(name))}")
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True) + "\n".join(comments) + "\n"
