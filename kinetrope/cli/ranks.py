"""A command under torchrun. Every rank runs the model, and the first alone reads, writes, serves and speaks."""

import copy
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from kinetrope.cli.display import printable

if TYPE_CHECKING:
    import torch

_PATIENCE = 5  # seconds from a signal until a rank that is stuck in a collective is ended without it
_end: Callable[[BaseException], NoReturn] | None = None  # while there are several ranks


def is_first() -> bool:
    return _end is None or os.environ["RANK"] == "0"


@contextmanager
def together(cause_of: Callable[[Exception], str | None]) -> Iterator[None]:
    """Joins torchrun's other processes, if it has any. The block then ends the process, and torchrun the others.

    Either way SIGTERM ends it by an exception, as Ctrl-C does, so that a video is closed.
    """
    global _end
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        earlier = signal.signal(signal.SIGTERM, _raise_exit)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)
        return
    import torch
    import torch.distributed as dist

    if (gpu := int(os.environ["LOCAL_RANK"])) < torch.cuda.device_count():
        torch.cuda.set_device(gpu)
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"kinetrope/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    # The others wait in a collective for as long as a server has no players.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(days=365))
    _end = partial(_exit, store, cause_of)
    if rank:
        sys.stdout = sys.stderr = open(os.devnull, "w")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _raise_exit)
    # Python runs no handler while this thread waits in C, but writes the signal's number here at once.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    threading.Thread(target=_end_if_stuck, args=(signals, _end), daemon=True).start()
    try:
        try:
            yield
        except SystemExit as stop:  # as typer ends every command
            if not stop.code:
                dist.all_reduce(torch.zeros(1, device="cpu"))  # a barrier that needs no GPU
            raise
    except BaseException as error:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        _end(error)


def _raise_exit(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


def _end_if_stuck(signals: int, end: Callable[[BaseException], NoReturn]) -> None:
    number = os.read(signals, 1)[0]
    time.sleep(_PATIENCE)
    end(SystemExit(128 + number))


def _exit(store: Any, cause_of: Callable[[Exception], str | None], error: BaseException) -> NoReturn:
    """The first cause that any rank has met is the one that is told, since the others follow from it."""
    status = error.code if isinstance(error, SystemExit) else 2 if isinstance(error, Exception) else 130
    cause = "interrupted" if status in (129, 130, 143) else ""
    if isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error)):
        cause = f"lost contact with another rank: {str(error).splitlines()[0]}"
    elif isinstance(error, Exception):
        cause = cause_of(error) or f"rank {os.environ['RANK']} failed:\n{''.join(traceback.format_exception(error))}"
    with suppress(RuntimeError):  # torchrun has gone, and its store with it
        cause = cause and store.compare_set("cause", "", cause).decode()
    if cause:
        print(f"kinetrope: {printable(cause, lines=True)}", file=sys.stderr)
    elif status and not is_first():
        time.sleep(_PATIENCE)  # bad usage, which the first rank is about to print
    sys.stdout.flush()
    os._exit(int(status or 0))  # tearing NCCL down can hang, after a failure or while its graphs live


def mesh_for(device: "torch.device") -> Any:
    """All the ranks, or None for a command that runs alone."""
    if _end is None:
        return None
    from torch.distributed.device_mesh import init_device_mesh

    if device.type == "cuda" and device.index != int(os.environ["LOCAL_RANK"]):
        raise ValueError("each rank needs a GPU of its own: lower --nproc-per-node, and name none with --device")
    return init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))


def from_first(make: Callable[[], Any]) -> Any:
    """What `make` returns on the first rank, the only one that calls it. Tensors in it must be on the CPU."""
    box = [make() if is_first() else None]
    if _end is not None:
        import torch

        torch.distributed.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    return box[0]


def leading(target: Any, *methods: str) -> Any:
    """A twin of `target`, whose calls of these methods the other ranks make too. Those never return from here."""
    if (end := _end) is None:
        return target
    while not is_first():
        name, arguments = from_first(tuple)
        getattr(target, name)(*arguments)

    def call(name: str, *arguments: Any) -> Any:
        try:
            from_first(lambda: (name, arguments))
            return getattr(target, name)(*arguments)
        except Exception as error:  # the ranks are out of step, and cannot go on
            end(error)

    twin = copy.copy(target)
    vars(twin).update({name: partial(call, name) for name in methods})
    return twin
