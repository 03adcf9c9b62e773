"""A turn of an agent in each family's format, through each protocol's official client."""

import pytest

from monokernel.runtime.internals import loaded_model
from tests.server.api.replies import prompt_of
from tests.server.live import HI
from tests.text.dialects import NATIVE, SCHEMAS, engine_for


@pytest.mark.parametrize("dialect", ["xml", "think", "glm", "gemma", "phi", "deepseek", "fenced"])
def test_reasoning_and_a_call_come_back_and_can_be_sent_again(protocol, state, dialect):
    expected = [("reasoning", "Hm.")] * ("Hm." in NATIVE[dialect]) + [("grep", {"pattern": "kite"})]
    # Anthropic's clients always say whether to reason, and DeepSeek's answer here has none.
    options = {"thinking": {"type": "disabled"}} if dialect == "deepseek" and "messages" in protocol.path else {}
    options["tools"] = [protocol.tool("grep", SCHEMAS["grep"], strict=True)]
    with engine_for(dialect, NATIVE[dialect]) as state.engine:
        answer = protocol.ask(HI["messages"], stream=True, **options)
        assert (answer.blocks, answer.ending) == (expected, "calls")
        history = [*HI["messages"], *protocol.resent(answer, "line 3")]
        assert protocol.ask(history, **options, **protocol.choosing("grep")).blocks == expected
        before, _, after = prompt_of(loaded_model(state.engine).backend, state).partition("kite")
    assert "grep" in before
    assert "line 3" in after
