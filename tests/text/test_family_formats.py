"""What is particular to the formats of Gemma 4, GLM, DeepSeek, Phi-4-mini and Mistral's reasoning models."""

import json

import jsonschema
import pytest

from monokernel import BackendError, Request, RequestError
from monokernel.runtime.internals import stream_samples
from monokernel.text.codec import Codec
from monokernel.text.parsers.forms import FORMS
from monokernel.text.parsers.tags import TagParser
from tests.support import templates
from tests.support.scripted import scripted_engine
from tests.support.templates import SEPARATOR
from tests.support.tokenizer import save_tokenizer
from tests.text.dialects import KITE, LOOSE, NATIVE, STRICT, closed, deepseek, engine_for, generate
from tests.text.grammar.babble import Babbler
from tests.text.parsers.parts import Parts, parts_of, read_all
from tests.text.parsers.work import calls_made

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
EDIT = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "Line": {"type": "integer"},
        "mode": {"enum": ["add", "cut"]},
        "hunks": {"type": "array", "items": {"$ref": "#/$defs/hunk"}, "minItems": 1, "maxItems": 3},
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "extra": {"type": "object"},
    },
    "required": ["text"],
    "$defs": {"hunk": closed(at=NUMBER, by={"type": ["string", "boolean"]}, inner={"$ref": "#/$defs/hunk"})},
}
EDITING = [{"name": "edit", "parameters": EDIT, "strict": True}]
AWKWARD = ' a "b", {c:\\n}\n</arg_value>x</tool_call><tool_call|> '


def gemma(arguments, name="edit"):
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("`", '<|"|>')


def glm(name="edit", gap="", **arguments):
    pairs = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in arguments.items())
    return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"


def arguments_of(dialect, answer, **options):
    result = generate(dialect, "</think>" * (dialect == "glm") + answer, **options)
    assert result.content == ""
    return [json.loads(call.arguments) for call in result.tool_calls]


def prompt_of(dialect, messages, **options):
    with engine_for(dialect, "") as engine:
        return b"".join(map(engine.token_bytes, engine.encode(Request(messages, **options)))).decode()


