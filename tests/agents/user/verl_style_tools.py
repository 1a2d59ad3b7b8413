"""Tools as a verl user has written them."""

import asyncio
import os
import subprocess
import time
from pathlib import Path

from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


class Notes(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self._instances = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self._instances[instance_id] = kwargs["create_kwargs"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        data, options = kwargs["agent_data"], self._instances[instance_id]
        data.extra_fields.setdefault("notes", []).append(parameters["text"])
        if log := options.get("log"):
            with Path(log).open("a") as file:
                print(data.request_id, len(data.messages), file=file)
        await asyncio.sleep(parameters.get("seconds", 0))
        return ToolResponse(text=f"{self.config['greeting']} {parameters['text']}"), 0.5, {}

    async def release(self, instance_id, **kwargs):
        del self._instances[instance_id]


@function_tool
def echo(text: str, times: int = 1) -> str:
    """Repeat a text.

    Args:
        text: The text.
        times: How often.
    """
    return text * times


@function_tool("misbehave")
def _misbehave(how: str) -> dict:
    """Fail.

    Args:
        how: The way.
    """
    if how == "hang":
        subprocess.Popen(["sleep", "600"])
        time.sleep(600)
    if how == "exit":
        os._exit(3)
    if how == "raise":
        raise KeyError("no luck")
    return {"pid": os.getpid()}


@function_tool
def meet(folder: str, count: int) -> str:
    """Block until `count` calls are under way or a second has passed, and say how many were.

    Args:
        folder: Where they meet.
        count: How many.
    """
    (own := Path(folder, str(os.getpid()))).touch()
    end = time.monotonic() + (30 if count else 1)
    while (seen := len(os.listdir(folder))) != count and time.monotonic() < end:
        time.sleep(0.01)
    if not count:
        own.unlink()
    return str(seen)
