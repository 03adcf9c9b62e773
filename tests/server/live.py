"""A real server on loopback, in a thread."""

import json
import threading
import time
from contextlib import contextmanager

import httpx

from monokernel.server import ServerSettings
from monokernel.server.listener import listen, url
from monokernel.server.run import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}


@contextmanager
def running(state, **settings):
    """Yields a client. The socket is on loopback whatever host the settings name."""
    server = Server(ServerSettings(**{"drain_seconds": 0, **settings}), state)
    with listen("127.0.0.1", 0) as listener, connect(url(listener)) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(address):
    return httpx.Client(base_url=address, timeout=60, trust_env=False)


def events(text):
    """The objects in a whole stream of server-sent events."""
    *blocks, done, after = text.split("\n\n")
    assert (done, after) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["message"]
    assert error["type"]
    return error


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
