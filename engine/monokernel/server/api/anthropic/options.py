"""A request to /v1/messages, and the turn that it describes."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ..core import limits
from ..core.common import Addressed, Common, Stops, TemplateOptions
from ..core.errors import ApiError
from ..core.fields import TEXT_ONLY, Count, Items, Json, Label, Metadata, Name, Options, by_type, only, or_string
from ..core.notes import Notes
from ..core.turn import History, Tool, ToolChoice, Turn

FIELD_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
    "template_options": "chat_template_kwargs",
    "continue_final_message": "messages",
}
# Claude Code opens its system prompt with this line. It is for Anthropic's accounts, not for the model, and a
# change in it would lose the whole prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_PARAGRAPH = "\n\n"
_STRING = or_string(lambda text: {"type": "text", "text": text})


class Text(Options):
    text: str


class _Source(Options):
    inert: ClassVar[frozenset[str]] = frozenset({"media_type"})

    type: Annotated[str, only("text", because=TEXT_ONLY)]
    data: str


class Document(Options):
    source: _Source
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return _PARAGRAPH.join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(Options):
    """What a client's search among its tools found."""

    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


_READABLE: dict[str, type[Options]] = {"text": Text, "document": Document, "tool_reference": ToolReference}
Readable = Annotated[Text | Document | ToolReference, by_type(_READABLE, because=TEXT_ONLY)]
Texts = Annotated[Items[Readable], Field(max_length=limits.PARTS), _STRING]


class Thought(Options):
    inert: ClassVar[frozenset[str]] = frozenset({"type", "signature", "data"})

    thinking: str = ""  # Another server's redacted thinking has none.


class ToolUse(Options):
    inert: ClassVar[frozenset[str]] = frozenset({"type", "caller"})

    id: Name
    name: Name
    input: Json


class ToolResult(Options):
    tool_use_id: Name
    content: Texts = Field(default_factory=list)
    is_error: bool = False


class ClientTool(Options):
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class BuiltInTool(Options):
    """Such as web search, which Anthropic runs, or one whose schema only its own models know."""

    type: Label
    name: Label | None = None


AnyTool = Annotated[ClientTool | BuiltInTool, by_type({"custom": ClientTool}, "custom", other=BuiltInTool)]


class _ChangedTool(Options):
    name: Name | None = None
    definition: AnyTool | None = None


class ToolChange(Options):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


_BLOCKS: dict[str, type[Options]] = {
    **_READABLE,
    **dict.fromkeys(("thinking", "redacted_thinking"), Thought),
    **dict.fromkeys(("tool_addition", "tool_removal"), ToolChange),
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}


class Message(Options):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[Options, by_type(_BLOCKS, because=TEXT_ONLY)]], Field(max_length=limits.PARTS), _STRING
    ]


class Choice(Options):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if self.type == "tool" and self.name is None:
            raise ApiError(400, "tool_choice.name is required.", param="tool_choice.name")
        if self.type in ("any", "tool"):
            return ToolChoice("required", self.name if self.type == "tool" else None)
        return ToolChoice("none" if self.type == "none" else "auto")


class Thinking(Options):
    type: Label


class Format(Options):
    spellings: ClassVar[Mapping[str, str]] = {"schema": "json_schema"}

    type: Literal["json_schema"]
    json_schema: Json


class OutputConfig(Options):
    effort: Label | None = None
    format: Format | None = None


class Conversation(Addressed):
    """What decides the prompt."""

    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    system: Texts = Field(default_factory=list)
    tools: Annotated[Items[AnyTool], Field(max_length=limits.TOOLS)] = Field(default_factory=list)
    tool_choice: Choice = Choice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def turn(self, notes: Notes) -> Turn:
        history = History()
        texts = [block.text for block in self.system]
        if system := _PARAGRAPH.join(filter(None, map(without_billing, texts))):
            history.say("system", system)
        for message in self.messages:
            _record(message, history)
        messages = history.finish()
        last = messages[-1] if messages else {}
        return Turn(
            messages,
            self._tools(notes),
            self.tool_choice.tool_choice(),
            not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinks,
            effort=self.output_config.effort,
            template_options=self.chat_template_kwargs,
            continued=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def _tools(self, notes: Notes) -> list[Tool]:
        changes = [block for message in self.messages for block in message.content if isinstance(block, ToolChange)]
        removed: dict[str | None, bool] = {}
        tools = {}
        for tool in (*self.tools, *(change.tool.definition for change in changes)):
            if isinstance(tool, ClientTool):
                tools[tool.name] = tool.tool()
            elif tool is not None:
                notes.ignore(f"tools[type={tool.type}]")
        for change in changes:
            name = getattr(change.tool.definition, "name", change.tool.name)
            removed[name] = change.type == "tool_removal"
        return [tool for name, tool in tools.items() if not removed.get(name)]


class MessagesOptions(Common, Conversation):
    refused: ClassVar[Mapping[str, str]] = {
        **Common.refused,
        "mcp_servers": "the server calls no tools itself; offer them in tools",
        "container": "the server runs no code",
        "thread": "send the whole conversation in messages",
    }

    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default_factory=list)
    output_format: Format | None = None  # The older place of output_config.format.
    metadata: Metadata | None = None


def without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def _record(message: Message, history: History) -> None:
    """Results go before the words that came with them, since a template wants them next to their calls."""
    texts = []
    for block in message.content:
        match block:
            case Text() | Document() | ToolReference():
                texts.append(block.text)
            case Thought() if message.role == "assistant":
                history.reason(block.thinking)
            case ToolUse() if message.role == "assistant":
                history.call(block.id, block.name, block.input)
            case ToolResult() if message.role == "user":
                text = _PARAGRAPH.join(part.text for part in block.content)
                history.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
            case Thought() | ToolUse() | ToolResult():
                reason = "Only the assistant's messages hold thinking and tool_use, and only the user's tool_result."
                raise ApiError(400, reason, param="messages")
    if texts:
        history.say(message.role, _PARAGRAPH.join(texts))
