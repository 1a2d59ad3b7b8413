"""The classes and the decorator that users write tools with, under verl's names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import uuid4

import PIL.Image
from pydantic import BaseModel, ConfigDict

from hybrid3d.chat.messages import images_in
from hybrid3d.vision.decoding import picture_of


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()


class OpenAIFunctionToolSchema(_Schema):
    """Describes a tool to the model, in the format of OpenAI's API."""

    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    """A tool's reply. The model sees its images first. One with a video is the tool's error."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


@dataclass
class AgentData:
    """What a tool sees of its episode. Its changes to `extra_fields` are kept."""

    request_id: str
    messages: list[dict[str, Any]]
    tools_kwargs: dict[str, Any]
    extra_fields: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def image_data(self) -> list[PIL.Image.Image]:
        """The images of the messages so far, which are decoded when this is first read."""
        return [picture_of(image) for image in images_in(self.messages)]


class BaseTool:
    """A tool that a YAML file names. Each call runs `create`, `execute` and then `release`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it needs a tool_schema, in the YAML or from get_openai_tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return getattr(self, "tool_schema", None)

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        """Return the reply, a reward for the reward function's `tool_rewards`, and any dict."""
        raise NotImplementedError(f"{type(self).__name__} has no execute method")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        """Nothing calls this, here or in verl, so a tool that overrides it gets a warning."""
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


@dataclass
class FunctionTool:
    name: str
    function: Callable[..., Any]
    schema: Any  # If None, it comes from the function's type hints and docstring.


FUNCTION_TOOLS: list[FunctionTool] = []


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Offer a function as a tool. Use it bare, with a name for the tool, or with its `schema`."""

    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        given = schema and OpenAIFunctionToolSchema.model_validate(schema)
        default = given.function.name if given else function.__name__
        FUNCTION_TOOLS.append(
            FunctionTool(name if isinstance(name, str) else default, function, given)
        )
        return function

    return add(name) if callable(name) else add
