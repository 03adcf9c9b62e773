import socket
import sys
from pathlib import Path

import pytest

from monokernel import Engine
from tests.support.scripted import ScriptedBackend, scripted_engine

pytest.importorskip("fastapi")

APP = Path(__file__).parents[2] / "app.py"


@pytest.fixture
def served(monkeypatch):
    """The settings and the loader that the command would serve with."""
    calls = []
    monkeypatch.setattr("monokernel.cli.commands.serve.serve", lambda *call: calls.append(call))
    monkeypatch.delenv("MONOKERNEL_API_KEY", raising=False)
    return calls


def test_by_default_it_serves_the_playground_on_loopback(cli, served):
    pytest.importorskip("gradio")
    assert cli("serve").status == 0
    ((settings, _),) = served
    assert (settings.host, settings.api_key) == ("127.0.0.1", None)
    assert settings.ui.suggestions


def test_options_reach_the_server_and_the_engine(cli, served, tiny_model, capsys):
    server = ["--port", 1234, "--allow-host", "a.test", "--allow-host", "b.test", "--drain-seconds", 2, "--no-ui"]
    cli("serve", *server, "--model", tiny_model, "--backend", "pytorch", "--context", 99)
    ((settings, load),) = served
    assert (settings.port, settings.allowed_hosts, settings.drain_seconds) == (1234, ("a.test", "b.test"), 2)
    assert settings.ui is None
    stages = []
    with load(lambda stage, done, total: stages.append(stage)) as engine:
        assert (engine.info.backend, engine.info.context) == ("pytorch", 99)
    assert stages[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ([], "speculation on, up to 3 requests at once"),
        (["--max-batch", 8], "speculation on, up to 8 requests at once"),
        (["--no-speculation", "--max-batch", 1], "speculation off, one request at a time"),
    ],
)
def test_the_start_up_line_gives_speculation_and_the_batch(cli, served, monkeypatch, capsys, arguments, line):
    def load(model, *, speculate, max_batch, **_):
        return scripted_engine(ScriptedBackend(speculate=speculate, max_batch=max_batch or 3))

    monkeypatch.setattr(Engine, "load", load)
    cli("serve", "--no-ui", *arguments)
    served[0][1](None).close()
    assert line in capsys.readouterr().err


def test_aliases_origins_and_a_template_of_ones_own(cli, served, tiny_model, tmp_path):
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }}")
    names = ["--alias", "a", "--alias", "*", "--allow-origin", "http://a.test"]
    cli("serve", "--no-ui", *names, "--chat-template", tmp_path / "mine.jinja", "--model", tiny_model)
    ((settings, load),) = served
    assert (settings.aliases, settings.allowed_origins) == (("a", "*"), ("http://a.test",))
    with load(None) as engine:
        assert bytes(engine.encode("Hi")) == b"Q: Hi"


def test_the_key_comes_from_the_flag_before_the_environment(cli, served, monkeypatch):
    monkeypatch.setenv("MONOKERNEL_API_KEY", "from-environment")
    cli("serve", "--no-ui")
    cli("serve", "--no-ui", "--api-key", "from-flag")
    assert [settings.api_key for settings, _ in served] == ["from-environment", "from-flag"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--no-ui", "--host", "0.0.0.0"], "--allow-no-key"),
        (["--no-ui", "--port", "70000"], "65535"),
        (["--no-ui", "--prompts", "mine.toml"], "--no-ui leaves out"),
        (["--prompts", "no-such-file.toml"], "no-such-file.toml"),
        (["--race-lane", "nonsense"], "NAME=URL"),
        (["--no-ui", "--learn-requests"], "need --learn"),
        (["--no-ui", "--learn", "--drafter", "none"], "leave out --drafter"),
        (["--no-ui", "--learn", "--learn-code", "nowhere"], "nowhere is not a folder"),
        (["--ray-address", "127.0.0.1:1"], "needs --replicas"),
        (["--replicas", "2", "--learn"], "teaches one engine"),
        (["--replicas", "2", "--prompts", "mine.toml"], "--replicas leaves out"),
        (["--replicas", "2", "--host", "0.0.0.0"], "--allow-no-key"),
        (["--replicas", "2", "--ray-address", "ray://127.0.0.1:1"], "HOST:PORT"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(cli, served, arguments, cause):
    run = cli("serve", *arguments)
    assert (run.status, served) == (1, [])
    assert cause in run.err


def test_replicas_without_ray_name_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    run = cli("serve", "--replicas", 2)
    assert run.status == 1
    assert ".[replicas]" in run.err


def test_a_cluster_that_does_not_answer_is_named_at_once(cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        run = cli("serve", "--replicas", 2, "--ray-address", address)
    assert run.status == 1
    assert f"No Ray cluster answers at {address}" in run.err


def test_only_replicas_that_start_import_ray(python):
    program = "import sys, monokernel.cli.commands.serve, monokernel.server.replicas; sys.exit('ray' in sys.modules)"
    assert python("-c", program).wait(120) == 0


def test_app_py_is_serve_and_reports_a_bad_model_without_a_traceback(python, tmp_path):
    process = python(APP, "--no-ui", "--port", 0, "--model", tmp_path)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "config.json" in err.splitlines()[-1]
    assert "Traceback" not in err
