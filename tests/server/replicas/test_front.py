"""The front and real workers in one process. Their handles stand in for Ray's; on_ray.py has the real ones."""

import asyncio
import itertools
import json
import threading
from contextlib import ExitStack, aclosing, closing, contextmanager
from types import SimpleNamespace

import openai.types.responses
import pytest

from monokernel.errors import DeviceLostError, ModelError
from monokernel.server import ServerSettings
from monokernel.server.api.core.limits import BODY_BYTES
from monokernel.server.replicas import pool, worker
from monokernel.server.replicas.front import front_app
from monokernel.server.run import DrainingServer
from tests.server.live import (
    CHAT,
    HI,
    MESSAGES,
    RESPONSES,
    TEXT,
    connect,
    error_of,
    events,
    in_thread,
    metric,
    send,
    wait_until,
)
from tests.support.scripted import ScriptedBackend, scripted_engine

ENDLESS = {"seed": 1, "stream": True}
LOST_DEVICE = {"seed": 2}
BODIES = {
    CHAT: HI,
    TEXT: {"prompt": "Hi", "max_tokens": 5000},
    MESSAGES: {**HI, "max_tokens": 5000},
    RESPONSES: {"input": "Hi"},
    "/infill": {"input_prefix": "Hi", "input_suffix": ""},
}


class Call:
    """A streaming call, which raises once its process is dead."""

    def __init__(self, handle, method, arguments):
        self._items = asyncio.Queue()
        self._task = asyncio.create_task(self._run(getattr(handle.worker, method)(*arguments)))
        self._task.add_done_callback(lambda _: self._items.put_nowait(None))
        handle.calls.append(self._task)
        self.cancel = self._task.cancel

    async def _run(self, items):
        async with aclosing(items):
            async for item in items:
                self._items.put_nowait(item)

    async def __aiter__(self):
        while item := await self._items.get():
            yield item
        if self._task.cancelled():
            raise ConnectionError("The actor died")


class Handle:
    """Its model says the replica's number. After `kill`, the next one loads until `may_load` is set."""

    def __init__(self, index, max_queue=64, load_error=None):
        self.index, self.max_queue, self.load_error = index, max_queue, load_error
        self.calls, self.may_load = [], threading.Event()
        self.may_load.set()
        self.worker = worker.Worker(self._load, (), index)
        self.report = SimpleNamespace(remote=lambda: self.worker.report())
        self.reports = SimpleNamespace(remote=lambda: Call(self, "reports", ()))
        self.answer = SimpleNamespace(remote=lambda *arguments: Call(self, "answer", arguments))

    def options(self, stream):
        return self

    def kill(self):
        self.may_load.clear()
        self.worker = worker.Worker(self._load, (), self.index)
        calls, self.calls = self.calls, []
        calls[0].get_loop().call_soon_threadsafe(lambda: [call.cancel() for call in calls])

    def _load(self, progress):
        progress("Compiling", 0, 1)
        self.may_load.wait()
        if self.load_error:
            raise self.load_error
        self.backend = ScriptedBackend(self._script, rate=500)
        return scripted_engine(self.backend, max_queue=self.max_queue)

    def _script(self, job):
        scripts = {1: itertools.repeat(ord(str(self.index))), 2: [DeviceLostError("The GPU is gone")]}
        return scripts.get(job.sampling.seed, str(self.index))


@pytest.fixture(autouse=True)
def _leave_this_process_as_it_is(monkeypatch):
    for name in ("bind_replica_to_loopback", "prepare_process"):
        monkeypatch.setattr(worker, name, lambda: None)
    monkeypatch.setattr("monokernel.server.run.freeze_garbage_collector", lambda: None)
    for module in (worker, pool):
        monkeypatch.setattr(module, "REPORT_SECONDS", 0.02)


@contextmanager
def fronting(handles, *, wait=True, **options):
    settings, replicas = ServerSettings(drain_seconds=0, **options), pool.Pool("")
    app = front_app(settings, replicas, lambda: replicas.watch(handles))
    with in_thread(DrainingServer(settings, replicas, app)) as client:
        wait_until(lambda: not wait or sum(replica.ready for replica in replicas.replicas) == len(handles))
        yield client, replicas


@pytest.fixture
def handles():
    return [Handle(0), Handle(1)]


@pytest.fixture
def client(handles):
    with fronting(handles) as (client, _):
        yield client


