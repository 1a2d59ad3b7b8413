"""OpenAI's chat completions API on the loopback address, with a key for each running episode."""

import asyncio
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import uvicorn
from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response

from hybrid3d.agents.conversation import Completion, Conversation, Request
from hybrid3d.agents.episode import LimitReached
from hybrid3d.errors import InputError

MODEL = "policy"  # A request may name any model.
MAX_BODY_BYTES = 64 * 2**20
BACKLOG = 4096


class Endpoint:
    """Serves /v1/chat/completions and /v1/models from the running event loop."""

    def __init__(self) -> None:
        self._conversations: dict[str, Conversation] = {}  # by Authorization header
        listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if exempt != "*":  # A cluster's HTTP proxy could not reach this address.
            os.environ["no_proxy"] = f"{exempt},127.0.0.1".lstrip(",")
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/chat/completions", self._complete, ["POST"])
        app.add_route("/v1/models", self._list_models, ["GET"])
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off"}
        # A client must not lose a connection that it is about to use again.
        options |= {"timeout_keep_alive": 3600, "timeout_graceful_shutdown": 1, "backlog": BACKLOG}
        self._server = uvicorn.Server(uvicorn.Config(app, **options))
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @contextmanager
    def admitting(self, conversation: Conversation) -> Iterator[str]:
        """Yield a new API key, which leads to this conversation until the block ends."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._conversations[f"Bearer {key}"] = conversation
        try:
            yield key
        finally:
            del self._conversations[f"Bearer {key}"]

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    async def _list_models(self, http: HttpRequest) -> Response:
        if http.headers.get("authorization") not in self._conversations:
            return _refusal()
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "hybrid3d"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, http: HttpRequest) -> Response:
        if not (conversation := self._conversations.get(http.headers.get("authorization", ""))):
            return _refusal()
        if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _error(413, f"a request may have at most {MAX_BODY_BYTES} bytes")
        try:
            request = Request.model_validate_json(await http.body())
            completion = await _unless_disconnected(conversation.answer(request), http)
        except LimitReached as error:
            return _error(400, str(error), "context_length_exceeded")
        except (ValueError, KeyError, TypeError, InputError) as error:
            return _error(400, f"{type(error).__name__}: {error}")
        if completion is None:
            return _error(499, "the client has gone")
        return (_streamed if request.stream else _whole)(request, completion)


async def _unless_disconnected(answer: Any, http: HttpRequest) -> Completion | None:
    tasks = answering, _ = asyncio.ensure_future(answer), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() and not answering.cancelled() else None
    finally:
        for task in tasks:
            task.cancel()


def _error(status: int, message: str, code: str | None = None) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Response(json.dumps({"error": error}), status, media_type="application/json")


def _refusal() -> Response:
    return _error(401, "this is not the key of a running episode", "invalid_api_key")


def _envelope(request: Request, kind: str) -> dict[str, Any]:
    name = f"chatcmpl-{uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": request.model}


def _usage(completion: Completion) -> dict[str, int]:
    prompt, sampled = completion.prompt_tokens, completion.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _whole(request: Request, completion: Completion) -> Response:
    choice = {"index": 0, "message": completion.message, "finish_reason": completion.finish_reason}
    body = _envelope(request, "chat.completion") | {
        "choices": [choice],
        "usage": _usage(completion),
    }
    return Response(json.dumps(body), media_type="application/json")


def _streamed(request: Request, completion: Completion) -> Response:
    """Return the finished turn as server-sent events, with all of its text in the first."""
    delta = dict(completion.message)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": completion.finish_reason}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(completion)})
    envelope = _envelope(request, "chat.completion.chunk")
    events = [*(json.dumps(envelope | chunk) for chunk in chunks), "[DONE]"]
    return Response("".join(f"data: {e}\n\n" for e in events), media_type="text/event-stream")
