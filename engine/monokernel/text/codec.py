"""A model's tokenizer and chat templates together: all that the engine knows of text."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ModelError, RequestError
from ..model.config import Config
from ..request import Request
from .answer import Answer, AnswerText
from .chat import ChatFormat, too_long
from .dialect import HARMONY_TOKENS, Dialect
from .parsers.forms import MISTRAL_THINK, QWEN, THINK
from .parsers.harmony import FINISHERS, MARKS, ChannelParser
from .parsers.parser import Tools
from .parsers.tags import Admits, Content, TagParser, Thinking, admit_all
from .template import read_templates
from .tokenizer import Tokenizer, well_formed
from .tools import offered
from .transcript import Transcript

if TYPE_CHECKING:  # llguidance is imported only for a request that needs it.
    from .grammar.compiler import Compiler
    from .grammar.matcher import Matcher

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# These give an answer its structure, so they stay in the text even where a tokenizer calls them special.
_SHOWN = (*THINK, *MISTRAL_THINK, *QWEN.markers)


class _Infill(NamedTuple):
    """A vocabulary's fill-in-the-middle tokens."""

    layout: str
    markers: tuple[str, ...]
    ends: tuple[str, ...] = ()


_INFILLS = (
    _Infill(
        "{0}{prefix}{1}{suffix}{2}",
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),
    ),
    _Infill(
        "{0}{prefix}{1}{suffix}{2}", ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), ("<|endoftext|>", "<file_sep>")
    ),
    _Infill(
        "{0}{prefix}{1}{suffix}{2}", ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>")
    ),
    _Infill("{0}{suffix}{1}{prefix}", ("[SUFFIX]", "[PREFIX]")),
)


