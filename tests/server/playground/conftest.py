"""Compiling the page's scripts takes most of a short test's time. Chromium keeps what it compiled by address, so the
tests of a process share one port and one profile, and each starts with the site's storage cleared."""

import os
import shutil
from contextlib import ExitStack
from urllib.parse import urljoin

import pytest

from monokernel.server.listener import listen
from monokernel.server.playground import UiSettings
from monokernel.server.state import EngineState
from tests.server.live import running
from tests.support.scripted import ScriptedBackend, scripted_engine


@pytest.fixture(scope="session")
def shared_listener():
    with listen("127.0.0.1", 0) as listener:
        yield listener


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Not for the session: while Playwright is open, this thread can run no other event loop."""
    api = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("gradio")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        installed = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # The first is lighter.
        path = os.environ.get("CHROMIUM") or installed or playwright.chromium.executable_path
        if not os.path.exists(path):
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        with playwright.chromium.launch_persistent_context(
            tmp_path_factory.getbasetemp() / "chromium",
            executable_path=path,
            args=["--disable-gpu", "--disable-software-rasterizer"],  # Emulating a GPU would only take time.
            permissions=["clipboard-read", "clipboard-write"],
        ) as context:
            yield context


@pytest.fixture
def serve(shared_listener):
    """Starts a server with the playground, and returns its address. The engine stays the caller's to close."""
    unused = iter([shared_listener])
    with ExitStack() as stack:

        def start(engine, **settings):
            state = engine if isinstance(engine, EngineState) else EngineState(engine)
            client = stack.enter_context(running(state, next(unused, None), ui=UiSettings(**settings)))
            stack.callback(setattr, state, "engine", None)
            return str(client.base_url)

        yield start


@pytest.fixture
def visit(browser, serve):
    """Opens a tab. Any test fails if its tabs raise an error or ask anything of another server."""
    from tests.server.playground.tab import Tab

    tabs, visited = [], set()
    with ExitStack() as stack:

        def open_tab(address, ready=True):
            page = stack.enter_context(browser.new_page())
            if (origin := urljoin(address, "/")) not in visited:
                visited.add(origin)
                forget = {"origin": origin, "storageTypes": "cookies,local_storage"}
                browser.new_cdp_session(page).send("Storage.clearDataForOrigin", forget)
            tabs.append(Tab(page, address, ready))
            return tabs[-1]

        yield open_tab
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def scripted(serve, visit):
    """Returns a tab on a scripted engine, and that engine's backend, which may be given in place of a script."""
    with ExitStack() as stack:

        def start(script="Hello!", *, rate=None, context=8192, device="CPU", **engine_options):
            given = isinstance(script, ScriptedBackend)
            backend = script if given else ScriptedBackend(script, rate=rate, context=context, device=device)
            return visit(serve(stack.enter_context(scripted_engine(backend, **engine_options)))), backend

        yield start
