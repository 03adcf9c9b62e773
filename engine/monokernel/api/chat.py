"""From a chat's options to the engine's requests, with what the model's template can and can't do."""

import json
from typing import TYPE_CHECKING, Any

from ..errors import RequestError
from ..request import Request
from .answer import CALL, END_THINK, THINK, AnswerParser, Thinking
from .choices import check_size, raw_request, samples
from .errors import ApiError, unsupported
from .generation import Choice
from .schemas import ChatOptions

if TYPE_CHECKING:
    from .. import Engine

_OUR_NAMES = {"prompt": "messages", "template_options": "chat_template_kwargs"}


def chat_choices(options: ChatOptions, engine: "Engine") -> list[Choice]:
    check_size(options, options.n)
    if options.top_logprobs and not options.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    template = engine.chat_template or ""
    names = {tool.function.name for tool in options.tools} if options.tool_choice != "none" else set()
    opening, one_call = _forced_call(options, names, template)

    prompt = _encode(options, engine, template, with_tools=bool(names))
    thinking = _thinking(prompt, engine, template)
    if opening:
        opening = f"{END_THINK}\n\n{opening}" if thinking == "begun" else opening
        prompt += _continuation(opening, engine)

    max_tokens = options.max_completion_tokens or options.max_tokens
    request = raw_request(prompt, options, max_tokens, options.top_logprobs if options.logprobs else None)
    return [
        Choice(sample, AnswerParser(thinking, names, one_call=one_call), opening, repeat)
        for sample, repeat in samples(request, options.n)
    ]


def _encode(options: ChatOptions, engine: "Engine", template: str, *, with_tools: bool) -> list[int]:
    if "tool_calls" not in template:
        for index, message in enumerate(options.messages):
            if message.get("tool_calls"):
                raise unsupported(f"messages[{index}].tool_calls", "this model's chat template would drop them")
    request = Request(
        _one_call_a_turn(options.messages) if _is_llama(template) else options.messages,
        tools=[tool.model_dump(exclude_none=True) for tool in options.tools] if with_tools else None,
        template_options=_template_options(options, template),
    )
    try:
        return engine.encode(request)
    except RequestError as error:
        reason = str(error).replace("template_options", "chat_template_kwargs")
        raise type(error)(reason, _OUR_NAMES.get(error.field or "", error.field)) from None


def _template_options(options: ChatOptions, template: str) -> dict[str, Any]:
    effort, given = options.reasoning_effort, options.chat_template_kwargs
    if effort is not None and "reasoning_effort" in template:
        return {"reasoning_effort": effort, **given}
    if effort == "none" and "enable_thinking" in template:
        return {"enable_thinking": False, **given}
    if effort is None or (effort == "none" and THINK not in template):
        return given
    raise unsupported("reasoning_effort", f"this model's chat template has no setting for {effort!r}")


def _thinking(prompt: list[int], engine: "Engine", template: str) -> Thinking:
    if THINK not in template and END_THINK not in template:
        return "never"
    ending = b"".join(map(engine.token_bytes, prompt[-16:]))
    return "begun" if ending.rstrip().endswith(THINK.encode()) else "maybe"


def _forced_call(options: ChatOptions, names: set[str], template: str) -> tuple[str, bool]:
    """The start of the call that the model is made to continue, if any; and whether one call ends the answer."""
    tag, key = _call_format(template) if names else ("", "")
    match options.tool_choice:
        case "auto" | "none":
            return "", not options.parallel_tool_calls
        case "required" if len(names) > 1:
            return f'{tag}{{"name": "', not options.parallel_tool_calls
        case "required" if names:
            (name,), one_call = names, not options.parallel_tool_calls
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            one_call = True
        case "required" | {"type": "function"}:
            raise ApiError(400, "tool_choice asks for a function that is not in tools.", param="tool_choice")
        case _:
            raise unsupported("tool_choice", "use 'auto', 'none', 'required' or one function by name")
    return f'{tag}{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}":', one_call


def _call_format(template: str) -> tuple[str, str]:
    """What comes before a call's JSON, and the key of its arguments. The template shows what the model was taught."""
    if CALL in template and "<function=" not in template:
        return f"{CALL}\n", "arguments"
    if _is_llama(template):
        return "", "parameters"
    raise unsupported("tools", "this model's chat template has neither Qwen's nor Llama's JSON format for tool calls")


def _is_llama(template: str) -> bool:
    return '"parameters"' in template and CALL not in template and "[TOOL_CALLS]" not in template


def _one_call_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama may make several calls at once, but its template refuses a turn that holds more than one."""
    turns = []
    for message in messages:
        calls = message.get("tool_calls")
        if isinstance(calls, list) and len(calls) > 1:
            turns.append({**message, "tool_calls": calls[:1]})
            turns += [{"role": "assistant", "tool_calls": [call]} for call in calls[1:]]
        else:
            turns.append(message)
    return turns


def _continuation(text: str, engine: "Engine") -> list[int]:
    """The ids of `text`, without the BOS that a raw prompt may be given."""
    added = len(engine.encode(Request("a", raw=True))) - 1
    return engine.encode(Request(text, raw=True))[added:]
