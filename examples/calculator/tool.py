"""A calculator, as a function tool."""

from hybrid3d.agents import function_tool


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return int(a) * int(b)  # The model may have written anything.
