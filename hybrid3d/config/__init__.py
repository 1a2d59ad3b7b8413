"""The typed config, and how YAML files and overrides become one."""

from hybrid3d.config.load import load_config
from hybrid3d.config.schema import Config

__all__ = ["Config", "load_config"]
