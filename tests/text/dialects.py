"""A toy model for each way of marking calls, a few tools, and the pieces that answers are made of."""

from monokernel import Engine, Request
from monokernel.request import ToolCall
from tests.support import templates
from tests.support.formats import CODER, MARKERS, call_to, final, harmony_codec, on, tokens
from tests.support.scripted import SPEC, ScriptedBackend
from tests.support.templates import CHATML, LLAMA, MISTRAL, MISTRAL_ARGS, marked_engine
from tests.support.tokenizer import TEMPLATE


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:2], "additionalProperties": False}


SCHEMAS = {
    "grep": closed(pattern={"type": "string"}),
    "sort": {
        **closed(
            order={"enum": ["up", "down"], "default": "up"},
            **{"a/b": {"$ref": "#/$defs/few"}},
            note={"type": ["string", "null"]},
        ),
        "$defs": {"few": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    },
    "code": closed(letters={"type": "string", "pattern": "^[a-c]{2}$"}),
}
LOOSE = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
STRICT = [{**tool["function"], "strict": True} for tool in LOOSE]
KITE = ToolCall("grep", '{"pattern": "kite"}')
CALL = '{"name": "grep", "arguments": {"pattern": "kite"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
WRONG = CALL.replace('"kite"', "7")

TEMPLATES = {"qwen": TEMPLATE, "xml": CODER, "llama": LLAMA, "mistral": MISTRAL, "args": MISTRAL_ARGS, "plain": CHATML}
TEMPLATES |= {
    "think": templates.MISTRAL_THINK,
    "glm": templates.GLM,
    "gemma": templates.GEMMA,
    "phi": templates.PHI,
    "deepseek": templates.DEEPSEEK,
    "fenced": templates.DEEPSEEK_V3,
}
DIALECTS = [*TEMPLATES, "harmony"]


def deepseek(*bodies):
    return (
        templates.CALLS + "".join(templates.CALL + body + templates.END_CALL for body in bodies) + templates.END_CALLS
    )


NATIVE = {
    "qwen": f"<think>Maybe <tool_call>{WRONG}</tool_call></think>\n\n{TAGGED}",
    "xml": "<tool_call>\n<function=grep>\n<parameter=pattern>\nkite\n</parameter>\n</function>\n</tool_call>",
    "llama": '{"type": "function", "name": "grep", "parameters": {"pattern": "kite"}}',
    "mistral": f"[TOOL_CALLS] [{CALL}]",
    "args": '[TOOL_CALLS]grep[CALL_ID]a1b2c3d4e[ARGS]{"pattern": "kite"}',
    "plain": TAGGED,
    "think": '[THINK]Hm.[/THINK][TOOL_CALLS]grep[ARGS]{"pattern": "kite"}',
    "glm": "Hm.</think><tool_call>grep<arg_key>pattern</arg_key><arg_value>kite</arg_value></tool_call>",
    "gemma": '<|channel>thought\nHm.\n<channel|><|tool_call>call:grep{pattern:<|"|>kite<|"|>}<tool_call|>',
    "phi": f"<|tool_call|>[{CALL}]<|/tool_call|>",
    "deepseek": deepseek(f"grep{templates.SEPARATOR}{KITE.arguments}"),
    "fenced": deepseek(f"function{templates.SEPARATOR}grep\n```json\n{KITE.arguments}\n```"),
    "harmony": on("analysis", "Hm.") + call_to("grep", KITE.arguments),
}

_PIECES = [CALL, WRONG, KITE.arguments, *'{}[]()<>",;\\ \n', "grep", "word", "é", "🦊", "</think>"]
TAG_PIECES = [
    *_PIECES,
    *(NATIVE[dialect] for dialect in TEMPLATES),
    *("<think>", "<tool_call>", "</tool_call>", "<tool", "\n<tools>", "</tools>", "<function>", "```json", "```"),
    *("<|python_tag|>", "[grep(pattern=", '"kite")]', "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "True", "1e999"),
    *("<function=grep>", "<function=sort>", "\n</function>", "\n<parameter=pattern>", "</parameter>"),
    *("<parameter=a/b>", '{"name": "grep", "args": '),
    *("[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|tool_call>call:grep{", "pattern:", '<|"|>'),
    *("<tool_call|>", "<tool_call>grep", "<arg_key>pattern</arg_key><arg_value>", "</arg_value>", "<|tool_call|>"),
    *templates.DEEPSEEK_MARKERS,
]
CHANNEL_PIECES = [
    *_PIECES,
    *MARKERS,
    *(NATIVE["harmony"], on("analysis", "word"), on("commentary", "word"), final("word")),
    *("assistant", "analysis", "commentary", "final", "json", " to=", "functions.", " to=functions.grep"),
]


def engine_for(dialect, answer):
    if dialect == "harmony":
        backend = ScriptedBackend(tokens(answer)) if isinstance(answer, str) else answer
        return Engine(backend, harmony_codec(), SPEC)
    return marked_engine(answer, TEMPLATES[dialect])


def generate(dialect, answer, **options):
    with engine_for(dialect, answer) as engine:
        return engine.generate(Request("Hi", **options))
