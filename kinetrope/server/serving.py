"""Running the app on uvicorn."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from kinetrope.server.messages import CHUNK

# Video does not deflate, and an access log would hold the token.
_SETTINGS: dict[str, Any] = {"ws_max_size": CHUNK, "ws_per_message_deflate": False, "access_log": False}


@contextmanager
def serving(app: ASGIApp, host: str, port: int) -> Iterator[str]:
    """Yields its address. It has a thread of its own, so the page answers while the caller loads a model."""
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
