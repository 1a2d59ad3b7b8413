"""The tool of `hybrid3d bench agent-1.5b`."""

import time

from hybrid3d.agents import function_tool

REPLY = "abcd" * 8


@function_tool
def sleep(seconds: float) -> str:
    """Block, and then reply with 32 letters.

    Args:
        seconds: How long to block for.
    """
    time.sleep(seconds)
    return REPLY
