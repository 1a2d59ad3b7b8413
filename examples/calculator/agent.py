"""An agent that uses the `openai` package, and knows nothing of hybrid3d."""

import json
from typing import Any

from openai import AsyncOpenAI

FACTORS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
MULTIPLY = {"name": "multiply", "parameters": {"type": "object", "properties": FACTORS}}


def run_tool(name: str, arguments: str) -> str:
    if name != "multiply":
        return "the only tool is multiply"
    try:
        factors = json.loads(arguments)
        return str(int(factors["a"]) * int(factors["b"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return "multiply needs the integers a and b"


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> None:
    """Run one episode. It returns no score, so the reward function scores its last answer."""
    messages: Any = list(row["prompt"])
    tools: Any = [{"type": "function", "function": MULTIPLY}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            answer = await client.chat.completions.create(
                model="policy", messages=messages, tools=tools
            )
            messages.append(message := answer.choices[0].message)
            if not message.tool_calls:
                return
            for call in message.tool_calls:
                reply = run_tool(call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": reply})