class Codec:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        if not (folder / "tokenizer.json").exists():
            raise ModelError(
                f"{folder} has no tokenizer.json; download it, or convert an older tokenizer with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        self.tokenizer = tokenizer = Tokenizer(folder / "tokenizer.json", structural=_SHOWN)
        config = Config.read(folder / "tokenizer_config.json", optional=True)
        older = Config.read(folder / "special_tokens_map.json", optional=True)
        self.named_tokens = _named_tokens(older) | _named_tokens(config)
        self._chat = ChatFormat(read_templates(folder, config, chat_template), tokenizer, self.named_tokens)
        self.dialect, self.template_variables = self._chat.dialect, self._chat.variables
        self._hidden = frozenset(tokenizer.special.values()) - self._ids(self.dialect.form.markers)
        self._markers, self._think_tags = self._hidden, self.dialect.think_tags or THINK
        self._compiler: Compiler | None = None
        self._compiler_lock = Lock()
        usable = (infill for infill in _INFILLS if len(self._ids(infill.markers)) == len(infill.markers))
        self._infill = next(usable, None)
        self.eos = self._ids([self.named_tokens.get("eos_token", ""), *self.dialect.handovers])
        if self.dialect.channels:
            if missing := [token for token in HARMONY_TOKENS if tokenizer.token_id(token) is None]:
                raise ModelError(f"{folder}: tokenizer.json lacks {missing[0]}, which the chat template uses")
            self.eos |= self._ids(FINISHERS)  # The first release's generation_config.json leaves out <|call|>.
            self._hidden -= self._ids(list(MARKS))  # Without them, a raw answer's headers would run into its text.

    @property
    def chat_template(self) -> str | None:
        """The source of the template that a request with tools would use."""
        return self._chat.tool_template.source if self._chat.tool_template else None

    def encode(self, request: Request, context: int) -> list[int]:
        """The ids of a prompt that is text or messages."""
        if request.is_chat:
            text = self._chat.render(request, context)
        elif request.suffix is None:
            text = str(request.prompt)
        else:
            text = self._fill_in(str(request.prompt), request.suffix)
        ids, complete = self.tokenizer.encode(text, context)
        if not complete:
            raise too_long(context, len(ids), exact=False)
        opening = self.tokenizer.opening
        # A template writes its own BOS, and so may the author of a raw prompt.
        return ids if request.is_chat or ids[: len(opening)] == opening else opening + ids

    def stop_tokens(self, request: Request) -> dict[int, str]:
        """A special token has no text, so a stop string that spells one could never match."""
        special = self.tokenizer.special
        return {special[stop]: stop for stop in _stops(request) if stop in special}

    def end_tokens(self, request: Request) -> frozenset[int]:
        """Tokens that end this request's answer, besides the model's own."""
        ends = list(self.stop_tokens(request).values())
        if request.suffix is not None and self._infill and not request.ignore_eos:
            ends += [*self._infill.markers, *self._infill.ends]
        return self._ids(ends)

    def answer(self, request: Request, eos: frozenset[int], admits: Admits = admit_all) -> Answer:
        if request.is_chat and self.dialect.channels:
            parser = ChannelParser(_schemas(request), one_call=request.one_call)
            return Transcript(parser, self.tokenizer, _stops(request))
        hidden = self._hidden | eos
        return AnswerText(self.tokenizer.token_bytes, hidden, _stops(request), partial(self._parser, request, admits))

    def admits(self, request: Request) -> Admits:
        """A strict tool takes only arguments that fit its schema, however its call was written."""
        if "tools" not in request.constraints or self.dialect.channels:  # On channels no call escapes the grammar.
            return admit_all
        from .grammar.compiler import strict_check

        return strict_check(offered(request))

    def needs_grammar(self, request: Request) -> bool:
        """A plain prompt for tools comes with one too."""
        return bool(request.constraints) or self._chat.prompts_for_tools(request)

    def grammar(
        self, request: Request, prompt: Sequence[int], eos: frozenset[int], vocab: int
    ) -> Callable[[], "Matcher"]:
        """What makes a matcher for each answer to `request`."""
        dialect = self._chat.dialect_for(request) if request.is_chat else Dialect()
        thinking = self._thinking(request, prompt)
        if thinking == "maybe" and self._ending(prompt).endswith(self._think_tags.end.encode()):
            thinking = "never"
        tools = offered(request, untaught=self._chat.prompts_for_tools(request))
        end = min(self._ids([self.named_tokens.get("eos_token", "")]) & eos or eos)
        return self.compiler(vocab).matchers(request, tools, self._one_call(request), dialect, thinking, eos, end)

    def compiler(self, vocab: int) -> "Compiler":
        """The first call imports llguidance and indexes the first `vocab` tokens."""
        with self._compiler_lock:
            if self._compiler is None:
                from .grammar.compiler import Compiler

                self._compiler = Compiler(self.tokenizer, self._markers, vocab)
            return self._compiler

    def notes(self, request: Request, *, guided: bool) -> tuple[str, ...]:
        """`guided` says that the answer follows a grammar."""
        if self._chat.prompts_for_tools(request):
            means = "a plain prompt and a grammar" if guided else "a plain prompt"
            cause = "This model's chat template has no place for tools"
            return (f"{cause}, so they are offered through {means}, for one call a turn.",)
        if request.tools and self.dialect.calls is None and not guided:
            return ("This model's format for tool calls is not known here, so its calls may come as text.",)
        return ()

    def _parser(self, request: Request, admits: Admits, prompt: Sequence[int]) -> TagParser:
        if not request.is_chat:
            return TagParser()
        dialect = self._chat.dialect_for(request)
        content: Content = "json" if request.json_schema is not None else "free" if request.regex is None else "regex"
        return TagParser(
            self._thinking(request, prompt),
            _schemas(request),
            one_call=self._one_call(request),
            xml=dialect.calls == "xml",
            form=dialect.form,
            think_tags=self._think_tags,
            content=content,
            admits=admits,
        )

    def _one_call(self, request: Request) -> bool:
        """A model that was never taught to call tools would repeat its call without end."""
        return request.one_call or self._chat.prompts_for_tools(request)

    def _thinking(self, request: Request, prompt: Sequence[int]) -> Thinking:
        if begun := self._chat.continued(request):
            begin, end = self._think_tags
            return "begun" if begun.lstrip().startswith(begin) and end not in begun else "never"
        return self.thinking(prompt) if request.is_chat else "never"

    def thinking(self, prompt: Sequence[int]) -> Thinking:
        """Some templates open the reasoning themselves, so that the model writes only its closing tag."""
        if not self.dialect.think_tags:
            return "never"
        return "begun" if self._ending(prompt).endswith(self._think_tags.begin.encode()) else "maybe"

    def _ending(self, prompt: Sequence[int]) -> bytes:
        return b"".join(map(self.tokenizer.token_bytes, prompt[-16:])).rstrip()

    def _fill_in(self, prefix: str, suffix: str) -> str:
        if self._infill is None:
            raise RequestError("This model's tokenizer has no fill-in-the-middle tokens; leave out suffix", "suffix")
        as_text = self.tokenizer.as_text
        return self._infill.layout.format(*self._infill.markers, prefix=as_text(prefix), suffix=as_text(suffix))

    def _ids(self, tokens: Sequence[str]) -> frozenset[int]:
        return frozenset(found for token in tokens if (found := self.tokenizer.token_id(token)) is not None)


def _schemas(request: Request) -> Tools:
    return {tool.name: tool.parameters for tool in offered(request)}


def _stops(request: Request) -> list[str]:
    return [well_formed(stop) for stop in ([request.stop] if isinstance(request.stop, str) else request.stop) if stop]


def _named_tokens(config: Config) -> dict[str, str]:
    """Such as bos_token, which is saved as a string or as an object with `content`."""
    named = {key: value for key, value in config.values.items() if key.endswith("_token")}
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in spelled.items() if isinstance(value, str)}
