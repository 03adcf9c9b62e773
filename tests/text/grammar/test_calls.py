"""Calls that a grammar guides, in every dialect."""

import json
import threading

import jsonschema
import pytest
from llguidance import LLMatcher

from monokernel import BackendError, Request, RequestError
from monokernel.request import ToolCall
from monokernel.runtime.internals import stream_samples
from tests.support.formats import final, tokens
from tests.support.scripted import scripted_engine
from tests.support.templates import CALLS, CHATML
from tests.text.dialects import CALL, KITE, LOOSE, NATIVE, SCHEMAS, STRICT, TAGGED, WRONG, closed, engine_for, generate
from tests.text.grammar.babble import Babbler

EXITS = [b"</think>", b"</parameter>", b"</function>", b"<tool_call>", b"[TOOL_CALLS]"]
OWN_EXITS = {
    "think": [b"[/THINK]", b"[TOOL_CALLS]"],
    "glm": [b"</think>", b"</arg_value>", b"</tool_call>"],
    "gemma": [b"<channel|>", b'<|"|>', b"<tool_call|>"],
}
OPENINGS = {
    "llama": b"{",
    "harmony": tokens("<|channel|>commentary to"),
    **dict.fromkeys(["mistral", "args", "think"], b"[TOOL_CALLS]"),
    "glm": b"</think>So <tool_call>",
    "gemma": b"So <|tool_call>",
    "phi": b"So <|tool_call|>",
    **dict.fromkeys(["deepseek", "fenced"], CALLS.encode()),
}


@pytest.mark.parametrize("dialect", NATIVE)
@pytest.mark.parametrize("choice", ["required", {"name": "sort"}, "auto"])
def test_whatever_the_model_says_each_call_fits_its_strict_tool(dialect, choice):
    opening = OPENINGS.get(dialect, b"So <tool_call>")
    with engine_for(dialect, Babbler(opening if choice == "auto" else (), OWN_EXITS.get(dialect, EXITS))) as engine:
        request = Request("Hi", tools=STRICT, tool_choice=choice, max_tokens=1000, seed=0)
        results = [list(stream)[-1].result for stream in stream_samples(engine, request, 6)]
    results = [result for result in results if result.finish_reason == "stop"]
    assert sum(bool(result.tool_calls) for result in results) >= 2
    for result in results:
        for call in result.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        if choice != "auto":
            assert result.tool_calls
            assert not result.content
        if isinstance(choice, dict):
            assert [call.name for call in result.tool_calls] == ["sort"]


@pytest.mark.parametrize("dialect", NATIVE)
@pytest.mark.parametrize(
    "options",
    [
        {"tools": STRICT},
        {"tools": LOOSE, "tool_choice": "required"},
        {"tools": STRICT, "tool_choice": {"type": "function", "function": {"name": "grep"}}},
        {"tools": STRICT, "json_schema": {"type": "object"}},
    ],
    ids=["strict", "required", "named", "with a schema"],
)
def test_a_call_as_the_model_was_taught_it_is_never_refused(dialect, options):
    result = generate(dialect, NATIVE[dialect], **options)
    assert (result.tool_calls, result.content, result.finish_reason) == ((KITE,), "", "stop")


@pytest.mark.parametrize("dialect", NATIVE)
def test_prose_is_allowed_unless_a_call_is_required_or_the_content_has_a_schema(dialect):
    def say(text):
        return {"harmony": final(text), "glm": f"</think>{text}"}.get(dialect, text)

    assert generate(dialect, say("No need."), tools=STRICT).content == "No need."
    text = '{"name": "<tool_call>[TOOL_CALLS]"}'
    assert generate(dialect, say(text), tools=STRICT, json_schema={"type": "object"}).content == text
    for options in ({"tool_choice": "required"}, {"json_schema": {"type": "object"}}):
        with pytest.raises(BackendError, match="grammar refuses"):
            generate(dialect, say("No need."), tools=STRICT, **options)


def test_prose_and_several_calls_may_mix():
    result = generate("qwen", f"First.\n{TAGGED}\n{TAGGED}\nDone.", tools=STRICT)
    assert [block.kind for block in result.blocks] == ["text", "call", "call", "text"]


