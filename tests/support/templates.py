"""Toy chat templates, each as strict as the published one of its family."""

from monokernel import Engine

from .scripted import SPEC, ScriptedBackend, toy_codec
from .tokenizer import EOS, toy_tokenizer

LLAMA = """\
{% if tools %}Reply with {"name": ..., "parameters": ...} to call {{ tools | tojson }}{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.tool_calls %}
  {%- if message.tool_calls | length != 1 %}{{ raise_exception("One call at a time") }}{% endif %}
  {{- message.tool_calls[0].function | tojson }}
{%- else %}{{ message.content }}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""

MISTRAL = """\
{%- set turns = messages[1:] if messages[0].role == "system" else messages %}
{%- for turn in turns if turn.role != "tool" and not turn.tool_calls %}
  {%- if turn.role != loop.cycle("user", "assistant") %}{{ raise_exception("Roles must alternate") }}{% endif %}
{%- endfor %}
{%- if messages[0].role == "system" %}[SYSTEM]{{ messages[0].content }}{% endif %}
{%- if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{%- for turn in turns %}
  {%- for call in turn.tool_calls %}
    {%- if call.id | length != 9 %}{{ raise_exception("An id has nine characters") }}{% endif -%}
    [TOOL_CALLS]{{ call.id }}{{ call.function | tojson }}
  {%- else %}[{{ turn.role }}{{ turn.tool_call_id }}]{{ turn.content }}
  {%- endfor %}
{%- endfor %}"""
MISTRAL_ARGS = MISTRAL.replace("{{ call.function | tojson }}", "[ARGS]{{ call.function.arguments | tojson }}")

CHATML = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant

"""

# The reasoning form refuses an assistant's turn that holds nothing.
MISTRAL_THINK = (
    "{%- for turn in messages if turn.role == 'assistant' and not (turn.content or turn.tool_calls) %}"
    "{{ raise_exception('An empty turn') }}{% endfor %}Ponder within [THINK][/THINK]."
) + MISTRAL_ARGS.replace("  {%- for call", "  {{- turn.content if turn.tool_calls }}{%- for call")

GLM = """\
{% if tools %}<|system|>{{ tools | tojson }}{% endif %}
{% for turn in messages %}<|{{ "observation" if turn.role == "tool" else turn.role }}|>{{ turn.content }}
  {%- for call in turn.tool_calls %}<tool_call>{{ call.function.name }}
    {%- for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key><arg_value>{{ value }}
      {{- "</arg_value>" }}
    {%- endfor %}</tool_call>
  {%- endfor %}
{% endfor %}<|assistant|>{{ "</think>" if enable_thinking is false else "<think>" }}"""

# A turn's text follows its results, and ends the turn.
GEMMA = """\
{% for tool in tools or () %}<|tool>{{ tool.function.name }}{% endfor %}
{% for turn in messages %}
  {%- if turn.role != "tool" %}<|turn>{{ turn.role }}{% endif %}
  {%- if turn.reasoning_content %}<|channel>thought {{ turn.reasoning_content }}<channel|>{% endif %}
  {%- for call in turn.tool_calls %}<|tool_call>call:{{ call.function.name }}{
    {%- for key, value in call.function.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>
    {%- for result in messages if result.role == "tool" and result.tool_call_id == call.id -%}
      <|tool_response>{{ result.content }}
    {%- endfor %}
  {%- endfor %}
  {%- if turn.role != "tool" and turn.content %}{{ turn.content }}<turn|>{% endif %}
{% endfor %}{{ "" if messages[-1].role == "tool" else "<|turn>model" }}"""

PHI = """\
{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}
  {%- if "tools" in turn %}{{ "<|tool|>" + turn["tools"] + "<|/tool|>" }}{% endif %}<|end|>
{%- endfor %}<|assistant|>"""

CALLS, CALL, SEPARATOR, END_CALL, END_CALLS = DEEPSEEK_MARKERS = [
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
# Neither has a place for tools, and both take arguments only as text. V3's shows calls only beside a null content.
DEEPSEEK = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content or '' }}{% for call in turn.tool_calls %}"
    f"{CALLS}{CALL}{{{{ call.function.name + '{SEPARATOR}' + call.function.arguments }}}}{END_CALL}{END_CALLS}"
    "{% endfor %}{% endfor %}[assistant]{{ '<think>' if thinking else '</think>' }}"
)
DEEPSEEK_V3 = (
    "{% for turn in messages %}[{{ turn.role }}]{% if turn.content is none %}{% for call in turn.tool_calls %}"
    f"{CALLS}{CALL}function{SEPARATOR}{{{{ call.function.name + '```json' + call.function.arguments }}}}```{END_CALL}"
    "{% endfor %}{% else %}{{ turn.content }}{% endif %}{% endfor %}[assistant]"
)

_MARKERS = [
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>", "<|observation|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *DEEPSEEK_MARKERS),
]


def marked_tokenizer(template):
    """The template's markers are special tokens, as in the published tokenizers."""
    tokenizer = toy_tokenizer()
    unshown = {PHI: ["<|tool_call|>", "<|/tool_call|>"]} | dict.fromkeys(
        [MISTRAL, MISTRAL_ARGS], ("[ARGS]", "[CALL_ID]")
    )
    tokenizer.add_special_tokens([*(marker for marker in _MARKERS if marker in template), *unshown.get(template, ())])
    return tokenizer


def marked_engine(answer, template):
    tokenizer = marked_tokenizer(template)
    backend = ScriptedBackend([*tokenizer.encode(answer).ids, EOS]) if isinstance(answer, str) else answer
    return Engine(backend, toy_codec(template, tokenizer), SPEC, model="scripted")
