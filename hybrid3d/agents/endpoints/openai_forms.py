"""The errors, usage, log-probs and chunks that OpenAI's APIs and vLLM's have in common."""

import time
from typing import Any

from starlette.responses import Response

from hybrid3d.agents.endpoints.api import Json, Refusal, chunks_reply
from hybrid3d.agents.endpoints.fields import Body
from hybrid3d.agents.request import Answer
from hybrid3d.chat.format import ChatFormat


class CompletionBody(Body):
    """Adds the fields that say what a completion's reply holds. The last two are vLLM's."""

    stream_options: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


def error(refusal: Refusal) -> Json:
    details = {"message": str(refusal), "param": refusal.param, "code": refusal.code}
    return {"error": details | {"type": "invalid_request_error"}}


def envelope(name: str, kind: str, body: Body) -> Json:
    return {"id": name, "object": kind, "created": int(time.time()), "model": body.model}


def usage(answer: Answer) -> Json:
    turn = answer.turn
    return {
        "prompt_tokens": len(turn.prompt_ids),
        "completion_tokens": turn.length,
        "total_tokens": len(turn.prompt_ids) + turn.length,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }


def token_texts(answer: Answer, chat: ChatFormat, as_ids: bool | None) -> list[str]:
    """Return the text of each sampled token, or `token_id:` and its id, as vLLM writes it."""
    ids = answer.turn.tokens.ids.tolist()
    return [f"token_id:{token}" if as_ids else chat.decode([token]) for token in ids]


def log_probs(answer: Answer, chat: ChatFormat, as_ids: bool | None) -> list[Json]:
    """Return an entry for each sampled token. The engine keeps none of the other candidates."""
    values = answer.turn.tokens.log_probs.tolist()
    return [
        {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []}
        for text, value in zip(token_texts(answer, chat, as_ids), values, strict=True)
    ]


def streamed(body: CompletionBody, answer: Answer, head: Json, chunks: list[Json]) -> Response:
    """Return chunks that each begin with `head`, and then the usage if it is asked for."""
    if (body.stream_options or {}).get("include_usage"):
        chunks = [*chunks, {"choices": [], "usage": usage(answer)}]
    return chunks_reply(head | chunk for chunk in chunks)
