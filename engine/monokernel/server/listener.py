"""The listening socket, whose options every connection inherits."""

import socket

from .settings import ServerError

# A client that takes none of its answer for this long is dropped, which frees what was buffered for it.
STALLED_READER_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: a name that can't be encoded.
        raise ServerError(f"Can't listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    # asyncio leaves Nagle's algorithm on for a socket made this way, and a small event would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
