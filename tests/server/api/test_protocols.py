"""What holds in chat completions, messages and responses alike."""

import json
import logging
from threading import Event

import pytest

from monokernel import BackendError, Engine
from monokernel.server.api.core import sse
from tests.server.api.replies import prompt_of
from tests.server.live import CHAT, HI, MESSAGES, RESPONSES, ignored, wait_until
from tests.support.tokenizer import EOS

USER = HI["messages"]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PATH["additionalProperties"] = False
READ = '<tool_call>\n{"name": "read", "arguments": {"path": "é.py"}}\n</tool_call>'
CALL = ("read", {"path": "é.py"})
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_reasoning_text_and_calls_come_back_and_can_be_sent_again(protocol, script, state, stream):
    backend = script(f"<think>Hm.</think>Looking.{READ}{READ}", rate=4000)
    tools = [protocol.tool("read", PATH)]
    answer = protocol.ask(USER, stream, tools=tools)
    assert (answer.blocks, answer.ending) == ([("reasoning", "Hm."), ("text", "Looking."), CALL, CALL], "calls")
    assert (answer.prompt_tokens, answer.completion_tokens) == (len(backend.jobs[0].prompt), backend.produced)

    first = prompt_of(backend, state)
    assert json.dumps([{"type": "function", "function": {"name": "read", "parameters": PATH}}]) in first
    protocol.ask(USER + protocol.resent(answer, "noon"), stream, tools=tools)
    call, result = READ.replace("\n", ""), "<|im_start|>tool\nnoon<|im_end|>\n"
    assert prompt_of(backend, state) == f"{first}Looking.{call * 2}<|im_end|>\n{result * 2}<|im_start|>assistant\n"


def test_reasoning_that_is_sent_back_reaches_the_template(protocol, script, state):
    template = "{% for each in messages %}[{{ each.reasoning_content }}|{{ each.content }}]{% endfor %}{# <think> #}"
    backend = script("<think>Hm.</think>Four.", template=template)
    protocol.ask(USER + protocol.resent(protocol.ask(USER), "") + USER)
    assert prompt_of(backend, state) == "[|Hi][Hm.|Four.][|Hi]"


def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(client, protocol, script):
    backend = script('<think>Any words.</think>{"path": "a"}')
    answer = protocol.ask(USER, **protocol.format(PATH))
    assert answer.blocks == [("reasoning", "Any words."), ("text", '{"path": "a"}')]
    backend.script = '{"path": 1}'
    assert "grammar refuses" in client.post(protocol.path, json={**protocol.body(USER), **protocol.format(PATH)}).text


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(client, protocol, script):
    backend = script()
    schema = {"type": "array", "uniqueItems": True}
    response = client.post(protocol.path, json={**protocol.body(USER), **protocol.format(schema)})
    error = response.json()["error"]
    assert (response.status_code, "uniqueItems" in error["message"], backend.jobs) == (400, True, [])
    assert error.get("param", protocol.schema_param) == protocol.schema_param


@pytest.mark.parametrize("demand", ["required", "named", "strict"])
def test_a_call_that_is_demanded_is_enforced(client, protocol, script, demand):
    backend = script(READ)
    options = {"tools": [protocol.tool("clock", PATH), protocol.tool("read", PATH, strict=demand == "strict")]}
    if demand != "strict":
        options |= protocol.choosing("read" if demand == "named" else None)
    assert protocol.ask(USER, **options).blocks == [CALL]
    wrong = {"required": "No.", "named": READ.replace("read", "clock"), "strict": READ.replace("path", "file")}
    backend.script = wrong[demand]
    assert "grammar refuses" in client.post(protocol.path, json={**protocol.body(USER), **options}).text