@pytest.mark.parametrize("form", ["```json\n{}\n```", "<tools>{}</tools>", "{}", "<think>Hm.<tool_call>{}</tool_call>"])
def test_a_call_that_slips_past_the_grammar_is_still_held_to_a_strict_schema(form):
    assert generate("qwen", form.format(CALL), tools=STRICT).tool_calls == (KITE,)
    assert generate("qwen", form.format(WRONG), tools=STRICT).tool_calls == ()
    assert len(generate("qwen", form.format(WRONG), tools=LOOSE).tool_calls) == 1


def test_no_grammar_is_compiled_on_the_thread_that_feeds_the_gpu(monkeypatch):
    threads = []

    class Watched:
        grammar_from_lark = LLMatcher.grammar_from_lark

        def __new__(cls, *arguments, **options):
            threads.append(threading.current_thread())
            return LLMatcher(*arguments, **options)

    monkeypatch.setattr("monokernel.text.grammar.compiler.LLMatcher", Watched)
    monkeypatch.setattr("monokernel.text.grammar.bytewise.LLMatcher", Watched)
    unseen = [*STRICT, {"name": "unseen", "strict": True}]
    assert generate("qwen", f"<tools>{CALL}</tools>", tools=unseen).tool_calls == (KITE,)
    assert set(threads) == {threading.current_thread()}


def test_only_a_strict_tool_is_refused_for_its_schema():
    tool = {"name": "pick", "parameters": closed(items={"type": "array", "uniqueItems": True})}
    answer = '<tool_call>{"name": "pick", "arguments": {"items": [1]}}</tool_call>'
    assert generate("plain", answer, tools=[tool], tool_choice="required").tool_calls
    with pytest.raises(RequestError, match=r"strict tool 'pick'.*uniqueItems") as refusal:
        generate("qwen", answer, tools=[*STRICT, {**tool, "strict": True}])
    assert refusal.value.field == "tools"


@pytest.mark.parametrize("shift", range(4))
def test_a_malformed_schema_is_refused_wherever_llguidance_cuts_its_quotation(shift):
    tool = {"name": "pick", "strict": True, "parameters": {"properties": ["a" * shift + "🦊" * 40]}}
    with pytest.raises(RequestError, match="strict tool 'pick'"):
        generate("qwen", "No.", tools=[tool])


def test_a_template_without_tools_gets_a_plain_prompt_a_grammar_and_a_note():
    with scripted_engine(TAGGED * 2, template=CHATML) as engine:
        asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Find kite"}]
        first = engine.generate(Request(asked, tools=LOOSE))
        call = {"id": "1", "function": {"name": "grep", "arguments": KITE.arguments}}
        history = [*asked, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "line 3"}]
        before, after = (engine.encode(Request(messages, tools=LOOSE)) for messages in (asked, history))
        text = b"".join(map(engine.token_bytes, after)).decode()
    assert first.tool_calls == (KITE,)
    assert "plain prompt and a grammar" in first.notes[0]
    assert after[: len(before) + len(first.token_ids)] == [*before, *first.token_ids]  # So the prefix cache holds.
    assert "Be brief.\n\nYou can use these tools:\n" + json.dumps(LOOSE[0]["function"]) in text
    assert "<|im_start|>user\n<tool_response>\nline 3\n</tool_response><|im_end|>" in text
    with pytest.raises(BackendError, match="grammar refuses"):
        generate("plain", f"<tool_call>{WRONG}</tool_call>", tools=LOOSE)


@pytest.mark.real_model
def test_the_real_model_makes_one_valid_call_through_the_plain_prompt(real_engine):
    tool = {"name": "get_weather", "parameters": closed(city={"type": "string"})}
    request = Request("What is the weather in Paris?", tools=[tool], tool_choice="required", max_tokens=40)
    result = real_engine.generate(request)
    assert (result.tool_calls, result.finish_reason) == ((ToolCall("get_weather", '{"city": "Paris"}'),), "stop")
