"""The app: its routes, who may use them, and running it on uvicorn."""

import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from kinetrope._checks import check_int, check_number
from kinetrope.pipelines import VideoStream, WorldPool
from kinetrope.server.connection import Connection
from kinetrope.server.games import game_of
from kinetrope.server.lobby import Lobby
from kinetrope.server.messages import CHUNK

_REFUSAL = PlainTextResponse("This link lacks the server's token. Open the whole link that the server printed.", 403)
# Video does not deflate, and an access log would hold the token.
_SETTINGS: dict[str, Any] = {"ws_max_size": CHUNK, "ws_per_message_deflate": False, "access_log": False}


class PlayApp(Starlette):
    """An ASGI app whose page, at `/TOKEN/`, plays the model that you `load`. Until then the page says "Loading".

    Args:
        token: 16 or more letters, digits, `-` and `_`. By default it is random.
        idle: the seconds without input after which a player's place is freed.
    """

    def __init__(self, *, token: str | None = None, idle: float = 300) -> None:
        self.token = secrets.token_urlsafe(18) if token is None else token
        if not re.fullmatch(r"[\w-]{16,200}", self.token, re.ASCII):
            raise ValueError("the token must have 16 to 200 letters, digits, - and _, and nothing else")
        check_number("idle", idle, least=1)
        self._lobby = Lobby(idle)
        self._page = StaticFiles(packages=[("kinetrope.server", "page")], html=True)
        routes = [Route("/healthz", self._health), Route("/", _REFUSAL), WebSocketRoute("/{token}/socket", self._play)]
        super().__init__(routes=[*routes, Mount("/{token}", self._show)])

    def load(self, model: WorldPool | VideoStream, *, seed: int = 0, picture: NDArray[np.uint8] | None = None) -> None:
        """Run every batch size once, and then let players in. Call it from any thread, and leave the model to the app.

        Args:
            model: has a place for each free world of the pool, or for each stream.
            seed: of the first world or video that is started. Each later one takes the next.
            picture: uint8 `[h,w,3]`, for players who bring none. Without it their worlds start from noise.
        """
        check_int("seed", seed, least=0, most=2**63 - 1)
        if self._lobby.game is not None:
            raise ValueError("this app has a model already")
        self._lobby.load(game_of(model, picture), seed)

    @property
    def failure(self) -> Exception | None:
        """What a step has raised. After that the app serves nobody."""
        return self._lobby.failure

    async def _health(self, request: Request) -> JSONResponse:
        lobby = self._lobby
        state = "failed" if lobby.failure else "loading" if lobby.game is None else "ready"
        report = {"state": state, "places": lobby.places, "free": lobby.free, "waiting": len(lobby.line)}
        # A full server stays healthy unless asked, or those who had a short drop could not get back to it.
        is_up = state == "ready" and (lobby.free > 0 or "free" not in request.query_params)
        return JSONResponse(report, 200 if is_up else 503, {"Cache-Control": "no-store"})

    async def _show(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await WebSocket(scope, receive, send).close()
        await (self._page if self._has_token(scope) else _REFUSAL)(scope, receive, send)

    async def _play(self, websocket: WebSocket) -> None:
        # A browser always says which site opens a WebSocket. Other programs need not.
        origin, host = websocket.headers.get("origin"), websocket.headers.get("host")
        if not self._has_token(websocket.scope) or origin not in (None, f"http://{host}", f"https://{host}"):
            return await websocket.close()  # before the handshake, which makes it a 403
        await Connection(self._lobby, websocket).serve()

    def _has_token(self, scope: Scope) -> bool:
        return secrets.compare_digest(scope["path_params"]["token"].encode(errors="replace"), self.token.encode())


@contextmanager
def serving(app: ASGIApp, host: str, port: int) -> Iterator[str]:
    """Yields its address. It has a thread of its own, so the page answers while the caller loads a model."""
    import uvicorn  # here, since the app may be mounted under another server

    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host") from None
    # Connections inherit it. Otherwise a frame's last bytes wait for an acknowledgement, which can take 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2, **_SETTINGS))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    with listener:
        thread.start()
        try:
            yield f"http://{name}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
