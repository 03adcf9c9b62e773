"""The page's routes alone, which need neither Gradio nor a browser."""

import json
import subprocess
import sys
import time
from threading import Event

import pytest

from monokernel import MonokernelError
from monokernel.server import playground
from monokernel.server.playground.forms import without_flags
from monokernel.server.playground.routes import add_routes
from monokernel.server.state import EngineState
from tests.server.live import HI, running, wait_until
from tests.support.scripted import ScriptedBackend, scripted_engine


@pytest.fixture
def routes_only(monkeypatch):
    monkeypatch.setattr(playground, "mount", add_routes)
    return lambda state, **settings: running(state, ui=playground.UiSettings(**settings))


def chat(client, **body):
    response = client.post("/playground/chat", json=body).raise_for_status()
    return [json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n") if frame]


def answer_every_suggestion(routes_only, engine, max_tokens):
    """Returns each title's text, having checked its events."""
    state, texts = EngineState(engine), {}
    with routes_only(state) as client:
        for suggestion in client.get("/playground/suggestions").json():
            messages = [{"role": "user", "content": f"{suggestion['text']}\n\n{suggestion['code']}".strip()}]
            options = {"temperature": 0, "max_tokens": max_tokens, "prediction": suggestion["code"] or None}
            accepted, *events = chat(client, messages=messages, **options)
            times = [seconds for event in events for seconds in event.get("times", ())]
            result = events[-1]["result"]
            text = texts[suggestion["title"]] = "".join(event.get("text", "") for event in events)
            print(f"{suggestion['title']:30} {accepted['backend']} {len(times):4} tokens {result}")
            assert (accepted["backend"], accepted["device"]) == (engine.info.backend, engine.info.device)
            assert result["finish_reason"] in ("stop", "length")
            assert text.strip()
            assert times[0] > 0
            assert times == sorted(times)
        state.engine = None  # Or the server would close an engine that other tests share.
    assert len(texts) >= 20
    return texts


def test_an_answer_is_tokenised_before_the_next_turn_brings_it_back(routes_only):
    engine = scripted_engine("A long answer")
    with routes_only(EngineState(engine)) as client:
        chat(client, messages=[{"role": "user", "content": "Hi"}])
        wait_until(lambda: any("A long answer" in piece for piece in tuple(engine._text.tokenizer._remembered)))


def test_stopping_just_after_an_answer_logs_no_error(routes_only, monkeypatch, caplog):
    reading = Event()

    def read_slowly(*_):
        """Keeps the stopping server's loop alive until the second answer's turn has come."""
        reading.set()
        time.sleep(1.5)

    monkeypatch.setattr("monokernel.server.playground.chat._read_ahead", read_slowly)
    monkeypatch.setattr("monokernel.server.playground.chat._SETTLE_SECONDS", 0.7)
    with routes_only(EngineState(scripted_engine("Hello"))) as client:
        chat(client, **HI)
        assert reading.wait(30)
        chat(client, **HI)
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []


def test_every_suggestion_streams(routes_only):
    with scripted_engine("Héllo 🦊") as engine:
        assert set(answer_every_suggestion(routes_only, engine, 50).values()) == {"Héllo 🦊"}


@pytest.mark.gpu
@pytest.mark.real_model
def test_the_kernel_answers_every_suggestion(routes_only, real_engine):
    assert real_engine.info.backend == "monokernel", real_engine.info.note
    texts = answer_every_suggestion(routes_only, real_engine, 400)
    assert "def is_prime(n):" in texts["Prime check"]
    assert "def binary_search(" in texts["Binary search"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat", {"messages": []}, "message"),
        ("chat", {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ("chat", {"messages": [1] * 1_000_000}, "more than 300,000 values"),
        ("chat", {"messages": [1] * 200_000}, "messages"),
        ("chat", HI | {"top_p": 7}, "Top-p: enter a number from 0 to 1."),
        ("chat", HI | {"max_tokens": 1e30}, "Max tokens: enter a whole number from 1 to 100,000,000."),
        ("chat", {"messages": [{"role": "user", "content": "x" * 9000}]}, "maximum context length"),
        ("chat", HI | {"prediction": "x", "speculate": False}, "only with speculation on"),
        ("solve", {"task": "x", "tests": "assert f(2) =="}, "Line 1 of the tests is not valid Python"),
        ("solve", {"task": "x", "tests": "import numpy\nassert f(2)"}, "The sandbox can't run"),
        ("solve", {"task": "x" * 9000, "tests": "assert f(2)"}, "maximum context length"),
        ("solve", {"task": "x", "tests": "assert f(2)", "attempts": 0}, "Attempts: enter a whole number from 1 to"),
        ("race", {"prompt": "x", "max_tokens": 0, "url": "elsewhere"}, "url is not supported"),
        ("race", {"prompt": "x", "seed": 99999999999999999999}, "Seed: enter a whole number from 0 to 999,"),
        ("race", {"prompt": "x" * 3000}, "room for 2,048 tokens"),
        ("profile", {"context": 0}, "Tokens of context: enter"),
        ("profile", {}, "Only the CUDA kernel can be profiled"),
        ("estimate", {"gpu": "H100", **dict.fromkeys(map(str, range(50_000)), 1)}, "0 is not supported"),
        ("estimate", {"gpu": "H100", "shape": "qwen2.5-coder-7b", "context": 10**7}, "Context is 10000000"),
        ("render", {"text": 5}, "Text: enter text"),
        ("render", {"text": "x" * 1_000_001}, "up to 1,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_any_event(routes_only, path, body, cause):
    with routes_only(EngineState(scripted_engine())) as client:
        response = client.post(f"/playground/{path}", json=body)
    assert response.status_code == 400
    assert cause in response.json()["message"]


def test_a_full_queue_is_a_429(routes_only):
    with routes_only(EngineState(engine := scripted_engine(max_queue=0))) as client, engine.exclusive():
        assert client.post("/playground/chat", json=HI).status_code == 429
        assert client.post("/playground/solve", json={"task": "x", "tests": "assert f(2)"}).status_code == 429


def test_runs_of_solve_are_limited_and_one_that_is_left_gives_up_its_place(routes_only, monkeypatch):
    monkeypatch.setattr("monokernel.server.playground.solving.MOST_RUNS", 1)
    backend, body = ScriptedBackend([Event()]), {"task": "x", "tests": "assert f(2)", "seconds": 600}
    with routes_only(EngineState(scripted_engine(backend))) as client:
        with client.stream("POST", "/playground/solve", json=body):
            wait_until(lambda: backend.running)
            assert client.post("/playground/solve", json=body).status_code == 429
        wait_until(lambda: not backend.running)
        wait_until(lambda: client.post("/playground/solve", json=body | {"seconds": 0.1}).status_code == 200)


LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 4096}
ODD = (10**400, 1e308, -1, 0, 2**62, "\ud800", [], None)


def test_no_pasted_config_is_the_servers_fault(routes_only):
    changes = [{key: value} for key in (*LLAMA, "rope_theta", "rms_norm_eps", "head_dim") for value in ODD]
    changes += [{"rope_scaling": {"rope_type": "yarn", "factor": value}} for value in ODD]
    with routes_only(EngineState()) as client:

        def status(change):
            body = json.dumps({"gpu": "H100", "config": json.dumps(LLAMA | change)})
            reply = client.post("/playground/estimate", content=body, headers={"Content-Type": "application/json"})
            return reply.status_code

        assert status({}) == 200
        assert [change for change in changes if status(change) not in (200, 400)] == []


@pytest.mark.parametrize(
    ("advice", "worded"),
    [
        ("--weights fp8 (9 GB) or --context 512 (8 GB)", "Weights set to fp8 (9 GB) or Context set to 512 (8 GB)"),
        ("--weights int4 --context 512 (8 GB)", "Weights set to int4 and Context set to 512 (8 GB)"),
        ("would fit with --gpus 2", "would fit with GPUs set to 2"),
    ],
)
def test_advice_names_the_forms_fields(advice, worded):
    assert without_flags(advice) == worded


def test_no_estimate_names_a_flag(routes_only):
    with routes_only(EngineState()) as client:
        for model in client.get("/playground/estimate").json()["models"]:
            body = {"gpu": "RTX 3090", "shape": model["name"], "context": 30_000}
            reply = client.post("/playground/estimate", json=body).json()
            assert "--" not in str(reply.get("message") or [reply[key] for key in ("figures", "notes", "not_run")])


def test_a_task_whose_tests_do_not_parse_stops_the_server_with_its_place(tmp_path):
    (path := tmp_path / "mine.toml").write_text('\n[[task]]\ntitle = "A"\ntext = "a"\ntests = "assert f("')
    with pytest.raises(MonokernelError, match=r"mine.toml, line 2, task 1: Line 1 of the tests is not valid"):
        playground.UiSettings(prompts=[path])


def test_while_loading_and_without_a_recording(routes_only, tmp_path):
    with routes_only(EngineState(), recording=tmp_path / "none.json") as client:
        assert client.get("/playground/status").json()["state"] == "loading"
        assert client.post("/playground/chat", json=HI).status_code == 503
        assert client.get("/playground/recording").json() is None


def test_the_licences_are_served():
    pytest.importorskip("gradio")
    with running(EngineState(), ui=playground.UiSettings()) as client:
        sections = client.get("/playground/licences").text.split("===== ")[1:]
    assert [section.split()[0] for section in sections] == ["gradio", "plotly", "markdown-it-py", "Pygments"]
    assert all("copyright" in section.lower() for section in sections)


def test_the_routes_import_neither_gradio_nor_torch():
    code = (
        "import sys, monokernel.server.playground.routes; print({'gradio', 'torch', 'markdown_it'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
