"""`serve --replicas 2` with a tiny model. The tests share one cluster, in order; test_on_ray.py runs them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.server.live import CHAT, HI, MESSAGES, RESPONSES, TEXT, connect, error_of, events, metric, wait_until

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("Ray runs only in a network namespace that has nothing but loopback", allow_module_level=True)

ROOT = Path(__file__).parents[3]
KEY = "a-key-for-this-run"
PATIENCE = 180


def saying(letter, tokens):
    return {"logit_bias": {ord(letter): 100}, "max_tokens": tokens}


@contextmanager
def serving(folder, *arguments, **environment):
    command = [sys.executable, ROOT / "app.py", "--port", "0", "--api-key", KEY, *arguments]
    shared = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": "a-token-for-this-run"}  # A second server joins the cluster.
    with tempfile.NamedTemporaryFile("r") as file, open(file.name, "w") as stderr:
        process = subprocess.Popen(command, env={**os.environ, **shared, **environment}, stderr=stderr)
        try:
            yield SimpleNamespace(process=process, log=Path(file.name).read_text, folder=folder)
        finally:
            process.kill()
            print(file.read())


@pytest.fixture(scope="module")
def server():
    model = ["--model", os.environ["MONOKERNEL_TINY_MODEL"]]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # Short, since it holds Unix sockets.
        serving(folder, *model, "--replicas", "2", CUDA_VISIBLE_DEVICES="") as server,
    ):
        wait_until(lambda: "Ready: " in server.log() or server.process.poll() is not None, PATIENCE)
        assert server.process.poll() is None, server.log()
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(re.search(r"Listening on (\S+)", server.log())[1]) as client:
        client.headers["x-api-key"] = KEY
        yield client


def processes():
    """The command line of each in this namespace, by its id."""
    found, ours = {}, os.readlink("/proc/self/ns/net")
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(folder / "ns/net") == ours:
                found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
    return found


def replicas():
    return sorted(pid for pid, command in processes().items() if command.startswith("ray::ServeReplica"))


def ray_address(server, service):
    (file,) = Path(server.folder).glob(f"ray/session_latest/{service}_port_*")
    return f"127.0.0.1:{file.read_text()}"


def listening():
    table = subprocess.run(["ss", "-Hltun"], capture_output=True, text=True, check=True).stdout
    return [line.split()[4].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in table.splitlines()]


def attempts_to_leave():
    """The namespace's count of connections and packets for which it had no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


class Talker:
    """Holds conversations of four turns, in which the model says only this talker's letter."""

    def __init__(self, client, letter):
        self.client, self.letter = client, letter
        self.answered, self.failed, self.tokens, self.hits = 0, 0, 0, []

    def converse(self, number):
        messages, before = [], 0
        while len(messages) < 8:
            question = {"role": "user", "content": f"{self.letter}{number}"}
            if usage := self._ask([*messages, question]):
                if messages:
                    self.hits.append(usage["prompt_tokens_details"]["cached_tokens"] >= before)
                messages += [question, {"role": "assistant", "content": self.letter * 12}]
                before = usage["prompt_tokens"]

    def _ask(self, messages):
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        response = self.client.post(CHAT, json={**body, **saying(self.letter, 12)})
        *chunks, last = events(response.text) if response.status_code == 200 else [response.json()]
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert len({chunk["id"] for chunk in chunks}) <= 1
        if "error" in last:
            assert "died" in last["error"]["message"]
            assert text == self.letter * len(text)
            self.failed += 1
            return None
        assert text == self.letter * 12
        self.answered, self.tokens = self.answered + 1, self.tokens + last["usage"]["completion_tokens"]
        return last["usage"]


def test_each_protocol_is_answered_with_the_key_alone_and_counted(client):
    assert client.get("/health", headers={"x-api-key": ""}).json() == {"status": "ok"}
    error_of(client.post(CHAT, json=HI, headers={"x-api-key": "wrong"}), 401)
    assert client.post(CHAT, json={**HI, **saying("a", 3)}).json()["choices"][0]["message"]["content"] == "aaa"
    assert client.post(MESSAGES, json={**HI, **saying("b", 3)}).json()["content"][0]["text"] == "bbb"
    asked = {"input": "Hi", "logit_bias": {ord("c"): 100}, "max_output_tokens": 3}
    firsts = [client.post(RESPONSES, json=asked).json() for _ in range(2)]
    assert len({first["id"][:9] for first in firsts}) == 2
    for first in reversed(firsts):
        second = client.post(RESPONSES, json={**asked, "previous_response_id": first["id"]}).json()
        assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"]
    assert (metric(client, "requests_total", status="200"), metric(client, "completion_tokens_total")) == (6, 18)