@pytest.mark.parametrize(
    ("dialect", "answer", "expected"),
    [
        ("gemma", gemma(f"{{text:`{AWKWARD}`}}"), {"text": AWKWARD}),
        (
            "gemma",
            gemma("{Line:-3,mode:`cut`,note:null,text:``}"),
            {"Line": -3, "mode": "cut", "note": None, "text": ""},
        ),
        (
            "gemma",
            gemma("{extra:{a b:[1.5,{},`2`]},hunks:[{at:1,by:true,inner:{at:2,by:`x`}}],text:`7`}"),
            {"extra": {"a b": [1.5, {}, "2"]}, "hunks": [{"at": 1, "by": True, "inner": {"at": 2, "by": "x"}}]}
            | {"text": "7"},
        ),
        ("glm", glm(text="7", Line=7, mode="add"), {"text": "7", "Line": 7, "mode": "add"}),
        ("glm", glm(gap="\n", text="\na\n", extra='{"a": [1]}'), {"text": "\na\n", "extra": {"a": [1]}}),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_values_keep_their_text_and_their_types_under_a_grammar(dialect, answer, expected, strict):
    tools = [EDITING[0] | {"strict": strict}]
    assert arguments_of(dialect, answer * 2, tools=tools, tool_choice="required") == [expected] * 2


@pytest.mark.parametrize(
    ("dialect", "answer", "expected"),
    [
        ("gemma", gemma('{ text: "a:<b>" , `note`:None}'), [{"text": "a:<b>", "note": None}]),
        ("gemma", gemma("{}"), [{}]),
        ("glm", glm(text=AWKWARD), [{"text": AWKWARD}]),
        ("glm", glm() + "\n" + glm(gap="\n"), [{}, {}]),
        ("deepseek", deepseek(*[f'edit{SEPARATOR}{{"text": "```"}}'] * 2), [{"text": "```"}] * 2),
        ("phi", '[{"name": "edit", "arguments": {}}]', [{}]),
    ],
)
def test_calls_that_no_grammar_guided(dialect, answer, expected):
    assert arguments_of(dialect, answer, tools=[{"name": "edit", "parameters": EDIT}]) == expected


@pytest.mark.parametrize("arguments", ["{}", "{text:7}", "{mode:`zap`,text:``}", "{hunks:[],text:``}", "{text:``,}"])
def test_gemmas_grammar_refuses_what_the_schema_does(arguments):
    with pytest.raises(BackendError, match="grammar refuses"):
        generate("gemma", gemma(arguments), tools=EDITING)


@pytest.mark.parametrize("strict", [True, False])
def test_whatever_gemma_says_its_required_call_is_valid(strict):
    request = Request(
        "Hi", tools=[EDITING[0] | {"strict": strict}], tool_choice={"name": "edit"}, max_tokens=600, seed=0
    )
    with engine_for("gemma", Babbler(b"<|tool_call>", [b'<|"|>', b"a:"])) as engine:
        results = [list(stream)[-1].result for stream in stream_samples(engine, request, 12)]
    ended = [result for result in results if result.finish_reason == "stop"]
    assert len(ended) > 5
    for result in ended:
        jsonschema.validate(json.loads(result.tool_calls[0].arguments), EDIT if strict else {"type": "object"})


@pytest.mark.parametrize("dialect", ["gemma", "glm", "phi", "deepseek", "fenced"])
def test_a_call_that_is_cut_off_anywhere_in_its_arguments_stays_text(dialect):
    call = NATIVE[dialect].rpartition("Hm.")[2].removeprefix("\n<channel|>").removeprefix("</think>")
    form = FORMS[dialect.replace("fenced", "deepseek")]
    for end in range(call.index("kite") + 5):
        assert read_all(TagParser(tools={"grep": {}}, form=form), call[:end]) == Parts(content=call[:end])


@pytest.mark.parametrize(
    ("form", "start", "piece"),
    [
        ("glm", "<tool_call>grep<arg_key>a</arg_key><arg_value>", "</arg_value> x"),
        ("gemma", "<|tool_call>call:grep{", 'a:[<|"|>b<|"|>,'),
        ("gemma", "", "<|tool_call>call:"),
        ("deepseek", "", templates.CALLS + templates.CALL),
    ],
)
def test_work_grows_linearly(form, start, piece):
    def work(count):
        return calls_made(lambda: read_all(TagParser(tools={"grep": {}}, form=FORMS[form]), [start, *[piece] * count]))

    assert work(500) < 11 * work(50)


@pytest.mark.parametrize(
    ("dialect", "opening"), [("think", "[THINK]Hm.[/THINK]"), ("gemma", "<|channel>thought\nHm.\n<channel|>")]
)
def test_reasoning_in_a_familys_own_tags_is_free_and_the_content_is_held(dialect, opening):
    for before in (opening, ""):
        result = generate(dialect, before + "[true]", json_schema={"type": "array"})
        assert (result.reasoning, result.content) == ("Hm." * bool(before), "[true]")
    with pytest.raises(BackendError, match="grammar refuses"):
        generate(dialect, opening + "No.", json_schema={"type": "array"})


def test_gemmas_prompt_may_open_the_reasoning_and_a_call_may_end_it():
    call = gemma("{pattern:`kite`}", "grep")
    with templates.marked_engine(f"Hm.{call}<|tool_response>unsaid", templates.GEMMA + "<|channel>thought\n") as engine:
        assert parts_of(engine.generate(Request("Hi", tools=LOOSE)).blocks) == Parts("Hm.", calls=(KITE,))


def test_mistral_sees_its_earlier_reasoning_and_a_system_prompt_may_name_the_tags():
    said = {"role": "assistant", "content": "Four.", "reasoning_content": "Hm."}
    messages = [{"role": "system", "content": "[THINK]"}, {"role": "user", "content": "Add"}, said]
    with engine_for("think", "") as engine:
        ids = engine.encode(Request([*messages, {"role": "user", "content": "More"}]))
        spelled = list(map(engine.token_bytes, ids))
    assert b"[THINK]Hm.[/THINK]Four." in b"".join(spelled)
    assert spelled.count(b"[THINK]") == 3


def test_a_users_text_cannot_close_one_of_gemmas_strings():
    with engine_for("gemma", "") as engine:
        assert b'<|"|>' not in map(engine.token_bytes, engine.encode(Request('a<|"|>b')))


def test_deepseek_and_phi_are_offered_tools_in_their_own_forms_with_no_note():
    shown = json.dumps(LOOSE[0]["function"])
    assert f"<|tool|>[{shown}]<|/tool|>" in prompt_of("phi", "Hi", tools=LOOSE[:1])
    assert f"{templates.CALL}NAME{SEPARATOR}{{" in (prompt := prompt_of("deepseek", "Hi", tools=LOOSE))
    assert shown in prompt
    assert f"function{SEPARATOR}NAME\n```json\n" in prompt_of("fenced", "Hi", tools=LOOSE)
    assert [generate(each, NATIVE[each], tools=LOOSE).notes for each in ("phi", "deepseek")] == [(), ()]


def test_a_distillation_with_deepseeks_template_and_not_its_tokens_gets_the_plain_prompt():
    with scripted_engine(NATIVE["plain"], template=templates.DEEPSEEK_V3) as engine:
        result = engine.generate(Request("Hi", tools=LOOSE))
    assert result.tool_calls == (KITE,)
    assert "plain prompt" in result.notes[0]


@pytest.mark.parametrize("option", ["enable_thinking", "thinking"])
def test_deepseeks_switch_for_reasoning_goes_by_either_name(option):
    result = generate("deepseek", "Hm.</think>Four.", template_options={option: True})
    assert (result.reasoning, result.content) == ("Hm.", "Four.")


@pytest.mark.parametrize("dialect", ["gemma", "glm", "deepseek"])
def test_a_name_that_the_form_cannot_hold_is_refused(dialect):
    with pytest.raises(RequestError, match="can't hold a tool's name"):
        generate(dialect, "", tools=[STRICT[0] | {"name": "a{b"}])


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    save_tokenizer(tmp_path, template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": templates.GLM}))
    assert Codec(tmp_path).chat_template == templates.GLM
