"""What `kinetrope play`'s server adds to a model's time, and whether its memory stays flat.

    python -m scripts.play_bench latency
    python -m scripts.play_bench memory --minutes 10

The server has a process of its own, with a stub that takes 25 ms a step. The clients are here, on loopback.
"""

import ctypes
import mmap
import multiprocessing
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
import typer
from websockets import ConnectionClosed

from kinetrope.server import PlayApp
from kinetrope.server.app import serving
from scripts.play_client import Client, Frame, Stub

STEP = 0.025
commands = typer.Typer(add_completion=False)


class TimedStub(Stub):
    """Tells when the step began that first had a key. `perf_counter` is one clock for all of a machine's processes."""

    began: Connection
    has_key = False

    def step(self, places: Any, controls: Any) -> Any:
        had_key, self.has_key = self.has_key, any(control.button for control in controls)
        if self.has_key and not had_key:
            self.began.send(time.perf_counter())
        return super().step(places, controls)


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _allocated() -> int:
    """The bytes that malloc has handed out. Resident memory also counts freed frames, which glibc gives back late."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # in mappings of their own, and in its heaps


def _serve(places: int, size: tuple[int, int], pipe: Connection) -> None:
    torch.set_num_threads(1)
    app, stub = PlayApp(idle=3600), TimedStub(places, size, STEP)
    stub.began = pipe
    app.load(stub)  # type: ignore[arg-type]
    with serving(app, "127.0.0.1", 0) as address:
        pipe.send(f"{address}/{app.token}/")
        while pipe.recv():
            pipe.send(_allocated())


@contextmanager
def _server(places: int, size: tuple[int, int]) -> Iterator[tuple[str, Connection, int | None]]:
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(places, size, theirs), daemon=True)
    process.start()
    yield pipe.recv(), pipe, process.pid
    process.kill()


def _watch(client: Client, seconds: float) -> int:
    """Returns how many frames came, as soon as that time is up."""
    end, frames = time.perf_counter() + seconds, 0
    while (left := end - time.perf_counter()) > 0:
        try:
            frames += isinstance(client.receive(timeout=left), Frame)
        except TimeoutError:
            break
    return frames


def _spread(seconds: list[float]) -> str:
    return f"median {1e3 * median(seconds):5.1f} ms, 95th percentile {1e3 * quantiles(seconds, n=20)[-1]:5.1f} ms"


@commands.command()
def latency(presses: int = 200) -> None:
    """From sending a key, at a random moment, to the end of its first frame, at 720p."""
    chance = random.Random(0)
    for players in (1, 2):
        with _server(players, (720, 1280)) as (link, began, _), ExitStack() as stack:
            clients = [stack.enter_context(Client(link)) for _ in range(players)]
            for client in clients:
                client.start()
            for other in clients[1:]:
                threading.Thread(target=_watch_until_closed, args=(other,), daemon=True).start()
            waits, rests = [], []
            for serial in range(1, presses + 1):
                _watch(clients[0], chance.uniform(0.2, 0.2 + 1 / 15))
                sent = time.perf_counter()
                clients[0].send("control", serial=serial, button=["W"])
                while clients[0].frame().serial < serial:
                    pass
                came, start = time.perf_counter(), began.recv()
                clients[0].send("control", serial=serial)
                waits.append(start - sent)
                rests.append(came - start - STEP)
        added = [wait + rest for wait, rest in zip(waits, rests, strict=True)]
        print(f"{players} playing, beyond the step's {1e3 * STEP:g} ms: {_spread(added)}")
        print(f"    from the key to the start of its step: {_spread(waits)}")
        print(f"    from the step's end to its first frame: {_spread(rests)}")


def _watch_until_closed(client: Client) -> None:
    with suppress(ConnectionClosed):
        _watch(client, 10**6)


def _come_and_go(link: str, chance: random.Random, visits: list[float]) -> None:
    """Half of the visits go on with the last one's world. Of the others, the place is held until its grace ends."""
    key = ""
    while True:
        with suppress(ConnectionClosed, OSError), Client(link, key if chance.random() < 0.5 else "") as client:
            while client.status.get("state") not in ("ready", "playing"):
                client.receive()
            client.send("start")
            visits.append(_watch(client, seconds := chance.uniform(2, 20)) / seconds)
            key = client.status["player"]
        time.sleep(chance.uniform(0, 2))


def _stall(link: str) -> None:
    """Claims to have seen everything and reads nothing, which fills every buffer. It comes back when it is cut off."""
    key = ""
    while True:
        with suppress(ConnectionClosed, OSError), Client(link, key, max_queue=1, ping_interval=None) as client:
            while client.status.get("state") not in ("ready", "playing"):
                client.receive()
            key = client.status["player"]
            client.send("start")
            for _ in range(40):
                client.send("seen", step=2**32 - 1)
                time.sleep(1)


@commands.command()
def memory(minutes: int = 10) -> None:
    """Eight places at 360p: one player stays, one stops reading, and eight come and go. It needs glibc."""
    visits: list[float] = []
    with _server(8, (360, 640)) as (link, pipe, pid), Client(link) as steady:
        steady.start()
        threading.Thread(target=_stall, args=(link,), daemon=True).start()
        for seed in range(8):
            threading.Thread(target=_come_and_go, args=(link, random.Random(seed), visits), daemon=True).start()
        for minute in range(1, minutes + 1):
            frames = _watch(steady, 60)
            resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
            pipe.send("memory")
            sizes = f"{pipe.recv() / 2**20:.0f} MiB allocated, {resident / 2**20:.0f} resident"
            print(f"minute {minute}: {sizes}, {frames / 60:.1f} frames a second, {len(visits)} visits", flush=True)


if __name__ == "__main__":
    commands()
