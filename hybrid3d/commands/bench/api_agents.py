"""The episodes of `hybrid3d bench agent-1.5b --api NAME`, as agents on each API's own SDK.

Like a user's agent, each episode makes a client. Random weights write no calls, so every turn but
the last is taken for one.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from hybrid3d.commands.bench.tools import REPLY

Row = dict[str, Any]

NAME = "sleep"
DESCRIPTION = "Block, and then reply with 32 letters."
PARAMETERS = {"type": "object", "properties": {"seconds": {"type": "number"}}}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}
REPLY_IDS = list(range(65, 65 + len(REPLY)))

_started: Counter[int] = Counter()  # the episodes of each row


async def _turns(row: Row) -> AsyncIterator[int]:
    """Yield the length of each turn of a row's next episode, and sleep between the turns."""
    plans = row["episodes"]
    tokens, sleeps = plans[_started[row["number"]] % len(plans)]
    _started[row["number"]] += 1
    yield tokens
    for seconds in sleeps:
        await asyncio.sleep(seconds)
        yield tokens


async def chat(row: Row, base_url: str, api_key: str) -> None:
    history: Any = list(row["prompt"])
    tools: Any = [{"type": "function", "function": FUNCTION}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        async for tokens in _turns(row):
            answer = await client.chat.completions.create(
                model="policy", messages=history, tools=tools, max_tokens=tokens
            )
            history.append(answer.choices[0].message)
            history.append({"role": "tool", "tool_call_id": "call", "content": REPLY})


async def responses(row: Row, base_url: str, api_key: str) -> None:
    history: Any = list(row["prompt"])
    tools: Any = [{"type": "function", **FUNCTION}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        async for tokens in _turns(row):
            answer = await client.responses.create(
                model="policy", input=history, tools=tools, max_output_tokens=tokens
            )
            history += answer.output
            history.append({"type": "function_call_output", "call_id": "call", "output": REPLY})


async def messages(row: Row, base_url: str, api_key: str) -> None:
    history: Any = list(row["prompt"])
    tools: Any = [{"name": NAME, "description": DESCRIPTION, "input_schema": PARAMETERS}]
    result = {"type": "tool_result", "tool_use_id": "call", "content": REPLY}
    async with AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        async for tokens in _turns(row):
            answer = await client.messages.create(
                model="policy", messages=history, tools=tools, max_tokens=tokens
            )
            history.append({"role": "assistant", "content": answer.content})
            history.append({"role": "user", "content": [result]})


async def completions(row: Row, base_url: str, api_key: str) -> None:
    text = row["prompt"][0]["content"]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        async for tokens in _turns(row):
            answer = await client.completions.create(model="policy", prompt=text, max_tokens=tokens)
            text += answer.choices[0].text + REPLY


async def generate(row: Row, base_url: str, api_key: str) -> None:
    ids = list(row["prompt"][0]["content"].encode())  # Any id will do for a letter.
    url = base_url.removesuffix("/v1") + "/inference/v1/generate"
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        async for tokens in _turns(row):
            body = {"token_ids": ids, "sampling_params": {"max_tokens": tokens, "logprobs": 1}}
            answer: Any = await client.post(url, body=body, cast_to=object)
            ids += answer["choices"][0]["token_ids"] + REPLY_IDS
