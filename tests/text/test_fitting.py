"""Histories as agents send them, against templates that refuse them or would lose some of their text."""

import json
import re

import pytest

from monokernel import Request
from tests.support.formats import CODER, harmony_codec
from tests.support.scripted import toy_codec
from tests.support.templates import (
    CHATML,
    DEEPSEEK,
    DEEPSEEK_V3,
    GEMMA,
    GLM,
    LLAMA,
    MISTRAL,
    MISTRAL_THINK,
    PHI,
    marked_tokenizer,
)
from tests.support.tokenizer import TEMPLATE
from tests.text.dialects import LOOSE

_LATE_SYSTEM = "{% for each in messages[1:] if each.role == 'system' %}{{ raise_exception('Too late') }}{% endfor %}"
TEMPLATES = {
    "refuses a later system message": _LATE_SYSTEM + CODER,
    "refuses any system message": _LATE_SYSTEM.replace("[1:]", "") + CHATML,
    "skips a later system message": TEMPLATE.replace(
        "in messages", "in messages if message.role != 'system' or message is sameas messages[0]"
    ),
    "shows the system message only before a last question": MISTRAL.replace(
        '"system" %}[SYS', '"system" and messages[-1].role == "user" %}[SYS'
    ),
    "mistral": MISTRAL,
    "llama": LLAMA,
    "no tools": CHATML,
    "harmony": None,
    "mistral with reasoning": MISTRAL_THINK,
    "glm": GLM,
    "gemma": GEMMA,
    "phi": PHI,
    "deepseek": DEEPSEEK,
    "deepseek v3": DEEPSEEK_V3,
}


def said(role, word):
    return {"role": role, "content": f"Word{word}"}


def called(*ids, arguments='{"pattern": "WordK"}', content=None):
    calls = [{"id": each, "type": "function", "function": {"name": "grep", "arguments": arguments}} for each in ids]
    results = [said("tool", index) | {"tool_call_id": each} for index, each in enumerate(ids)]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


SYSTEM, USER, ASSISTANT, AGAIN = said("system", "S"), said("user", "U"), said("assistant", "A"), said("user", "V")
HISTORIES = {
    "a second system message later on": [SYSTEM, USER, ASSISTANT, said("system", "T"), AGAIN],
    "a system message last": [SYSTEM, USER, *called("1"), said("system", "T")],
    "a system message alone": [SYSTEM],
    "system and then developer": [SYSTEM, said("developer", "D"), USER],
    "arguments cut off": [USER, *called("call_1", arguments='{"pattern": "WordK')],
    "arguments that are a list": [USER, *called("call_1", arguments='["WordK"]')],
    "any client's ids": [SYSTEM, USER, *called("toolu_01A09q90qw90lq917835lq9", "0")],
    "text beside calls": [USER, *called("1", content="WordB"), *called("2", content="WordC")],
    "text, calls and more text": [USER, said("assistant", "B"), *called("1"), ASSISTANT, AGAIN],
    "the user after a result": [USER, *called("1"), AGAIN],
    "the user twice": [USER, AGAIN],
    "an answer that says nothing": [USER, {"role": "assistant", "content": ""}, AGAIN],
    "a greeting first": [SYSTEM, ASSISTANT, USER],
}


@pytest.fixture(scope="module", params=TEMPLATES)
def codec(request):
    return (
        toy_codec(template, marked_tokenizer(template)) if (template := TEMPLATES[request.param]) else harmony_codec()
    )


def prompt(codec, messages):
    return b"".join(map(codec.tokenizer.token_bytes, codec.encode(Request(messages, tools=LOOSE), 10_000))).decode()


def test_every_history_is_fitted_with_no_text_lost(codec):
    for name, history in HISTORIES.items():
        assert set(re.findall(r"Word\w", prompt(codec, history))) == set(re.findall(r"Word\w", json.dumps(history))), (
            name
        )


def test_fitting_leaves_earlier_turns_as_they_were_so_that_the_prefix_cache_holds(codec):
    history = [SYSTEM, USER, *called("call_1", "call_2", content="WordB")]
    before, after = prompt(codec, history), prompt(codec, [*history, *called("call_3"), ASSISTANT, AGAIN])
    assert after.startswith(before[: before.index("Word1")])


def test_a_result_keeps_its_calls_id_when_both_are_shortened():
    text = prompt(toy_codec(MISTRAL), [USER, *called("call_1", "a1b2c3d4e")])
    ids = re.findall(r"\[TOOL_CALLS\](\w{9})\{", text)
    assert ids == re.findall(r"\[tool(\w+)\]", text)
    assert ids[0] != ids[1] == "a1b2c3d4e"


def test_text_beside_a_call_comes_before_its_result_so_that_the_turn_goes_on():
    text = prompt(toy_codec(GEMMA), [USER, *called("1", content="WordB")])
    assert "WordB" in text
    assert text.endswith("<|tool_response>Word0")


def test_a_template_that_takes_a_history_gets_it_unchanged():
    history = [SYSTEM, SYSTEM, ASSISTANT, USER, USER, *called("1", "2", arguments={"a": 1}, content="WordB"), SYSTEM]
    assert json.loads(prompt(toy_codec("{{ messages | tojson }}{{ '' if tools }}{# tool_calls #}"), history)) == history
