"""The list of models, in a form that both OpenAI's and Anthropic's clients read."""

from starlette.responses import Response

from hybrid3d.agents.endpoints import openai_forms as forms
from hybrid3d.agents.endpoints.api import Caller, Route, json_reply

MODEL = "policy"  # A request may name any model.


async def list_models(raw: bytes, caller: Caller) -> Response:
    as_openai = {"id": MODEL, "object": "model", "created": 0, "owned_by": "hybrid3d"}
    as_anthropic = {
        "type": "model",
        "display_name": MODEL,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }
    return json_reply({"object": "list", "data": [as_openai | as_anthropic], "has_more": False})


ROUTES = {"/v1/models": Route(list_models, forms.error, "GET")}