@pytest.mark.parametrize(
    ("option", "right", "wrong"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"response_format": {"type": "json_object", "schema": PATH}}, '{"path": ""}', "{}"),
        ({"guided_json": PATH}, '{"path": ""}', "{}"),
        ({"structured_outputs": {"json": PATH}}, '{"path": ""}', "{}"),
        ({"regex": "[0-9]+"}, "12", "1a"),
        ({"guided_regex": "[0-9]+"}, "12", "1a"),
        ({"guided_choice": ["a.b", "c (d)"]}, "c (d)", "axb"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_spellings_of_a_constraint(client, script, option, right, wrong):
    backend = script(right)
    assert client.post(CHAT, json={**HI, **option}).json()["choices"][0]["message"]["content"] == right
    backend.script = wrong
    assert "grammar refuses" in client.post(CHAT, json={**HI, **option}).text


def test_two_constraints_are_refused(client, script):
    script()
    response = client.post(CHAT, json={**HI, "regex": "a", "response_format": {"type": "json_object"}})
    assert (response.status_code, "twice" in response.text) == (400, True)


@pytest.mark.parametrize("bias", [{"65": 2.5, "66": -100}, [[65, 2.5], [66, False]]])
def test_logit_bias_reaches_the_backend(protocol, script, bias):
    backend = script()
    protocol.ask(USER, logit_bias=bias)
    assert backend.jobs[0].logit_bias == {65: 2.5, 66: -100}


@both_ways
def test_a_hint_changes_nothing_and_is_named_in_a_header_and_the_log(client, protocol, script, caplog, stream):
    backend = script()
    plain = {**protocol.body(USER), "tools": [protocol.tool("read", PATH)], "stream": stream}
    effort = {"output_config" if protocol.path == MESSAGES else "reasoning": {"effort": "high"}}
    hints = {**effort, "service_tier": "flex", "made\r\nup": 1, "chat_template_kwargs": {"unread": 1}, "grammar": ""}
    assert ignored(client.post(protocol.path, json=plain)) == []
    with caplog.at_level(logging.INFO, "monokernel"):
        response = client.post(protocol.path, json={**plain, **hints, "tools": [{**plain["tools"][0], "cache": 1}]})
        wait_until(lambda: "service_tier" in caplog.text)
    assert set(ignored(response)) == {"effort", "service_tier", "made%0D%0Aup", "chat_template_kwargs.unread", "cache"}
    assert backend.jobs[0].prompt == backend.jobs[1].prompt


def test_a_flood_of_hints_makes_a_header_that_a_proxy_would_pass(client, script):
    script()
    response = client.post(CHAT, json={**HI, **{f"{index}{'é' * 99}": 1 for index in range(1000)}})
    assert ignored(response)[-1] == "..."
    assert len(response.headers["monokernel-ignored"]) < 2000


def test_a_template_without_tools_gets_them_with_a_note(client, protocol, script, state):
    backend = script(template="{% for message in messages %}{{ message.content }}{% endfor %}")
    response = client.post(protocol.path, json={**protocol.body(USER), "tools": [protocol.tool("read", PATH)]})
    assert "tools" in response.headers["monokernel-notes"]
    assert '"read"' in prompt_of(backend, state)


@pytest.mark.parametrize(("path", "last"), [(MESSAGES, "error"), (RESPONSES, "response.failed")])
def test_a_failure_ends_a_stream_in_the_protocols_own_event(client, script, path, last):
    script([ord("a"), BackendError("NaN logits")])
    name, data = client.post(path, json={**HI, "input": "Hi", "stream": True}).text.split("\n\n")[-2].split("\n")
    assert (name, json.loads(data[6:])["type"], "NaN logits" in data) == (f"event: {last}", last, True)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES, "/v1/chat/completions", "/v1/completions"])
def test_a_silent_stream_has_a_heartbeat(client, script, monkeypatch, path):
    beat, field = "event: ping" if path == MESSAGES else ": waiting", "prompt" if path == "/v1/completions" else "input"
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    script([gate := Event(), EOS])
    with client.stream("POST", path, json={**HI, field: "Hi", "stream": True}) as response:
        assert beat in response.iter_lines()
        gate.set()


@pytest.fixture(scope="module")
def tiny_engine(tiny_model):
    with Engine.load(tiny_model, backend="pytorch", context=1024) as engine:
        yield engine


def test_a_follow_up_turn_of_an_agent_hits_the_prefix_cache(protocol, state, tiny_engine):
    """A real backend and its real cache. The template is ChatML, with tools."""
    state.engine = tiny_engine
    options = {"tools": [protocol.tool("read", PATH)], protocol.length: 3, "logit_bias": {"97": 100}}
    history = [{"role": "user", "content": f"{protocol.path} " * 8}]
    first = protocol.ask(history, **options)
    second = protocol.ask(history + protocol.resent(first, "") + USER, True, **options)
    assert second.cached_tokens >= first.prompt_tokens + first.completion_tokens - 1 > first.cached_tokens
