import io
import json
import signal
import sys

import pytest

from monokernel import BackendError, Engine, Request
from monokernel.backends.pytorch import backend as eager
from monokernel.request import Sampling
from tests.support.checkpoints import save_checkpoint
from tests.support.formats import final, harmony_engine, on
from tests.support.scripted import ScriptedBackend, scripted_engine
from tests.text.dialects import CALL, LOOSE, SCHEMAS, TAGGED, engine_for

DAYS = "The days of the week: Monday, Tuesday, Wednesday,"


@pytest.fixture
def backend(monkeypatch):
    """What every command then loads."""
    backend = ScriptedBackend("Hello!")
    monkeypatch.setattr(Engine, "load", lambda *_, **__: scripted_engine(backend))
    return backend


def prompt_of(job):
    with scripted_engine() as engine:
        return b"".join(map(engine.token_bytes, job.prompt)).decode()


@pytest.mark.real_model
def test_the_real_model_s_answer_is_alone_on_stdout(cli, real_model):
    run = cli("generate", "--model", real_model, "--raw", "--temperature", 0, "--max-tokens", 4, DAYS)
    assert (run.status, run.out) == (0, " Thursday, Friday,\n")
    assert "tokens/s" in run.err


def test_json_is_one_object_that_names_its_backend(cli, tiny_model):
    run = cli(
        "generate", "--model", tiny_model, "--backend", "pytorch", "--json", "--ignore-eos", "--max-tokens", 5, "Hi"
    )
    answer = json.loads(run.out)
    assert (answer["backend"], answer["finish_reason"], len(answer["token_ids"])) == ("pytorch", "length", 5)
    assert {"text", "first_token_ms", "tokens_per_second", "device", "model", "seed"} <= answer.keys()


@pytest.mark.parametrize(
    "engine",
    [lambda: harmony_engine(on("analysis", "Hm.") + final("4"))[0], lambda: scripted_engine("<think>Hm.</think>4")],
    ids=["channels", "tags"],
)
def test_reasoning_goes_to_stderr(cli, monkeypatch, engine):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: engine())
    run = cli("generate", "Hi")
    assert (run.out, "Hm.\n" in run.err) == ("4\n", True)
    assert json.loads(cli("generate", "--json", "Hi").out).items() >= {"reasoning": "Hm.", "content": "4"}.items()


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        (["--json-schema", "schema.json"], '{"pattern": "é"}', '{"pattern": 7}'),
        (["--json-object"], '{"a": 1}', "[1]"),
        (["--regex", "yes|no"], "no", "maybe"),
        (["--tools", "tools.json", "--tool-choice", "required"], TAGGED, "No need."),
        (["--tools", "tools.json", "--tool-choice", "grep"], TAGGED, TAGGED.replace("grep", "sort")),
    ],
)
def test_a_constraint_holds_the_answer(cli, backend, tmp_path, monkeypatch, options, right, wrong):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMAS["grep"], indent=1), "utf-16", newline="\r\n")
    (tmp_path / "tools.json").write_text(json.dumps(LOOSE), "utf-8-sig")
    backend.script = right
    assert cli("generate", *options, "Hi").out == f"{CALL if right == TAGGED else right}\n"
    assert "may be incomplete" in cli("generate", *options, "--max-tokens", 1, "Hi").err
    backend.script = wrong
    assert "grammar refuses" in cli("generate", *options, "Hi").err


@pytest.mark.parametrize(("dialect", "lines"), [("qwen", ["So.", CALL, CALL, "Done."]), ("plain", ["So.", CALL])])
def test_each_call_is_a_line_and_a_plain_prompt_for_tools_is_noted(cli, monkeypatch, tmp_path, dialect, lines):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: engine_for(dialect, f"So.{TAGGED}{TAGGED}Done."))
    (tmp_path / "tools.json").write_text(json.dumps(LOOSE))
    run = cli("generate", "--tools", tmp_path / "tools.json", "Hi")
    assert run.out.splitlines() == lines
    assert ("a plain prompt and a grammar" in run.err) == (dialect == "plain")


