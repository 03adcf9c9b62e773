"""The tags in which each family encloses its reasoning and its calls."""

from collections.abc import Callable
from typing import NamedTuple

from ...request import ToolCall
from . import deepseek_calls, gemma_calls, glm_calls
from .parser import Tools
from .scanner import Scanner, Step
from .xml_calls import END_CALL

CALL, PYTHON_TAG = "<tool_call>", "<|python_tag|>"
MISTRAL_CALL, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class ThinkTags(NamedTuple):
    begin: str
    end: str


THINK = ThinkTags("<think>", "</think>")
MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")
GEMMA_THINK = ThinkTags("<|channel>thought", "<channel|>")


class CallForm(NamedTuple):
    tag: str  # What the model opens its calls with. Llama has nothing.
    end: str = ""
    read: Callable[[Scanner, Tools], Step[ToolCall | None]] | None = None  # A call that is no JSON object, to its end.
    again: str = ""  # What opens a further call, if the tag doesn't.
    inner: tuple[str, ...] = ()  # Its other markers.
    reserved: str = ""  # Characters that a tool's name can't hold. If there are any, nor can it a space.

    @property
    def markers(self) -> list[str]:
        return list(filter(None, [self.tag, self.end, self.again, *self.inner]))


QWEN = CallForm(CALL, END_CALL)
_MISTRAL = CallForm(MISTRAL_CALL, inner=(CALL_ID, ARGS))
_DEEPSEEK = CallForm(
    deepseek_calls.CALLS,
    deepseek_calls.END_CALLS,
    deepseek_calls.read_call,
    again=deepseek_calls.CALL,
    inner=(deepseek_calls.SEPARATOR, deepseek_calls.END_CALL),
    reserved="<{",
)
FORMS = {
    "qwen": QWEN,
    "xml": QWEN._replace(reserved="<>"),
    "harmony": QWEN._replace(reserved="<>"),
    "llama": CallForm(""),
    "mistral": _MISTRAL,
    "mistral_args": _MISTRAL._replace(reserved="[]{"),
    "phi": CallForm("<|tool_call|>", "<|/tool_call|>"),
    "glm": CallForm(CALL, END_CALL, glm_calls.read_call, inner=glm_calls.MARKERS, reserved="<>{["),
    "gemma": CallForm(
        gemma_calls.CALL,
        gemma_calls.END_CALL,
        gemma_calls.read_call,
        inner=(gemma_calls.QUOTE, "<|channel>", GEMMA_THINK.end),
        reserved="<{",
    ),
    "deepseek": _DEEPSEEK,
    "deepseek_fenced": _DEEPSEEK,
}
