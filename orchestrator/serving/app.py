"""The routes, and the HTTP server's thread."""

import json
import logging
import socket
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.serving.answers import Answer
from orchestrator.serving.endpoint import Endpoint
from orchestrator.serving.errors import ApiError
from orchestrator.serving.guard import check_access
from orchestrator.serving.requests import ChatRequest, TextRequest, read_request
from orchestrator.serving.responses import Json, ResponseWriter
from workers.compat.transformers_server import CancelOnDisconnect, EventStream
from workers.errors import RunError, first_line

_MAX_BODY = 32 * 2**20
_ROUTES = "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
_log = logging.getLogger("orchestrator.serving")


class App:
    """An ASGI application."""

    def __init__(self, endpoint: Endpoint, address: str, key: str | None) -> None:
        self._endpoint, self._address, self._key = endpoint, address, key
        self._model = {
            "id": endpoint.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "local",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            check_access(request.headers, self._key, self._address)
            body = await _read_body(request)
        except ApiError as error:
            return await _refused(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await self._route(f"{scope['method']} {scope['path']}", body, scope, receive, send)
            except Exception as error:
                await _refused(error)(scope, receive, send)

        # Only now, since this keeps all that a client sends.
        await CancelOnDisconnect(respond)(scope, receive, send)
        return None

    async def _route(self, route: str, body: bytes, *connection: Any) -> None:
        if route == "POST /v1/chat/completions":
            await self._complete(read_request(ChatRequest, body), *connection)
        elif route == "POST /v1/completions":
            await self._complete(read_request(TextRequest, body), *connection)
        elif route == "GET /v1/models":
            await _json({"object": "list", "data": [self._model]})(*connection)
        elif route.startswith("GET /v1/models/"):
            self._check_name(route.removeprefix("GET /v1/models/"))
            await _json(self._model)(*connection)
        else:
            raise ApiError(f"There is no {route}. Use {_ROUTES}.", status=404, code="unknown_url")

    def _check_name(self, name: str | None) -> None:
        if name not in (None, own := self._endpoint.name):
            message = f'The model "{name}" is not served here. Ask for "{own}".'
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def _complete(self, request: ChatRequest | TextRequest, *connection: Any) -> None:
        self._check_name(request.model)
        writer = ResponseWriter(self._endpoint.name, isinstance(request, ChatRequest))
        async with aclosing(self._endpoint.answer(request)) as pieces:
            piece = await anext(pieces)  # until which a refusal can still have its status
            if request.stream:
                events = _events(request, writer, piece, pieces)
                await EventStream(events, media_type="text/event-stream")(*connection)
                return
            while isinstance(piece, str):
                piece = await anext(pieces)
        _log_answer(request, piece)
        await _json(writer.whole(piece))(*connection)


async def _events(
    request: ChatRequest | TextRequest,
    writer: ResponseWriter,
    piece: str | Answer,
    pieces: AsyncGenerator[str | Answer, None],
) -> AsyncGenerator[str, None]:
    yield _event(writer.first_chunk())
    try:
        while isinstance(piece, str):
            if piece:
                yield _event(writer.text_chunk(piece))
            piece = await anext(pieces)
    except Exception as error:
        yield _event(_reported(error).to_dict())
        return
    _log_answer(request, piece)
    for chunk in writer.last_chunks(piece, request.stream_options.include_usage):
        yield _event(chunk)
    yield "data: [DONE]\n\n"


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY:
            raise ApiError(f"The body is over {_MAX_BODY >> 20} MiB. Send less.", status=413)
    return bytes(body)


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _refused(error: Exception) -> Response:
    refusal = _reported(error)
    return _json(refusal.to_dict(), refusal.status)


def _reported(error: Exception) -> ApiError:
    if not isinstance(error, ApiError):
        _log.error("A request failed.", exc_info=error)
        error = ApiError(f"The request failed ({first_line(error)}).", status=500)
    _log.info("%d %.300r", error.status, str(error))
    return error


def _log_answer(request: ChatRequest | TextRequest, answer: Answer) -> None:
    user = f", for {request.user!r:.100}" if request.user else ""
    _log.info(
        "200 %d + %d tokens, %s%s", answer.prompt_tokens, answer.completion_tokens, answer.finish_reason, user
    )


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drops the connections, which cancels their requests. uvicorn would wait for every answer."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


@contextmanager
def listening(endpoint: Endpoint, listener: socket.socket, address: str, key: str | None) -> Iterator[None]:
    """Answers from a thread for the length of the block."""
    app = App(endpoint, address, key)
    server = _Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False))
    thread = threading.Thread(target=server.run, args=([listener],), name="serve", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise RunError("The HTTP server did not start. Its error is above.")
            time.sleep(0.01)
        yield
    finally:
        server.should_exit = True
        thread.join()