@pytest.mark.parametrize(
    ("text", "named"),
    [("{", "line 1"), ("", "not valid JSON"), ("[" * 9999, "not valid JSON"), ("null", "null"), ("[]", "an object")],
    ids=range(5),
)
def test_a_bad_schema_file_is_refused_before_the_model_loads(cli, monkeypatch, tmp_path, text, named):
    monkeypatch.delattr(Engine, "load")
    (tmp_path / "schema.json").write_text(text)
    run = cli("generate", "--json-schema", tmp_path / "schema.json", "Hi")
    assert (run.status, named in run.err) == (1, True)


def test_a_bias_reaches_the_backend(cli, backend):
    cli("generate", "--logit-bias", "7=-100", "--logit-bias", "8=1.5", "Hi")
    assert backend.jobs[0].logit_bias == {7: -100, 8: 1.5}
    assert "such as 1234=-100" in cli("generate", "--logit-bias", "7", "Hi").err


def test_every_sampling_option_reaches_the_backend(cli, backend):
    options = Sampling(0.5, 7, 0.9, 0.1, 1.2, 0.3, -0.4, 11)
    cli("generate", *(f"--{name.replace('_', '-')}={value}" for name, value in vars(options).items()), "Hi")
    assert backend.jobs[0].sampling == options


def test_raw_skips_the_template_and_system_joins_it(cli, backend):
    cli("generate", "--raw", "Hi")
    cli("generate", "--system", "Be brief.", "Hi")
    raw, chat = map(prompt_of, backend.jobs)
    assert raw == "Hi"
    assert 0 < chat.index("Be brief.") < chat.index("Hi")


def test_stop_strings_end_the_answer(cli, backend):
    assert cli("generate", "--stop", "xyz", "--stop", "lo", "Hi").out == "Hel\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_comes_from_stdin_however_it_was_saved(cli, backend, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\n".encode(encoding))))
    cli("generate", "--raw", "-")
    assert prompt_of(backend.jobs[0]) == "café\n"


def test_stdin_that_is_not_text_is_refused(cli, backend, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9 au lait")))
    run = cli("generate", "-")
    assert (run.status, backend.jobs) == (1, [])
    assert "not UTF-8" in run.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prediction_comes_from_a_file_however_it_was_saved(cli, backend, tmp_path, encoding, newline):
    (tmp_path / "old.py").write_text("café\n  x\n", encoding, newline=newline)
    cli("generate", "--prediction", tmp_path / "old.py", "Hi")
    assert bytes(backend.jobs[0].prediction) == "café\n  x\n".encode()


def test_a_prediction_keeps_the_line_ends_that_the_prompt_shows(cli, backend, tmp_path):
    (tmp_path / "old.py").write_bytes(b"a\r\nb")
    cli("generate", "--prediction", tmp_path / "old.py", "Edit: a\r\nb")
    assert bytes(backend.jobs[0].prediction) == b"a\r\nb"


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "can't be read"), (b"caf\xe9 ", "not UTF-8"), ("x = 1".encode("utf-16-le"), "NUL")]
)
def test_an_unusable_prediction_is_refused_before_loading(cli, monkeypatch, tmp_path, content, cause):
    monkeypatch.delattr(Engine, "load")
    if content:
        (tmp_path / "old.py").write_bytes(content)
    run = cli("generate", "--prediction", tmp_path / "old.py", "Hi")
    assert run.status == 1
    assert all(words in run.err for words in ("old.py", cause))


def test_steps_and_predicted_tokens_are_reported(cli, backend, tmp_path):
    (tmp_path / "old.txt").write_text("Hallo")
    arguments = ("generate", "--json", "--prediction", tmp_path / "old.txt", "Hi")
    run = cli(*arguments)
    expected = {"speculated": True, "steps": 3, "tokens_per_step": 7 / 3, "speculation_note": None, "max_batch": 1}
    assert json.loads(run.out).items() >= expected.items()
    assert "2.33 tokens a step with speculation; 4 predicted tokens accepted, 1 rejected" in run.err
    backend.name = "pytorch"
    run = cli(*arguments)
    assert "save no time" in json.loads(run.out)["speculation_note"]
    assert "save no time" in run.err


