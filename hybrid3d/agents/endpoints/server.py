"""Serves every API on the loopback address, with a key for each running episode."""

import asyncio
import os
import secrets
import socket
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

import uvicorn
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hybrid3d.agents.endpoints import (
    chat_completions,
    completions,
    generate,
    messages,
    models,
    openai_forms,
    responses,
)
from hybrid3d.agents.endpoints.api import AT_A_LIMIT, Caller, Refusal, Route, json_reply
from hybrid3d.agents.endpoints.certificates import loading_certificates_once
from hybrid3d.agents.episode import LimitReached
from hybrid3d.agents.recorder import Recorder
from hybrid3d.errors import Failure

ROUTES = (
    chat_completions.ROUTES
    | responses.ROUTES
    | messages.ROUTES
    | completions.ROUTES
    | generate.ROUTES
    | models.ROUTES
)
MAX_BODY_BYTES = 64 * 2**20
BACKLOG = 4096
CLIENT_HAS_GONE = 499


class Endpoint:
    """Serves the APIs from the running event loop."""

    def __init__(self) -> None:
        self._callers: dict[str, Caller] = {}  # by key
        self._one_began_again = False  # among the episodes that have ended
        listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if exempt != "*":  # A cluster's HTTP proxy could not reach this address.
            os.environ["no_proxy"] = f"{exempt},127.0.0.1".lstrip(",")
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=3600,  # A client must not lose a connection as it uses it again.
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._run(listener))

    @contextmanager
    def admitting(self, recorder: Recorder) -> Iterator[str]:
        """Yield a new API key, which leads to this recorder until the block ends."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._callers[key] = Caller(recorder)
        try:
            yield key
        finally:
            del self._callers[key]
            self._one_began_again = self._one_began_again or recorder.began_again

    def any_caller_began_again(self) -> bool:
        """Tell whether any episode's key has been used for several sequences."""
        running = (caller.recorder for caller in self._callers.values())
        return self._one_began_again or any(recorder.began_again for recorder in running)

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    async def _run(self, listener: socket.socket) -> None:
        with loading_certificates_once():
            await self._server.serve([listener])

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        # Anthropic's client adds a /v1 of its own to the base URL.
        path = scope["path"].replace("/v1/v1/", "/v1/", 1).rstrip("/")
        route = ROUTES.get(path)
        try:
            response = await self._respond(http, route)
        except Refusal as refusal:
            error = route.error if route else openai_forms.error
            response = json_reply(error(refusal), refusal.status)
        await response(scope, receive, send)

    async def _respond(self, http: Request, route: Route | None) -> Response:
        caller = self._caller_of(http)
        if not route or route.method != http.method:
            served = ", ".join(f"{each.method} {path}" for path, each in ROUTES.items())
            raise Refusal(f"hybrid3d serves only {served}", status=404)
        try:
            return await _unless_disconnected(route.handle(await _body_of(http), caller), http)
        except ClientDisconnect:
            return Response(status_code=CLIENT_HAS_GONE)
        except LimitReached as error:
            # The code is in the text too, since a framework may wrap the SDK's error in its own.
            raise Refusal(f"{error} ({AT_A_LIMIT})", code=AT_A_LIMIT) from error
        except ValidationError as error:
            raise _naming_the_field(error) from error
        except KeyError as error:
            raise Refusal(f"a part of the request lacks the field {error}") from error
        except (ValueError, TypeError, OverflowError, Failure) as error:
            raise Refusal(f"{type(error).__name__}: {error}") from error

    def _caller_of(self, http: Request) -> Caller:
        bearer = http.headers.get("authorization", "").removeprefix("Bearer ")
        caller = self._callers.get(bearer) or self._callers.get(http.headers.get("x-api-key", ""))
        if not caller:
            message = "this is not the key of a running episode"
            raise Refusal(message, code="invalid_api_key", status=401)
        return caller


async def _body_of(http: Request) -> bytes:
    """Read a request's body, which need not have stated its length."""
    chunks = []
    size = 0
    async for chunk in http.stream():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            message = f"a request may have at most {MAX_BODY_BYTES} bytes, its images included"
            raise Refusal(message, status=413)
        chunks.append(chunk)
    return b"".join(chunks)


async def _unless_disconnected(response: Awaitable[Response], http: Request) -> Response:
    """Wait for a response, but give it up as soon as the client has gone."""
    responding = asyncio.ensure_future(response)
    listening = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([responding, listening], return_when=asyncio.FIRST_COMPLETED)
        if not responding.done() or responding.cancelled():
            raise ClientDisconnect
        return responding.result()
    finally:
        responding.cancel()
        listening.cancel()


def _naming_the_field(error: ValidationError) -> Refusal:
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    if not field:
        return Refusal(f"the request's body: {first['msg']}")
    given = "" if first["type"] == "missing" else f"; got {first['input']!r:.200}"
    return Refusal(f"{field}: {first['msg']}{given}", str(first["loc"][0]))
