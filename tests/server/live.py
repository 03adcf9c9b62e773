"""A real server on loopback, in a thread."""

import json
import socket
import ssl
import threading
import time
from contextlib import closing, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from monokernel.server import ServerSettings
from monokernel.server.listener import listen, url
from monokernel.server.run import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Unused. A default one loads every certificate, for each client.


@contextmanager
def running(state, listener=None, **settings):
    """Yields a client. The socket is on loopback whatever host the settings name."""
    with in_thread(Server(ServerSettings(**{"drain_seconds": 0, **settings}), state), listener) as client:
        yield client


@contextmanager
def in_thread(server, listener=None):
    """A listener that is given stays open, for the next server."""
    with listener.dup() if listener else listen("127.0.0.1", 0) as own, connect(url(own)) as client:
        thread = threading.Thread(target=server.run, args=([own],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(address):
    return httpx.Client(base_url=address, timeout=60, trust_env=False, verify=_TLS)


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def send(client, body, path=CHAT):
    """A connection that has sent a request, and reads nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", client.base_url.port))
    content = json.dumps(body)
    connection.sendall(f"POST {path} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    return closing(connection)


def metric(client, name, **labels):
    samples = (s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples)
    return sum(s.value for s in samples if s.name == f"monokernel_{name}" and s.labels.items() >= labels.items())


def events(text):
    """The objects in a whole stream of server-sent events."""
    *blocks, done, after = text.split("\n\n")
    assert (done, after) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def ignored(response):
    assert response.status_code == 200, response.text
    return response.headers.get("monokernel-ignored", "").replace(",", "").split()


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
