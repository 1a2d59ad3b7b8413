"""Tools that answer with pictures."""

import io
from pathlib import Path

import PIL.Image
from screens import name, png, screen
from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse


@function_tool
def look(n: int, form: str = "response", text: str = ""):
    """Look.

    Args:
        n: Where.
        form: How.
        text: What.
    """
    text = text or name(n)
    match form:
        case "response":
            return ToolResponse(image=[screen(n)], text=text)
        case "two":
            return ToolResponse(image=[screen(n), png(n + 1)], text=name(n) + name(n + 1))
        case "bare":
            return screen(n), 0.5
        case "parts":
            return [{"type": "text", "text": text}, {"type": "image", "image": screen(n)}]
        case "file":
            Path(text).write_bytes(png(n))
            return ToolResponse(image=[text])
        case "listing":
            return [{"type": "image", "url": "cat.png"}]
        case "broken":
            return ToolResponse(image=[png(n)[:90]])
        case "lazy":
            return PIL.Image.open(io.BytesIO(png(n)[:90]))
        case "missing":
            return ToolResponse(image=["no-such.png"])
        case "video":
            return ToolResponse(video=[[screen(n)]])
        case "audio":
            return [{"type": "audio", "audio": "a.wav"}]


class Flip(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        last = kwargs["agent_data"].image_data[-1]
        return ToolResponse(image=[last.transpose(PIL.Image.FLIP_LEFT_RIGHT)]), 0.0, {}
