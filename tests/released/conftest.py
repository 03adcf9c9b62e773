from tests.cli.conftest import cli
from tests.server.playground.conftest import browser, serve, shared_listener, visit

__all__ = ["browser", "cli", "serve", "shared_listener", "visit"]
