"""A turn's tool calls, in the form that verl's agent loops pass around."""

import json
from typing import NamedTuple, Self

from pydantic import BaseModel

from hybrid3d.agents.replies import Content
from hybrid3d.chat.messages import REASONING, Call, Message, make_call


class FunctionCall(BaseModel):
    name: str
    arguments: str  # JSON
    tool_call_id: str | None = None

    @classmethod
    def of(cls, call: Call) -> Self:
        function = call["function"]
        arguments = json.dumps(function["arguments"])
        return cls(name=function["name"], arguments=arguments, tool_call_id=call.get("id"))

    def reply(self, content: Content) -> Message:
        """Return the message that answers this call."""
        message = {"role": "tool", "name": self.name, "content": content}
        return message | {"tool_call_id": self.tool_call_id} if self.tool_call_id else message


class Parsed(NamedTuple):
    content: str  # the text outside the calls
    calls: list[FunctionCall]
    broken: int  # the calls that could not be read, which stay in the content
    reasoning: str = ""

    @property
    def message(self) -> Message:
        calls = [make_call(c.name, json.loads(c.arguments), c.tool_call_id) for c in self.calls]
        parts = {REASONING: self.reasoning, "content": self.content, "tool_calls": calls}
        return {"role": "assistant", **parts}
