"""The key, the sign-in, and the checks of Host and Origin."""

import pytest

from monokernel.server import ServerSettings
from monokernel.server.settings import ServerError
from monokernel.server.state import EngineState
from tests.server.live import CHAT, HI, TEXT, error_of, running
from tests.support.scripted import scripted_engine

KEY = "a key+with/odd=signs"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def unlocked():
    with running(EngineState(scripted_engine()), allowed_hosts=("llm.example",)) as client:
        yield client


@pytest.fixture(scope="module")
def locked_server():
    with running(EngineState(scripted_engine()), api_key=KEY) as client:
        yield client


@pytest.fixture
def locked(locked_server):
    locked_server.cookies.clear()
    return locked_server


@pytest.mark.parametrize("path", [CHAT, TEXT, "/v1/models", "/metrics", "/", "/health/", "/nowhere"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_every_route_needs_the_key(locked, method, path):
    response = locked.request(method, path)
    assert error_of(response, 401)["code"] == "invalid_api_key"
    assert response.headers["www-authenticate"] == "Bearer"


def test_health_needs_no_key_and_names_nothing(locked):
    assert locked.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("given", [b"Bearer wrong", b"Bearer", KEY.encode(), f"Bearer {KEY}x".encode(), b"Bearer \xff"])
def test_a_wrong_key_is_refused(locked, given):
    error_of(locked.post(CHAT, json=HI, headers={"Authorization": given}), 401)


def test_the_right_key_is_let_in(locked):
    assert locked.post(CHAT, json=HI, headers=BEARER).status_code == 200


def test_a_browser_trades_the_key_for_a_cookie(locked):
    assert 'type="password"' in locked.get("/", headers={"Accept": "text/html"}).text
    for wrong in ("wrong", "", "x" * 100_000):
        assert locked.post("/sign-in", data={"key": wrong}).status_code == 401
    assert not locked.cookies

    response = locked.post("/sign-in", data={"key": KEY})
    assert (response.status_code, response.headers["location"]) == (303, "/")
    assert "HttpOnly" in response.headers["set-cookie"]
    assert "with" not in response.headers["set-cookie"]
    assert locked.post(CHAT, json=HI).status_code == 200
    # A page on another port of this machine is sent the same cookies.
    error_of(locked.post(CHAT, json=HI, headers={"Origin": "http://127.0.0.1:1"}), 403)

    (name,) = locked.cookies
    locked.cookies.clear()
    error_of(locked.post(CHAT, json=HI, headers={"Cookie": f"{name}=guess"}), 401)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "127.0.0.1.other.example:8000"},
        {"Host": "["},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Host": "llm.example", "Origin": "https://llm.example:3000"},
        {"Host": "localhost:8000", "Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
    ids=str,
)
def test_another_sites_page_is_refused(unlocked, locked, headers):
    error_of(unlocked.post(CHAT, json=HI, headers=headers), 403)
    error_of(locked.post(CHAT, json=HI, headers={**headers, **BEARER}), 403)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Host": "llm.example", "Origin": "https://llm.example"},
        {"Origin": "https://llm.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
    ids=["forwarded port", "IPv6", "proxy", "proxy that rewrites Host", "link"],
)
def test_the_servers_own_names_are_let_in(unlocked, headers):
    response = unlocked.get("/v1/models", headers=headers)
    assert (response.status_code, response.headers["x-frame-options"]) == (200, "SAMEORIGIN")


@pytest.mark.parametrize(("settings", "status"), [({"api_key": KEY}, 200), ({"allow_no_key": True}, 403)])
def test_a_public_server_goes_by_any_name_only_with_a_key(settings, status):
    with running(EngineState(scripted_engine()), host="0.0.0.0", **settings) as client:
        assert client.get("/v1/models", headers={"Host": "gpu.example", **BEARER}).status_code == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu.example"])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(host):
    with pytest.raises(ServerError, match="--allow-no-key"):
        ServerSettings(host=host)


@pytest.mark.parametrize("key", ["", " ", "key\n", "clé"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(ServerError, match="API key"):
        ServerSettings(api_key=key)


def test_settings_never_print_the_key():
    assert KEY not in repr(ServerSettings(api_key=KEY))