def answerer(client, path, body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    match response.json():
        case (
            {"choices": [{"text": text} | {"message": {"content": text}}]}
            | {"output": [{"content": [{"text": text}]}]}
            | {"content": [{"text": text}] | text}
        ):
            return int(text)


def turns(name, count):
    messages = [{"role": "user", "content": f"I am {name}"}]
    for turn in range(count - 1):
        messages += [{"role": "assistant", "content": "0"}, {"role": "user", "content": f"Question {turn}"}]
    return messages


def as_claude_code_sends(name, count):
    """The billing line changes, and the last message is a list that has the cache marker."""
    *earlier, last = turns(name, count)
    marked = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {count}", "Be brief.")]
    return {"system": system, "messages": [*earlier, {**last, "content": marked}], "max_tokens": 9}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda name, count: {"messages": [{"role": "system", "content": "Be brief."}, *turns(name, count)]}),
        (CHAT, lambda name, count: {"messages": [{"role": "system", "content": name}, *turns("anyone", count)]}),
        (MESSAGES, as_claude_code_sends),
        (RESPONSES, lambda name, count: {"input": turns(name, count) if count > 1 else f"I am {name}"}),
        (TEXT, lambda name, count: {"prompt": name * 100 * count}),
        (TEXT, lambda name, count: {"prompt": [[ord(name)] * 100 * count]}),
        ("/infill", lambda name, count: {"input_prefix": name * 200 + str(count) * 90, "input_suffix": ""}),
    ],
)
def test_new_conversations_take_turns_and_each_returns_to_its_replica(client, path, body):
    homes = {name: answerer(client, path, body(name, 1)) for name in "abcd"}
    assert list(homes.values()) == [0, 1, 0, 1]
    for count, order in ((2, "acbd"), (3, "dbac")):
        assert {name: answerer(client, path, body(name, count)) for name in order} == homes


@pytest.mark.parametrize(("max_queue", "most"), [(64, 4), (1, 2)])
def test_a_conversation_moves_when_its_replica_is_far_busier_or_full(max_queue, most):
    with fronting([Handle(0, max_queue), Handle(1)]) as (client, replicas), ExitStack() as streams:
        assert answerer(client, CHAT, {"messages": turns("a", 1)}) == 0
        for _ in range(most + 1):
            streams.enter_context(client.stream("POST", CHAT, json={"messages": turns("a", 2), **ENDLESS}))
        assert [len(replica.requests) for replica in replicas.replicas] == [most, 1]


def test_a_full_server_refuses_as_one_engine_does():
    with fronting([Handle(0, 0), Handle(1, 0)]) as (client, _), ExitStack() as streams:
        for _ in range(2):
            assert streams.enter_context(client.stream("POST", CHAT, json={**HI, **ENDLESS})).status_code == 200
        assert error_of(client.post(CHAT, json=HI), 429)["code"] == "queue_full"


def test_a_stored_response_is_found_on_its_replica_until_that_dies(client, handles):
    ids = [client.post(RESPONSES, json={"input": "Hi"}).json()["id"] for _ in range(2)]
    for index in (1, 1, 0, 0):
        following = {"input": "More", "previous_response_id": ids[index]}
        assert answerer(client, RESPONSES, following) == index
        assert client.post(f"{RESPONSES}/input_tokens", json=following).status_code == 200
        assert client.get(f"{RESPONSES}/{ids[index]}").json()["id"] == ids[index]
    assert client.delete(f"{RESPONSES}/{ids[1]}").json()["deleted"]
    handles[0].kill()
    wait_until(lambda: metric(client, "replicas_ready") == 1)
    for lost in (*ids, "resp_ffff0", "nonsense"):
        refusal = error_of(client.post(RESPONSES, json={"input": "More", "previous_response_id": lost}))
        assert refusal["code"] == "previous_response_not_found"
        error_of(client.get(f"{RESPONSES}/{lost}"), 404)


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_whose_replica_dies_ends_in_its_protocols_error(client, handles, path):
    with client.stream("POST", path, json={**BODIES[path], **ENDLESS}) as response:
        wait_until(lambda: handles[0].backend.produced > 30)
        handles[0].kill()
        text = response.read().decode()
    if path in (CHAT, TEXT):
        last = events(text)[-1]
    else:
        *earlier, last = (json.loads(block.partition("data: ")[2]) for block in text.split("\n\n")[:-1])
    if path == RESPONSES:
        failed = openai.types.responses.ResponseFailedEvent.model_validate(last)
        assert (failed.sequence_number, failed.response.id) == (len(earlier), earlier[0]["response"]["id"])
        assert failed.response.status == "failed"
    assert (path == MESSAGES) == ("event: error\n" in text)
    assert "died" in last.get("response", last)["error"]["message"]
    assert metric(client, "requests_total", route=path, status="503") == 1


