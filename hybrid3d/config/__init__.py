"""Defines the typed config, and loads it from YAML files and overrides."""

from hybrid3d.config.load import load_config
from hybrid3d.config.schema import Config

__all__ = ["Config", "load_config"]
