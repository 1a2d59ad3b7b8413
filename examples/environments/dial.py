"""An environment of your own: the model must turn a dial to the number that it is asked for."""

import random

# SmolLM2-135M's chat template shows it no tools, so each prompt begins with one solved task.
CALL = '<tool_call>{"name": "turn", "arguments": {"degrees": 18}}</tool_call>'
SOLVED = [
    {"role": "user", "content": "Set the dial to 18."},
    {"role": "assistant", "content": CALL},
    {"role": "tool", "content": "It shows 18."},
    {"role": "assistant", "content": "Done."},
]


class Dial:
    def __init__(self, highest: int = 360) -> None:
        self.highest = highest

    def reset(self, seed: int) -> list[dict[str, str]]:
        self.wanted = random.Random(seed).randint(1, self.highest)
        self.position = 0
        return [*SOLVED, {"role": "user", "content": f"Now I need {self.wanted}."}]

    def turn(self, degrees: int) -> str:
        """Turn the dial to a position.

        Args:
            degrees: The position.
        """
        self.position = int(degrees)
        return f"It shows {self.position}."

    def get_reward(self) -> float:
        return float(self.position == self.wanted)
