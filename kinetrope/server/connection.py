"""One WebSocket, which carries all that is a player's own, so that no load balancer can part it from its world."""

import asyncio
import time
from contextlib import suppress
from itertools import count
from math import ceil
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from kinetrope.pipelines import CtrlInput
from kinetrope.server.games import Game
from kinetrope.server.lobby import LOG, Lobby
from kinetrope.server.messages import FAREWELL, FRAME, Control, Hide, Message, Pause, Seen, read_message
from kinetrope.server.requests import Request

_UNSEEN = 0.4  # seconds of video that may be on their way; the kernel's buffers alone would hold many more
_HEARTBEAT = 0.25


class Connection:
    def __init__(self, lobby: Lobby, socket: WebSocket) -> None:
        self._lobby, self._socket = lobby, socket
        self._farewell, self._seen, self._has_seen = "", 0, asyncio.Event()
        self._asked: asyncio.Queue[Message] = asyncio.Queue()  # at most one, behind the request that is being served
        self._request: Request | None = None  # the latest

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            self._player = self._lobby.join(self._socket.query_params.get("player", ""), self._hang_up)
        except ConnectionRefusedError as refusal:
            return await self._socket.close(FAREWELL, str(refusal))
        jobs = self._beat, self._listen, self._serve_requests, self._send_frames
        self._tasks = [asyncio.create_task(job()) for job in jobs]
        try:
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._hang_up(self._farewell)
            outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
            self._tasks.clear()  # their tracebacks lead back here, and the cycle would keep a step's frames
        if self._farewell:
            with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):  # it has gone, or does not read
                await asyncio.wait_for(self._socket.close(FAREWELL, self._farewell), 5)
        elif not any(isinstance(outcome, WebSocketDisconnect) for outcome in outcomes):
            raise next(outcome for outcome in outcomes if isinstance(outcome, Exception))

    def _hang_up(self, farewell: str) -> None:
        """At once, so that it never touches a place or an encoder that has passed to someone else."""
        self._farewell, player = farewell, self._player
        for task in self._tasks:
            task.cancel()
        if player.hang_up == self._hang_up:
            player.hang_up, player.dropped_at = None, time.monotonic()

    async def _beat(self) -> None:
        while True:
            await self._send_status()
            await asyncio.sleep(_HEARTBEAT)

    async def _send_status(self) -> None:
        lobby, player, game = self._lobby, self._player, self._lobby.game
        status: dict[str, Any] = {"state": "loading", "player": player.key, "hidden": player.is_hidden}
        if game is not None:
            status |= {"kind": game.kind, "fps": game.fps, "speed": lobby.speed, "picture": game.picture is not None}
            if player.place is None:
                status |= {"state": "waiting", "ahead": lobby.line.index(player)}
            else:
                status["state"] = "ready" if not player.has_started else "paused" if player.is_paused else "playing"
                status["idle"] = max(lobby.idle - (time.monotonic() - player.last_input), 0)
        await self._socket.send_json({"type": "status", **status})

    async def _send_frames(self) -> None:
        player = self._player
        if player.latest is not None:  # so that a paused world has its picture back
            player.has_frames.set()
        for step in count(1):
            await player.has_frames.wait()
            game, place = self._seat()
            # Steps are dropped before they are encoded, so skipping needs no key frame.
            while step - self._seen > max(ceil(_UNSEEN * game.fps / game.step_frames), 2):
                self._has_seen.clear()
                await self._has_seen.wait()
            player.has_frames.clear()
            assert player.latest is not None
            serial, frames = player.latest
            for index, frame in enumerate(frames):
                packet = await self._lobby.outlets[place].encode(frame, key=(step, index) == (1, 0))
                await self._socket.send_bytes(FRAME.pack(index, step, serial) + packet)
                if player.has_frames.is_set():
                    break

    async def _listen(self) -> None:
        allowance = self._player.messages
        while (event := await self._socket.receive())["type"] != "websocket.disconnect":
            part = event.get("bytes")
            if part is not None and self._request is not None and self._request.parts is not None:
                await self._request.parts.put(part)
                continue
            if not allowance.take():
                self._hang_up(f"This page sent more than the limit of {allowance.rate:g} messages a second.")
            await asyncio.sleep(0)  # a flood is never waited for, and would keep everyone else from their turn
            try:
                if part is None:
                    await self._obey(read_message(event["text"]))
                elif self._request is None:  # or else it is the rest of a file that was refused
                    raise ValueError("bad message: the server has not asked for a file")
            except ValueError as error:
                await self._complain(error)
        raise WebSocketDisconnect

    async def _obey(self, message: Message) -> None:
        player = self._player
        if isinstance(message, Seen):
            self._seen = message.step
            return self._has_seen.set()
        if isinstance(message, Hide):
            player.is_hidden = message.hidden
            return self._lobby.wake.set()
        game, player.last_input = self._seat()[0], time.monotonic()
        if isinstance(message, Control):
            CtrlInput(message.button).vector(game.buttons)  # or a bad key would fail the whole batch
            player.controller.update(message)
        elif isinstance(message, Pause):
            player.is_paused = message.paused
            await self._send_status()
        elif self._asked.empty() and player.requests.take():
            self._asked.put_nowait(message)
        else:
            raise ValueError(f"too many requests: the limit is one every {1 / player.requests.rate:g} seconds")
        self._lobby.wake.set()

    async def _serve_requests(self) -> None:
        """Apart from `_listen`, which must go on reading: a request can take minutes."""
        while message := await self._asked.get():
            self._request = Request(self._lobby, self._seat()[0], self._player, self._socket)
            try:
                await self._request.serve(message)
            except ValueError as error:
                await self._complain(error)
            except (OSError, MemoryError, RuntimeError):  # a full disk or GPU is no reason to end the others' games
                LOG.exception("A player's request has failed")
                await self._complain("the server could not do that: its log says why")
            else:
                self._player.last_input = time.monotonic()
                self._lobby.wake.set()
                await self._send_status()
                await self._socket.send_json({"type": "done"})

    async def _complain(self, error: object) -> None:
        await self._socket.send_json({"type": "error", "message": str(error)})

    def _seat(self) -> tuple[Game, int]:
        if self._lobby.game is None or self._player.place is None:
            raise ValueError("you have no place yet")
        return self._lobby.game, self._player.place
