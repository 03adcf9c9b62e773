"""A model's chat format: how a conversation becomes its prompt, and how it will mark its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from ..errors import ContextLengthError, RequestError
from ..request import Message, Request
from .dialect import Dialect
from .harmony_prompt import check_options, fit_messages, fit_tool
from .messages import normalise, plain
from .parsers.forms import MISTRAL_THINK, THINK
from .template import ChatTemplate
from .tokenizer import Tokenizer
from .tools import Json, offered, with_calls_as_text, with_phi_calls, with_tool_prompt

_TAUGHT_ANYWAY = ("phi", "deepseek", "deepseek_fenced")  # Their templates leave the tools to the system message.
_CALL_TOKENS = 10  # The fewest in a call or a result on a channel: four markers, its header's words, and its body.


def too_long(context: int, tokens: int, exact: bool = True) -> ContextLengthError:
    """Clients recognise an overflow by the opening words."""
    return ContextLengthError(
        f"This model's maximum context length is {context} tokens. However, the prompt has "
        f"{tokens if exact else f'more than {context}'} tokens, which leaves no room for an answer; shorten it",
        "prompt",
    )


class ChatFormat:
    def __init__(self, templates: Mapping[str, ChatTemplate], tokenizer: Tokenizer, named: Mapping[str, str]) -> None:
        """`named` are the tokens that a template knows by name, such as bos_token."""
        self._templates, self._tokenizer, self._named = templates, tokenizer, named
        self.tool_template = templates.get("tool_use") or templates.get("default")
        self.dialect = Dialect.of(self.tool_template.source if self.tool_template else "", tokenizer.token_id)
        self.variables = {name for template in templates.values() for name in template.variables}
        self._switch = "enable_thinking"
        if self.dialect.calls == "deepseek" and self.variables & {self._switch, "thinking"} == {"thinking"}:
            self._switch = "thinking"
            self.variables.add("enable_thinking")

    def prompts_for_tools(self, request: Request) -> bool:
        """Whether the request's tools go through a plain prompt, since the model was never taught to call any."""
        return bool(request.tools and self._lacks_tools() and self.dialect.calls not in _TAUGHT_ANYWAY)

    def _lacks_tools(self) -> bool:
        return bool(self.tool_template and "tools" not in self.tool_template.variables)

    def dialect_for(self, request: Request) -> Dialect:
        return replace(self.dialect, calls="qwen") if self.prompts_for_tools(request) else self.dialect

    def render(self, request: Request, context: int) -> str:
        template = self.tool_template if request.tools else self._templates.get("default")
        if template is None:
            raise RequestError(
                "This model has no chat template; send a raw prompt (--raw, or /v1/completions)", "prompt"
            )
        if not all(self.dialect_for(request).can_name(tool.name) for tool in offered(request)):
            raise RequestError(
                "This model's format for calls can't hold a tool's name with a space or bracket", "tools"
            )
        as_text = self._tokenizer.as_text
        turns = plain(normalise(_messages(request)), "messages", as_text)
        tools = plain(list(request.tools or ()), "tools", as_text)
        options = plain(request.template_options, "template_options", str)
        begun = _final_content(turns) if request.continue_final_message else ""
        if self.dialect.channels:
            check_options(options, template.source)
            turns, tools = fit_messages(turns), list(map(fit_tool, tools))
            # The template's time grows with the square of the calls, so a hopeless prompt is refused before it.
            if sum(_CALL_TOKENS for turn in turns if "tool_calls" in turn or turn["role"] == "tool") > context:
                raise too_long(context, 0, exact=False)
            text = template.render(turns, tools or None, options, self._named)
            return f"{text}<|channel|>final<|message|>{begun}" if begun else text

        if "enable_thinking" in options:
            options.setdefault(self._switch, options.pop("enable_thinking"))
        turns, tools = self._as_taught(request, template, turns, tools)
        text = template.render(turns, tools or None, options, self._named)
        begin, end = self.dialect.think_tags or THINK
        if begun and text.rstrip().endswith(begin):
            return text + (begun.removeprefix(begin) if begun.startswith(begin) else f"{end}\n\n{begun}")
        return text + begun

    def _as_taught(
        self, request: Request, template: ChatTemplate, turns: list[Json], tools: list[Json]
    ) -> tuple[list[Json], list[Json]]:
        """Writes into the messages whatever the template has no place for."""
        dialect = self.dialect_for(request)
        if dialect.think_tags == MISTRAL_THINK and "reasoning_content" not in template.source:
            turns = list(map(_with_mistral_reasoning, turns))
        has_calls = any("tool_calls" in turn for turn in turns)
        if self.prompts_for_tools(request) or (has_calls and not template.shows_calls):
            turns = list(map(with_phi_calls, turns)) if dialect.calls == "phi" else with_calls_as_text(turns)
        if tools and self._lacks_tools():
            turns, tools = with_tool_prompt(turns, tools, dialect.calls), []
        elif dialect.calls == "gemma":  # Its template needs OpenAI's wrapper.
            tools = [{"type": "function", "function": tool.get("function", tool)} for tool in tools]
        return template.fit(turns, self._named), tools

    def continued(self, request: Request) -> str:
        """The text that the answer goes on from."""
        return _final_content(normalise(_messages(request)[-2:])) if request.continue_final_message else ""


def _messages(request: Request) -> Sequence[Message]:
    prompt = request.prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else cast(Sequence[Message], prompt)


def _with_mistral_reasoning(turn: Json) -> Json:
    """Mistral's models are meant to see their earlier reasoning."""
    if turn["role"] != "assistant" or not (reasoning := turn.get("reasoning_content")):
        return turn
    return {**turn, "content": f"{MISTRAL_THINK.begin}{reasoning}{MISTRAL_THINK.end}{turn.get('content', '')}"}


def _final_content(turns: list[Json]) -> str:
    """Removes the last turn, and returns its text."""
    last = turns.pop()
    if last["role"] != "assistant" or "tool_calls" in last or not turns:
        message = "continue_final_message needs a last message from the assistant, without calls, after another"
        raise RequestError(message, "continue_final_message")
    return str(last.get("content", ""))
