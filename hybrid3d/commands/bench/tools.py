"""The tool of `hybrid3d bench agent-1.5b`."""

import time

from hybrid3d.agents import function_tool


@function_tool
def sleep(seconds: float) -> str:
    """Block, and then reply with 32 letters.

    Args:
        seconds: How long to block for.
    """
    time.sleep(seconds)
    return "abcd" * 8
