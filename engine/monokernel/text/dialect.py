"""How a model marks its reasoning and its tool calls. Its chat template shows what it was taught."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .parsers import deepseek_calls, glm_calls
from .parsers.forms import ARGS, CALL, FORMS, GEMMA_THINK, MISTRAL_CALL, MISTRAL_THINK, QWEN, THINK, CallForm, ThinkTags
from .parsers.xml_calls import FUNCTION

HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")

Calls = Literal[
    "qwen", "llama", "xml", "harmony", "mistral", "mistral_args", "phi", "glm", "gemma", "deepseek", "deepseek_fenced"
]
# Tokens with which a model hands over the turn. Its configs don't always list them.
_HANDOVERS = {"gemma": ("<turn|>", "<|tool_response>"), "glm": ("<|user|>", "<|observation|>"), "phi": ("<|end|>",)}


@dataclass(frozen=True)
class Dialect:
    calls: Calls | None = None  # None if unknown.
    think_tags: ThinkTags | None = None

    @classmethod
    def of(cls, template: str, token_id: Callable[[str], int | None] = lambda token: None) -> "Dialect":
        if all(token in template for token in HARMONY_TOKENS):
            return cls("harmony")
        shown = (tags for tags in (THINK, GEMMA_THINK, MISTRAL_THINK) if tags.begin in template or tags.end in template)
        return cls(_calls(template, token_id), next(shown, None))

    @property
    def channels(self) -> bool:
        return self.calls == "harmony"

    @property
    def form(self) -> CallForm:
        return FORMS.get(self.calls or "", QWEN)

    @property
    def handovers(self) -> tuple[str, ...]:
        return _HANDOVERS.get(self.calls or "", ())

    def can_name(self, function: str) -> bool:
        """Only JSON can escape a character."""
        reserved = self.form.reserved
        return not reserved or not any(each.isspace() or each in reserved for each in function)


def _calls(template: str, token_id: Callable[[str], int | None]) -> Calls | None:
    if CALL in template:
        return "xml" if FUNCTION in template else "glm" if glm_calls.KEY in template else "qwen"
    if MISTRAL_CALL in template:
        return "mistral_args" if ARGS in template else "mistral"
    if FORMS["gemma"].tag in template:
        return "gemma"
    if "<|/tool|>" in template:
        return "phi"
    # R1's distillations have its template, but neither its tokens nor its training.
    if deepseek_calls.SEPARATOR in template and token_id(deepseek_calls.SEPARATOR) is not None:
        return "deepseek_fenced" if deepseek_calls.FENCE in template else "deepseek"
    return "llama" if '"parameters"' in template else None
