"""Loading, queued, stopped, full and gone, in Chromium. None may lose a prompt or a turn."""

import threading
from contextlib import contextmanager
from threading import Event

import pytest

from monokernel.backends.base import Tokens
from monokernel.errors import BackendError, ModelError
from monokernel.server import ServerSettings
from monokernel.server.listener import listen
from monokernel.server.playground import UiSettings
from monokernel.server.run import Server
from monokernel.server.state import EngineState
from tests.server.live import wait_until
from tests.server.playground.tab import expect, prompt_of
from tests.support.scripted import scripted_engine

pytestmark = pytest.mark.browser


def endless_when_asked(job):
    return [*b"On and on", Event()] if prompt_of(job).endswith("endless\nassistant\n") else "Short."


def test_a_prompt_sent_while_loading_waits_for_the_model(serve, visit):
    state = EngineState()
    state.progress = ("Packing weights", 1, 4)
    tab = visit(serve(state), ready=False)
    expect(tab.page.locator("#banner")).to_contain_text("Packing weights, 25%")
    tab.page.locator("#suggestions button").first.click()
    expect(tab.turns).to_contain_text("Waiting for the model to load")
    with scripted_engine(note="No GPU was found.") as state.engine:
        expect(tab.answers).to_have_text(["Hello!"])
        expect(tab.page.locator("#banner")).to_be_hidden()
        tab.button("New chat").click()
        expect(tab.page.get_by_text("No GPU was found.")).to_be_visible()


def test_a_long_prompt_shows_how_much_has_been_read(serve, visit):
    state, gate = EngineState(), Event()
    with scripted_engine(lambda job: [Tokens(prefilled=(len(job.prompt) + 1) // 2), gate, *b"Read."]) as state.engine:
        tab = visit(serve(state))
        tab.page.locator("#suggestions button").first.click()
        expect(tab.turns).to_contain_text("tokens: 50%")
        gate.set()
        expect(tab.answers).to_have_text(["Read."])


def test_a_failed_load_says_why(serve, visit):
    state = EngineState()
    tab = visit(serve(state), ready=False)
    expect(tab.page.locator("#status")).to_have_text("Loading")
    tab.chart("#speed-chart", "true")  # The page must be idle, because a server that has failed soon exits.

    def load(progress):
        raise ModelError("config.json is missing")

    state.load(load)
    expect(tab.page.locator("#banner")).to_contain_text("config.json is missing")


def test_two_tabs_queue_and_stop_and_closing_free_the_engine(scripted, visit):
    first, backend = scripted(endless_when_asked)
    second = visit(first.address)
    first.send("endless")
    expect(first.answers).to_have_text(["On and on"])

    second.send("mine")
    expect(second.turns).to_contain_text("Queued")
    second.button("Stop").click()
    expect(second.prompt).to_have_value("mine")
    expect(second.turns).to_have_count(0)
    second.prompt.press("Enter")
    expect(second.turns).to_contain_text("Queued")

    first.button("Stop").click()
    expect(first.turns.locator(".state")).to_have_text("Stopped")
    expect(second.answers).to_have_text(["Short."])
    expect(first.answers).to_have_text(["On and on"])
    assert len(backend.jobs) == 2  # The request that was stopped in the queue never ran.

    second.send("endless")
    expect(second.answers).to_have_text(["Short.", "On and on"])
    second.reload()
    expect(second.answers).to_have_text(["Short.", "On and on"])
    expect(second.turns.last.locator(".state")).to_have_text("Stopped")

    first.send("endless")
    expect(first.answers).to_have_text(["On and on", "On and on"])
    first.page.close()
    wait_until(lambda: not backend.running)


def test_a_full_context_and_a_failing_backend_lose_nothing(scripted):
    tab, backend = scripted("word " * 40, context=100)
    tab.ask("hi")
    expect(tab.turns.locator(".state")).to_contain_text("The context is full")
    tab.send("and then?")
    expect(tab.notice).to_contain_text("The context is full")
    expect(tab.prompt).to_have_value("and then?")
    expect(tab.turns).to_have_count(1)

    tab.button("Edit").click()
    editor = tab.page.get_by_label("Edit your message")
    editor.fill("long " * 30)
    editor.press("Enter")
    expect(tab.notice).to_contain_text("The context is full")
    expect(editor).to_have_value("long " * 30)
    expect(tab.answers).to_contain_text(["word word"])

    backend.script = [*b"Half", BackendError("The logits are NaN")]
    tab.notice.get_by_role("button", name="New chat").click()
    expect(tab.turns).to_have_count(0)
    tab.prompt.press("Enter")
    expect(tab.turns.locator(".state")).to_contain_text("The logits are NaN")
    expect(tab.answers).to_have_text(["Half"])


@contextmanager
def crashing_server(port):
    """On leaving, it drops its connections as a killed process would."""
    state = EngineState(scripted_engine(endless_when_asked))
    server = Server(ServerSettings(ui=UiSettings(), drain_seconds=0), state)
    shutdown = server.shutdown

    async def crash(sockets):
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await shutdown(sockets)

    server.shutdown = crash
    with listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


def test_the_server_goes_and_comes_back(visit):
    with crashing_server(0) as port:
        tab = visit(f"http://127.0.0.1:{port}")
        tab.send("endless")
        expect(tab.answers).to_have_text(["On and on"])
        tab.chart("#speed-chart", "true")
    expect(tab.turns.locator(".state")).to_contain_text("The connection to the server was lost")
    expect(tab.page.locator("#status")).to_have_text("Offline")
    tab.send("anyone?")
    expect(tab.notice).to_have_text("The server can't be reached.")
    expect(tab.prompt).to_have_value("anyone?")

    with crashing_server(port):
        tab.wait_ready()
        expect(tab.notice).to_be_hidden()
        tab.prompt.press("Enter")
        expect(tab.answers).to_have_text(["On and on", "Short."])