def test_replicas_have_the_priority_of_their_server(server):
    own = os.getpriority(os.PRIO_PROCESS, server.process.pid)
    assert [os.getpriority(os.PRIO_PROCESS, pid) for pid in replicas()] == [own, own]


def test_a_disconnect_cancels(client):
    with client.stream("POST", TEXT, json={"prompt": "Hi", "stream": True, **saying("a", 1000)}) as response:
        next(response.iter_lines())
    wait_until(lambda: metric(client, "requests_total", status="499") == 1)
    assert metric(client, "requests_open") == 0
    assert metric(client, "completion_tokens_total") < 1000


def test_a_replica_that_is_killed_under_load_loses_nothing_silently_and_is_replaced(client):
    talkers = [Talker(client, letter) for letter in "wxyz"]
    counted = {status: metric(client, "requests_total", status=status) for status in ("200", "503")}

    def talk(talker):
        for number in range(8):
            talker.converse(number)

    with ThreadPoolExecutor(4) as threads:
        talking = [threads.submit(talk, talker) for talker in talkers]
        wait_until(lambda: sum(talker.answered for talker in talkers) > 40 or any(each.done() for each in talking))
        killed, seen = replicas()[0], metric(client, "requests_total", status="200")
        os.kill(killed, signal.SIGSTOP)
        time.sleep(0.3)  # By now it has a request, if it had none.
        os.kill(killed, signal.SIGKILL)
        assert client.get("/health").status_code == 200
        assert metric(client, "requests_total", status="200") >= seen
        for each in talking:
            each.result()
    hits, failed = [hit for talker in talkers for hit in talker.hits], sum(talker.failed for talker in talkers)
    print(f"{sum(hits)} of {len(hits)} follow-up turns hit the cache, and {failed} requests failed")
    assert len(hits) == 96
    assert sum(hits) >= 0.9 * len(hits)
    assert metric(client, "requests_total", status="503") - counted["503"] == failed > 0
    # What it answered after its last report is not counted.
    assert 120 <= metric(client, "requests_total", status="200") - counted["200"] <= 128

    wait_until(lambda: metric(client, "replicas_ready") == 2, PATIENCE)
    assert killed not in replicas()
    ids = [client.post(RESPONSES, json={"input": "Hi", "max_output_tokens": 1}).json()["id"] for _ in range(2)]
    assert len({each[:9] for each in ids}) == 2


def test_a_second_server_joins_the_cluster_and_takes_its_failed_replica_away_again(server, client, tmp_path):
    arguments = ["--model", tmp_path, "--replicas", "1", "--ray-address", ray_address(server, "gcs_server")]
    with serving(server.folder, *arguments, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token") as second:
        assert second.process.wait(PATIENCE) == 1
        assert "config.json" in second.log().splitlines()[-1]
    wait_until(lambda: len(replicas()) == 2)
    assert metric(client, "replicas_ready") == 2


def test_ray_listens_only_on_loopback_wants_its_token_and_has_called_nobody(server):
    hosts = listening()
    assert len(hosts) > 5
    assert set(hosts) == {"127.0.0.1"}
    with connect(f"http://{ray_address(server, 'runtime_env_agent')}") as agent:
        assert agent.post("/get_runtime_envs_info").status_code == 401
    assert attempts_to_leave() == 0


def test_sigterm_finishes_an_answer_and_leaves_no_process(server, client):
    with client.stream("POST", TEXT, json={"prompt": "Hi", "stream": True, **saying("a", 200)}) as response:
        server.process.send_signal(signal.SIGTERM)
        assert "".join(event["choices"][0]["text"] for event in events(response.read().decode())) == "a" * 200
    assert server.process.wait(60) == 0
    wait_until(lambda: processes().keys() == {os.getpid()})
    assert "Traceback" not in server.log()