def test_speculation_can_be_turned_off_but_not_under_a_prediction(cli, backend):
    assert "; speculation off" in cli("generate", "--no-speculation", "Hi").err
    assert not backend.jobs[0].speculate
    assert cli("generate", "--no-speculation", "--prediction", "old.py", "Hi").status == 2


def test_a_terminal_gets_no_control_codes_and_a_pipe_gets_the_exact_text(cli, backend, monkeypatch):
    backend.script = "a\x1b[2J\tb"
    assert cli("generate", "Hi").out == "a\x1b[2J\tb\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("generate", "Hi").out == "a\ufffd[2J\tb\n"


def test_a_locale_that_lacks_a_character_loses_no_answer(cli, backend, monkeypatch):
    backend.script = "café"
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert cli("generate", "Hi").status == 0
    assert stdout.buffer.getvalue() == b"caf\\xe9\n"


def test_a_failure_midway_keeps_the_text_so_far(cli, backend):
    backend.script = [*scripted_engine().encode(Request("Hi", raw=True)), BackendError("NaN logits")]
    run = cli("generate", "Hi")
    assert (run.status, run.out) == (1, "Hi\n")
    assert run.err.endswith("monokernel: NaN logits\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--top-p", "7", "Hi"], "top_p is 7.0"),
        (["--temperature", "nan", "Hi"], "temperature is nan"),
        (["--context", "16", "word " * 50], "context"),
        (["--context", "99999", "Hi"], "2 to 1024"),
        (["--raw", ""], "empty"),
    ],
)
def test_bad_input_gives_one_message_and_no_answer(cli, tiny_model, arguments, cause):
    run = cli("generate", "--model", tiny_model, "--backend", "pytorch", *arguments)
    assert (run.status, run.out) == (1, "")
    assert cause in run.err.splitlines()[-1]


def test_without_a_gpu_auto_says_why_and_monokernel_refuses(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    fallback = cli("generate", "--model", tiny_model, "--max-tokens", 1, "Hi")
    refusal = cli("generate", "--model", tiny_model, "--backend", "monokernel", "Hi")
    assert (fallback.status, refusal.status, refusal.out) == (0, 1, "")
    assert refusal.err.removeprefix("monokernel: ").strip() in fallback.err
    assert "pytorch on CPU" in fallback.err


@pytest.fixture
def running(python, tmp_path):
    model = save_checkpoint(tmp_path / "model", max_position_embeddings=32_768)
    options = ["--model", model, "--backend", "pytorch", "--ignore-eos", "--temperature", 1]
    process = python("-m", "monokernel", "generate", *options, "Hi")
    assert process.stdout.read(1)
    return process


def test_ctrl_c_ends_without_a_traceback(running):
    running.send_signal(signal.SIGINT)
    _, err = running.communicate(timeout=60)
    assert (running.returncode, err.splitlines()[-1]) == (130, "monokernel: Interrupted.")
    assert "Traceback" not in err


def test_a_closed_pipe_ends_quietly(running):
    running.stdout.close()
    assert running.wait(timeout=60) == 141
    assert "Error" not in running.stderr.read()


@pytest.mark.parametrize(("prompt", "long"), [("Hi", False), ("Hi " * 200, True)])
def test_it_says_where_the_context_is_from_and_that_it_reads_a_long_prompt(cli, tiny_model, monkeypatch, prompt, long):
    monkeypatch.setitem(eager._CHUNK, "cuda", 256)
    run = cli("generate", "--model", tiny_model, "--backend", "pytorch", "--max-tokens", 1, prompt)
    assert "1,024 tokens of context (the model's own)" in run.err
    assert ("Reading the prompt..." in run.err) == long
