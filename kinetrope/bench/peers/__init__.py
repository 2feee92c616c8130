"""The one table of peers, the other implementations that are timed beside ours.

The command line's help reads it, so it does not import torch. The modules beside it have a function for each op with
peers of its own, which takes a problem of that op and gives their set-ups.
"""

from collections.abc import Callable, Collection
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from torch import Tensor

EAGER, COMPILE, OURS_COMPILED, COPY = "eager", "compile", "patched-compile", "copy"
UNQUANTISED, ROUTES = "unquantised", "routes"
ROUTE_PREFIX = "route:"  # and then its name, for each of those

# For each peer that a problem has, what sets it up and returns its function, or raises `Absent`.
SetUps = dict[str, Callable[[], Callable[..., Any]]]


class Peer(NamedTuple):
    marker: str  # matplotlib's
    description: str
    compiles: bool = False  # which takes seconds a case, so it runs only when asked for


PEERS = {
    EAGER: Peer("o", "plain PyTorch, which always runs"),
    COMPILE: Peer("s", "the same under torch.compile", compiles=True),
    "sdpa-cudnn": Peer("D", "SDPA on cuDNN"),
    "sdpa-flash": Peer("^", "SDPA on FlashAttention"),
    "cudnn-in-place": Peer("d", "sdpa-cudnn on an uncopied cache"),
    "flash-in-place": Peer("<", "sdpa-flash on an uncopied cache"),
    "varlen": Peer(">", "torch's packed FlashAttention"),
    "flex": Peer("v", "FlexAttention, compiled", compiles=True),
    "flash-attn": Peer("P", "flash-attn's attention and RoPE"),
    "liger": Peer("*", "Liger's norms and RoPE"),
    "grouped-mm": Peer("h", "torch's grouped_mm"),
    UNQUANTISED: Peer("8", "our own call without 8 bits"),
    "torchao": Peer("H", "torchao's 8-bit linear layer, compiled", compiles=True),
    "sage": Peer("1", "SageAttention"),
    OURS_COMPILED: Peer("X", "a patched block, compiled", compiles=True),
    COPY: Peer("p", "a copy of as many bytes"),
    ROUTES: Peer("+", "each route that auto did not take, on a GPU"),
}


class Absent(Exception):
    """This peer cannot run here."""


def choose_peers(names: Collection[str]) -> Collection[str]:
    for name in names:
        if name not in ("all", *PEERS):
            raise ValueError(f"unknown peer {name!r}. The peers are {', '.join(PEERS)}, or all")
    return list(PEERS) if "all" in names else names or [name for name, peer in PEERS.items() if not peer.compiles]


def absent(reason: str) -> Callable[[], NoReturn]:
    """The set-up of a peer that never runs."""

    def set_up() -> NoReturn:
        raise Absent(reason)

    return set_up


def installed(name: str, x: "Tensor", function: str | None = None) -> ModuleType:
    """A module that has this function. flash-attn-4, for one, installs a `flash_attn` without those of 2."""
    need_gpu(x)
    try:
        module = import_module(name)
    except ImportError:
        raise Absent("not installed") from None
    if function and not hasattr(module, function):
        raise Absent(f"as the installed {name} has no {function}")
    return module


def need_gpu(x: "Tensor") -> None:
    if not x.is_cuda:
        raise Absent("needs a GPU")
