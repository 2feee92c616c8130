"""The routes, and who may use them."""

import re
import secrets

import numpy as np
from numpy.typing import NDArray
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from kinetrope._checks import check_int, check_number
from kinetrope.pipelines import VideoStream, WorldPool
from kinetrope.server.connection import Connection
from kinetrope.server.games import game_of
from kinetrope.server.lobby import Lobby

_REFUSAL = PlainTextResponse("This link lacks the server's token. Open the whole link that the server printed.", 403)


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

    async def _play(self, socket: WebSocket) -> None:
        # A browser always says which site opens a WebSocket. Other programs need not.
        origin, host = socket.headers.get("origin"), socket.headers.get("host")
        if not self._has_token(socket.scope) or origin not in (None, f"http://{host}", f"https://{host}"):
            return await socket.close()  # before the handshake, which makes it a 403
        await Connection(self._lobby, socket).serve()

    def _has_token(self, scope: Scope) -> bool:
        return secrets.compare_digest(scope["path_params"]["token"].encode(errors="replace"), self.token.encode())
