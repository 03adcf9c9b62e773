"""Toy models that write as gpt-oss and Qwen3-Coder do. Each template has the limits of the published one."""

import re

from monokernel import Engine

from .scripted import SPEC, ScriptedBackend, toy_codec
from .tokenizer import SIZE, toy_tokenizer

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
_MARKER_IDS = {marker: SIZE + index for index, marker in enumerate(MARKERS)}

HARMONY = """\
<|start|>system<|message|>Effort {{ reasoning_effort | default("medium") }}{{ builtin_tools }}<|end|>
{%- if messages[0].role in ("system", "developer") %}<|start|>developer<|message|>{{ messages[0].content }}<|end|>
{%- endif %}
{%- for tool in tools or () %}{{ "[" + tool.function.name + ": " + tool.function.description + "]" }}
  {%- for field in tool.function.get("parameters", {}).get("properties", {}).values() if field.enum %}
    {{- "(default " + field.default + ")" }}
  {%- endfor %}
{%- endfor %}
{%- set last = namespace() %}
{%- for message in messages %}
  {%- if message.tool_calls %}
    {%- if message.content and message.thinking %}{{ raise_exception("one or the other") }}{% endif %}
    {%- set last.call = message.tool_calls[0].function %}
    {%- if message.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif -%}
    <|start|>assistant to=functions.{{ last.call.name }}<|message|>{{ last.call.arguments | tojson }}<|call|>
  {%- elif message.role == "tool" %}<|start|>functions.{{ last.call.name }}<|message|>{{ "" + message.content }}<|end|>
  {%- elif message.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ message.content }}<|end|>
  {%- elif message.role == "user" %}<|start|>user<|message|>{{ message.content }}<|end|>
  {%- endif %}
{%- endfor %}<|start|>assistant"""

CODER = """\
{% if tools %}Call {{ tools | tojson }}{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call><function={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor -%}
</function></tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
"""


def tokens(text):
    """A marker is its token, and all else a token for each byte."""
    pieces = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
    return [token for piece in pieces for token in ([_MARKER_IDS[piece]] if piece in MARKERS else piece.encode())]


def on(channel, text, end="<|end|><|start|>assistant"):
    return f"<|channel|>{channel}<|message|>{text}{end}"


def final(text):
    return on("final", text, "<|return|>")


def call_to(name, arguments, end="<|call|>"):
    return on(f"commentary to=functions.{name} <|constrain|>json", arguments, end)


def harmony_codec(template=HARMONY):
    tokenizer = toy_tokenizer()
    tokenizer.add_special_tokens(MARKERS)
    return toy_codec(template, tokenizer, eos_token="<|return|>")


def harmony_engine(answer, **options):
    """`answer` is text with markers, or a script of tokens. Returns the engine and its backend."""
    backend = ScriptedBackend(tokens(answer) if isinstance(answer, str) else answer, **options)
    return Engine(backend, harmony_codec(), SPEC, model="scripted"), backend