def test_the_others_go_on_and_counters_outlive_a_replica(client, handles):
    assert [answerer(client, CHAT, HI) for _ in range(4)] == [0, 1, 0, 1]
    assert (metric(client, "completion_tokens_total"), metric(client, "first_token_seconds_count")) == (8, 4)
    with send(client, {**HI, "seed": 1}) as whole:
        wait_until(lambda: handles[0].backend.running)
        assert metric(client, "requests_open") == 1
        handles[0].kill()
        assert whole.makefile("rb").readline().split()[1] == b"503"
    wait_until(lambda: metric(client, "replicas_replaced_total") == 1)
    assert [answerer(client, CHAT, HI) for _ in range(2)] == [1, 1]
    assert client.get("/health").status_code == 200
    handles[0].may_load.set()
    wait_until(lambda: metric(client, "replicas_ready") == 2)
    assert answerer(client, CHAT, HI) == 0
    names = ("completion_tokens_total", "requests_total", "requests_open", "ready", "engine_info")
    assert [metric(client, name) for name in names] == [14, 8, 0, 1, 1]


def test_a_replica_that_loses_its_device_gets_no_more_requests_and_fails_its_health_check(client, handles):
    assert "The GPU is gone" in error_of(client.post(CHAT, json={**HI, **LOST_DEVICE}), 503)["message"]
    wait_until(lambda: metric(client, "replicas_ready") == 1)
    assert [answerer(client, CHAT, HI) for _ in range(2)] == [1, 1]
    asyncio.run(handles[1].worker.check_health())
    with pytest.raises(RuntimeError, match="The GPU is gone"):
        asyncio.run(handles[0].worker.check_health())


def test_the_load_shows_in_health_and_its_failure_ends_the_server():
    handle = Handle(0, load_error=ModelError("config.json is missing"))
    handle.may_load.clear()
    with fronting([handle], wait=False) as (client, replicas):
        wait_until(lambda: "still loading (Compiling)" in error_of(client.post(CHAT, json=HI), 503)["message"])
        assert (client.get("/health").json(), metric(client, "ready")) == ({"status": "loading"}, 0)
        handle.may_load.set()
        wait_until(lambda: client.get("/health").json() == {"status": "failed"})
        assert str(replicas.error) == "config.json is missing"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(client, handles, stream):
    with send(client, {**HI, **ENDLESS, "stream": stream}):
        wait_until(lambda: handles[0].backend.running)
    wait_until(lambda: metric(client, "requests_total", status="499") == 1)
    assert handles[0].backend.jobs[0].cancelled.is_set()
    assert metric(client, "requests_total") == 1


def test_answers_that_outlast_the_drain_end_in_an_error(handles):
    with fronting(handles) as (own, _):
        client = connect(own.base_url)
        reply = client.send(client.build_request("POST", CHAT, json={**HI, **ENDLESS}), stream=True)
    with closing(client):
        assert "shutting down" in events(reply.read().decode())[-1]["error"]["message"]


def test_the_key_and_the_limits_hold_at_the_front(handles):
    with fronting(handles, api_key="secret") as (client, _):
        assert client.get("/health").status_code == 200
        for path in ("/metrics", "/v1/models", "/"):
            error_of(client.get(path), 401)
        client.headers["x-api-key"] = "secret"
        assert client.get("/v1/models").json()["data"][0]["id"] == "scripted"
        assert "no playground" in error_of(client.get("/"), 404)["message"]
        error_of(client.get("/v1/models", headers={"Origin": "http://other.test"}), 403)
        assert error_of(client.post(CHAT, content=iter([b" " * (BODY_BYTES + 1)])), 413)["code"] == "body_too_large"


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b'{"messages": 3}',
        b'{"messages": [null, {"role": [], "content": [{"text": 1}, []]}]}',
        b'{"prompt": [[[{}]]], "input_extra": {}, "previous_response_id": null}',
        b'{"previous_response_id": {}}',
    ],
)
def test_a_bad_body_gets_the_engines_own_refusal(client, body):
    assert error_of(client.post(CHAT, content=body))["code"]


def test_an_event_that_comes_in_pieces_arrives_whole(client):
    body = {"prompt": "a" * 4000, "echo": True, "logprobs": 20, "max_tokens": 1}
    streamed, whole = (client.post(TEXT, json={**body, "stream": stream}) for stream in (True, False))
    assert len(streamed.content) > 1 << 19
    assert events(streamed.text)[0]["choices"][0]["text"][:4000] == whole.json()["choices"][0]["text"][:4000]
