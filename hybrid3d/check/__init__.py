"""`hybrid3d check`: tries a job's input, without its model's weights or a GPU."""

from hybrid3d.check.rl import check
from hybrid3d.check.sft import check_sft

__all__ = ["check", "check_sft"]
