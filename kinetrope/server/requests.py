"""What a player asks of the model: starting, steering, saving and loading, with the files that go with them."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from starlette.websockets import WebSocket

from kinetrope.server.games import Game
from kinetrope.server.lobby import Lobby, Player
from kinetrope.server.messages import CHUNK, PART, Message, Prompt, Save, Upload


class Request:
    """One such message, from a player who has a place. A ValueError is for that player to read."""

    def __init__(self, lobby: Lobby, game: Game, player: Player, socket: WebSocket) -> None:
        self._lobby, self._game, self._player, self._socket = lobby, game, player, socket
        self.parts: asyncio.Queue[bytes] | None = None  # while a file is due

    async def serve(self, message: Message) -> None:
        player = self._player
        if isinstance(message, Save):
            await self._save()
        elif isinstance(message, Upload):
            await self._start(opening := await self._receive(message))
            player.opening = opening if message.kind == "picture" else player.opening
        elif isinstance(message, Prompt):
            await self._start(opening := await self._prepare("prompt", message.text), afresh=not player.has_started)
            player.opening, player.controller.serial = opening, message.serial
        else:
            await self._start(await self._prepare("default", None) if player.opening is None else player.opening)

    async def _prepare(self, kind: str, content: Any) -> Any:
        return await self._lobby.beside_steps.run(self._game.prepare, kind, content)

    async def _start(self, opening: Any, afresh: bool = True) -> None:
        player, seed = self._player, next(self._lobby.seeds) if afresh else None
        try:
            await self._lobby.between_steps.run(self._game.start, player.place, opening, seed)
        except Exception:
            player.has_started = False
            raise
        player.has_started, player.is_paused = True, player.is_paused and not afresh

    async def _receive(self, upload: Upload) -> Any:
        if upload.kind not in self._game.largest:
            raise ValueError(f"this model cannot start from a {upload.kind}")
        if upload.size > (largest := self._game.largest[upload.kind]):
            raise ValueError(f"the file is larger than the limit for a {upload.kind}, {largest / 2**20:,.0f} MiB")
        async with _scratch_file() as path:
            self.parts = parts = asyncio.Queue[bytes](1)
            try:
                await self._socket.send_json({"type": "send", "chunk": CHUNK})
                with path.open("wb") as file:
                    while due := min(upload.size - file.tell(), CHUNK):
                        if len(part := await parts.get()) != due:
                            raise ValueError(f"bad message: a part of {due} bytes was due")
                        await asyncio.to_thread(file.write, part)
                        self._player.last_input = time.monotonic()
            finally:
                self.parts = None
                if parts.full():
                    parts.get_nowait()  # the connection may be waiting to put in the next
            try:
                return await self._prepare(upload.kind, path)
            except ValueError as error:
                raise ValueError(str(error).replace(str(path), "the file")) from None

    async def _save(self) -> None:
        if "world" not in self._game.largest:
            raise ValueError("only a world can be saved")
        if not self._player.has_started:
            raise ValueError("there is nothing to save yet")
        async with _scratch_file() as path:
            snapshot = await self._lobby.between_steps.run(self._game.snapshot, self._player.place)
            await self._lobby.beside_steps.run(snapshot.save, path)
            del snapshot  # a whole world's memory on the GPU
            await self._socket.send_json({"type": "file", "size": path.stat().st_size})
            with path.open("rb") as file:
                while part := await asyncio.to_thread(file.read, CHUNK):
                    await self._socket.send_bytes(PART + part)
                    self._player.last_input = time.monotonic()


@asynccontextmanager
async def _scratch_file() -> AsyncIterator[Path]:
    folder = tempfile.mkdtemp(prefix="kinetrope-")
    try:
        yield Path(folder, "file")
    finally:  # in a thread, since unlinking a world takes several frames' time
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)
