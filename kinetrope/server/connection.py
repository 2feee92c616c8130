"""One WebSocket, which carries all that is a player's own, so that no load balancer can part it from its world.

The server sends JSON, and two kinds of binary message: a frame behind `_FRAME`, and a file's part behind `_PART`.
"""

import asyncio
import logging
import struct
import time
from contextlib import suppress
from itertools import count
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from kinetrope.pipelines import CtrlInput
from kinetrope.server import messages
from kinetrope.server.games import Game
from kinetrope.server.lobby import Lobby
from kinetrope.server.messages import CHUNK

FAREWELL = 4000  # the closing code after which a page does not come back by itself
_FRAME = struct.Struct("<BBII")  # 0, its place in its step, the step, and the serial of the input that it answers
_PART = b"\x01"
_UNSEEN = 0.4  # seconds of video that may be on their way; the kernel's buffers alone would hold many more
_HEARTBEAT = 0.25


class Connection:
    def __init__(self, lobby: Lobby, socket: WebSocket) -> None:
        self._lobby, self._socket = lobby, socket
        self._tasks: list[asyncio.Task[None]] = []
        self._farewell, self._seen, self._has_seen = "", 0, asyncio.Event()

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            self._player = self._lobby.join(self._socket.query_params.get("player"), self._hang_up)
        except ConnectionRefusedError as refusal:
            return await self._socket.close(FAREWELL, str(refusal))
        self._tasks = [asyncio.create_task(each()) for each in (self._beat, self._listen, self._send_frames)]
        try:
            ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._hang_up(self._farewell)
            outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._farewell:
            with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):  # it has gone, or does not read
                await asyncio.wait_for(self._socket.close(FAREWELL, self._farewell), 5)
        elif not any(isinstance(outcome, WebSocketDisconnect) for outcome in outcomes):
            ended.pop().result()

    def _hang_up(self, farewell: str) -> None:
        """At once, so that it never touches a place or an encoder that has passed to someone else."""
        self._farewell, player = farewell, self._player
        for task in self._tasks:
            task.cancel()
        if player.hang_up == self._hang_up:
            player.hang_up, player.last_seen = None, time.monotonic()

    async def _beat(self) -> None:
        while True:
            await self._send_status()
            await asyncio.sleep(_HEARTBEAT)

    async def _send_status(self) -> None:
        lobby, player, game = self._lobby, self._player, self._lobby.game
        status: dict[str, Any] = {"type": "status", "state": "loading", "player": player.key}
        if game is not None:
            status |= {"kind": game.kind, "fps": game.fps, "speed": lobby.speed, "state": "ready"}
            status |= {
                "idle": lobby.idle - (time.monotonic() - player.last_seen),
                "has_picture": game.picture is not None,
            }
            if player.place is None:
                status |= {"state": "waiting", "ahead": lobby.line.index(player)}
            elif player.has_started:
                status["state"] = "paused" if player.is_paused else "playing"
        await self._socket.send_json(status)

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
                await self._socket.send_bytes(_FRAME.pack(0, index, step, serial) + packet)
                if player.has_frames.is_set():
                    break

    async def _listen(self) -> None:
        while True:
            try:
                if await self._receive() is not None:
                    raise ValueError("bad message: the server has not asked for a file")
            except ValueError as error:
                await self._socket.send_json({"type": "error", "message": str(error)})

    async def _receive(self, is_uploading: bool = False) -> bytes | None:
        """Obeys a text message, and returns a binary one."""
        event = await self._socket.receive()
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        part, player = event.get("bytes"), self._player
        if not (is_uploading and part is not None) and not player.messages.take():
            self._hang_up(f"This page sent more than the limit of {player.messages.rate:g} messages a second.")
        await asyncio.sleep(0)  # a flood is never waited for, and would keep everyone else from their turn
        if part is not None:
            return part
        message = messages.read_message(event["text"])
        if isinstance(message, messages.Seen):
            self._seen = message.step
            self._has_seen.set()
            return None
        player.last_seen = time.monotonic()
        if isinstance(message, messages.Control):
            CtrlInput(message.button).vector(self._seat()[0].buttons)  # or a bad key would fail the whole batch
            player.controller.update(message)
        elif isinstance(message, messages.Pause):
            player.is_paused = message.paused
            await self._send_status()
        elif is_uploading:
            raise ValueError("bad message: the rest of a file was due")
        else:
            await self._request(message)
        self._lobby.wake()
        return None

    async def _request(self, message: messages.Message) -> None:
        lobby, player, (game, place) = self._lobby, self._player, self._seat()
        if not player.requests.take():
            raise ValueError(f"too many requests: the limit is one every {1 / player.requests.rate:g} seconds")
        try:
            if isinstance(message, messages.Save):
                await self._save(game, place)
            elif isinstance(message, messages.Upload):
                await self._start(await self._upload(game, message))
            elif isinstance(message, messages.Prompt):
                context = await lobby.beside_steps(game.prepare, "prompt", message.text)
                steers = player.has_started and not message.restart
                await (lobby.between_steps(game.steer, place, context) if steers else self._start(context))
                player.controller.serial = message.serial
            else:
                await self._start(await lobby.beside_steps(game.prepare, "default", None))
        except (OSError, MemoryError, RuntimeError):  # a full disk or GPU is no reason to end anybody's game
            logging.getLogger("kinetrope.server").exception("A player's request has failed")
            raise ValueError("the server could not do that: its log says why") from None
        player.last_seen = time.monotonic()
        await self._send_status()
        await self._socket.send_json({"type": "done"})

    async def _start(self, opening: Any) -> None:
        player, (game, place) = self._player, self._seat()
        player.has_started = False  # and so it stays if this fails half-way
        await self._lobby.between_steps(game.start, place, opening)
        player.has_started, player.is_paused = True, False

    async def _upload(self, game: Game, upload: messages.Upload) -> Any:
        if upload.kind not in game.largest:
            raise ValueError(f"this model cannot start from a {upload.kind}")
        if upload.size > (largest := game.largest[upload.kind]):
            raise ValueError(f"the file is larger than the limit for a {upload.kind}, {largest / 2**20:,.0f} MiB")
        with TemporaryDirectory(prefix="kinetrope-") as folder:
            path = Path(folder, "upload")
            with path.open("wb") as file:
                await self._socket.send_json({"type": "send", "chunk": CHUNK})
                while left := upload.size - file.tell():
                    if (part := await self._receive(is_uploading=True)) is not None:
                        if len(part) != min(left, CHUNK):
                            raise ValueError(f"bad message: a part of {min(left, CHUNK)} bytes was due")
                        await asyncio.to_thread(file.write, part)
                        self._player.last_seen = time.monotonic()
            try:
                return await self._lobby.beside_steps(game.prepare, upload.kind, path)
            except ValueError as error:
                raise ValueError(str(error).replace(str(path), "the file")) from None

    async def _save(self, game: Game, place: int) -> None:
        if not self._player.has_started:
            raise ValueError("there is nothing to save yet")
        with TemporaryDirectory(prefix="kinetrope-") as folder:
            path, snapshot = Path(folder, "world"), await self._lobby.between_steps(game.snapshot, place)
            await self._lobby.beside_steps(snapshot.save, path)
            del snapshot  # a whole world's memory on the GPU
            await self._socket.send_json({"type": "file", "size": path.stat().st_size})
            with path.open("rb") as file:
                while part := await asyncio.to_thread(file.read, CHUNK):
                    await self._socket.send_bytes(_PART + part)
                    self._player.last_seen = time.monotonic()

    def _seat(self) -> tuple[Game, int]:
        if self._lobby.game is None or self._player.place is None:
            raise ValueError("you have no place yet")
        return self._lobby.game, self._player.place
