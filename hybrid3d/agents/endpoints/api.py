"""What the APIs share: their caller, their refusals, and the forms of their replies."""

import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from starlette.responses import Response

from hybrid3d.agents.recorder import Recorder
from hybrid3d.agents.request import Answer
from hybrid3d.chat.messages import Message, has_parts, join_parts, standard_messages
from hybrid3d.data.images import handle_in
from hybrid3d.data.messages import read_messages
from hybrid3d.vision.image import Image
from hybrid3d.vision.sources import is_image_part

Json = dict[str, Any]

AT_A_LIMIT = "context_length_exceeded"  # the code of a refusal at one of an episode's limits
IMAGE_REFERENCE = "Qz7image4Xk"  # the only field of an image's stand-in in stored JSON
REQUEST = "the request"


class Caller:
    """The holder of one key, with what its later requests may name by an id."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._stored: dict[tuple[str, str], tuple[Answer, str]] = {}
        self._images: dict[str, Image] = {}  # those in the stored values, by digest

    def store(self, kind: str, name: str, answer: Answer, value: Any) -> None:
        """Keep an answer and a value, which takes far less memory as JSON."""
        self._stored[kind, name] = answer, json.dumps(value, default=self._reference)

    def recall(self, kind: str, name: str) -> tuple[Answer, Any] | None:
        if (kind, name) not in self._stored:
            return None
        answer, value = self._stored[kind, name]
        return answer, json.loads(value, object_hook=self._referred if self._images else None)

    def _reference(self, image: Image) -> Json:
        self._images[image.digest] = image
        return {IMAGE_REFERENCE: image.digest}

    def _referred(self, fields: Json) -> Any:
        return self._images[fields[IMAGE_REFERENCE]] if IMAGE_REFERENCE in fields else fields


class Refusal(Exception):
    """A request gets an error, which its API words. `param` names the field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class Route(NamedTuple):
    """How the body of a request is answered, and how a refusal is worded."""

    handle: Callable[[bytes, Caller], Awaitable[Response]]
    error: Callable[[Refusal], Json]
    method: str = "POST"


async def read_chat(messages: list[Message], caller: Caller) -> list[Message]:
    """Check messages in OpenAI's chat form, and return them as `ChatFormat` takes them.

    An image may be in the form of any of the APIs. No file is read for one.
    """
    messages = await caller.recorder.reader.messages(REQUEST, messages)
    checked = read_messages(
        REQUEST, {"messages": messages}, "messages", False, read_image=handle_in
    )
    for given, message in zip(messages, checked, strict=True):
        if (
            has_parts(given)
            and not has_parts(message)
            and any(map(is_image_part, given["content"]))
        ):
            raise Refusal("beside an image, a tool's reply may have only parts of text")
    standard = standard_messages(REQUEST, list(map(join_parts, checked)))
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in standard]


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Return a tool's schema as chat templates take it."""
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def json_reply(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def chunks_reply(chunks: Iterable[Json]) -> Response:
    """Return server-sent events that have no names, and end in `[DONE]`."""
    lines = [*map(json.dumps, chunks), "[DONE]"]
    return Response("".join(f"data: {line}\n\n" for line in lines), media_type="text/event-stream")


def events_reply(events: Iterable[Json]) -> Response:
    """Return server-sent events that are named by their `type`."""
    lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Response("".join(lines), media_type="text/event-stream")
