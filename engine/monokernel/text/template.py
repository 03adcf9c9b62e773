"""Finds a model's chat templates, and renders a conversation with one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import nodes

from ..errors import ModelError, RequestError
from ..model.config import Config, read_text
from .fitting import Fitter
from .jinja import ENVIRONMENT, render
from .sandbox import Failure, LimitExceeded, call

MAX_TEMPLATE_CHARACTERS = 1_000_000


class ChatTemplate:
    def __init__(self, source: str, origin: str) -> None:
        self.source = source
        self.shows_calls = "tool_calls" in source
        self._fitter: Fitter | None = None
        try:
            if len(source) > MAX_TEMPLATE_CHARACTERS:
                raise LimitExceeded(f"it is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
            call(render, source, None)
            tree = ENVIRONMENT.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            self._knows_developer = any(constant.value == "developer" for constant in tree.find_all(nodes.Const))
        except (LimitExceeded, RecursionError) as error:
            raise ModelError(f"{origin}: the chat template can't be used: {error}") from None
        except Failure as error:
            raise ModelError(f"{origin}: the chat template is not valid Jinja ({error})") from None

    def fit(self, messages: list[dict[str, Any]], tokens: Mapping[str, str]) -> list[dict[str, Any]]:
        if len(messages) == 1 and messages[0]["role"] == "user":
            return messages
        if self._fitter is None:
            with _blaming_limits():
                self._fitter = Fitter(partial(self._render, options={}, tokens=tokens), tools=self.shows_calls)
        return self._fitter.fit(messages)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        options: Mapping[str, Any],
        tokens: Mapping[str, str],
    ) -> str:
        self._check_used(options)
        with _blaming_limits():
            return self._render(messages, tools, options, tokens)

    def _render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        options: Mapping[str, Any],
        tokens: Mapping[str, str],
    ) -> str:
        if not self._knows_developer:
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        variables = {**tokens, "documents": None, "add_generation_prompt": True, **options, "tools": tools}
        try:
            return call(render, self.source, {**variables, "messages": messages})
        except Failure as error:
            if all("content" in each for each in messages):
                message = f"The model's chat template refused this conversation: {error}"
                raise RequestError(message, "messages") from None
        # Some templates want a tool call's absent content left out, and others can't do without it.
        return self._render([{"content": "", **each} for each in messages], tools, options, tokens)

    def _check_used(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if name in ("messages", "tools"):
                raise RequestError(f"template_options can't set {name}; give it in the request", "template_options")
            # A template with no switch for thinking already does as this asks.
            if name not in self.variables and (name, value) != ("enable_thinking", False):
                raise RequestError(
                    f"This model's chat template has no option {name!r}; leave it out", "template_options"
                )


@contextmanager
def _blaming_limits() -> Iterator[None]:
    try:
        yield
    except LimitExceeded as error:
        raise RequestError(f"The model's chat template can't render this conversation: {error}", "messages") from None


def read_templates(folder: Path, config: Config, override: Path | None = None) -> dict[str, ChatTemplate]:
    """Those named "default" and "tool_use", where the model has them. `override` stands in for both."""
    if override is not None:
        return {"default": ChatTemplate(read_text(override), str(override))}
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: ChatTemplate(read_text(path), str(path)) for name, path in paths.items() if path.exists()}:
        return found
    if not config.get("chat_template"):  # Some models with images keep it only for their processor.
        config = Config.read(folder / "chat_template.json", optional=True)
    entries = config.get("chat_template") or []
    if isinstance(entries, str):
        entries = [{"name": "default", "template": entries}]
    if not isinstance(entries, list) or not all(_is_named_template(entry) for entry in entries):
        raise config.wrong("chat_template", "a string, or a list of objects with a name and a template")
    return {
        entry["name"]: ChatTemplate(entry["template"], config.source) for entry in entries if entry["name"] in paths
    }


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))
