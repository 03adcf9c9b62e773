"""What users stored with the release opens whole."""

import json

import pytest

from tests.released.engines import make_engine
from tests.released.pins import STORED, assert_none, losses, snapshot
from tests.server.live import connect
from tests.server.playground.tab import expect

pytest.importorskip("gradio")

RESTORE = """for (const [area, items] of Object.entries(%s)) {
    for (const [key, value] of Object.entries(items)) window[area].setItem(key, value);
}"""


def read(name):
    return json.loads((STORED / name).read_bytes())


def test_a_race_and_prompt_files(serve):
    prompts = [STORED / "prompts.toml", STORED / "prompts-least.toml"]
    with make_engine("") as engine, connect(serve(engine, recording=STORED / "race.json", prompts=prompts)) as client:
        race, suggestions = (client.get(f"/playground/{name}").json() for name in ("recording", "suggestions"))
    assert_none(losses(read("race.json"), race["race"]))
    today = {f"{each['group']}: {each['title']}": each for each in suggestions}
    ours = {name: each for name, each in today.items() if each["group"] in ("Kept prompts", "prompts-least")}
    assert_none(losses(snapshot("prompts", ours), today))


@pytest.mark.browser
def test_a_conversation(serve, visit):
    stored = read("conversation.json")
    with make_engine("") as engine:
        tab = visit(serve(engine))
        tab.import_file((STORED / "conversation.json").read_bytes())
        expect(tab.notice).not_to_contain_text("can't be imported")
        expect(tab.answers).to_have_text(["Héllo 🦊", "x = 2", "Cut"], timeout=10_000)
        assert_none(losses(stored, json.loads(tab.download("Export"))))


@pytest.mark.browser
def test_the_browsers_saved_state(serve, visit, browser):
    stored = read("browser.json")
    settings = json.loads(stored["localStorage"]["monokernel.settings"])["changed"]
    conversation, draft = (json.loads(stored["sessionStorage"][f"monokernel.{k}"]) for k in ("conversation", "draft"))
    with browser.add_init_script(RESTORE % json.dumps(stored)), make_engine("Hello") as engine:
        tab = visit(serve(engine))
        assert "dark" in tab.page.locator("body").get_attribute("class").split()
        code, language = tab.code.input_value(), tab.page.locator("#code-panel input").input_value()
        assert {"prompt": tab.prompt.input_value(), "code": code, "language": language} == draft
        tab.ask("And now?")
        *earlier, new = json.loads(tab.download("Export"))["turns"]
    assert_none(losses(conversation["turns"], earlier))
    assert_none(losses(settings, new["options"] | {"system": new["system"], "seed": str(new["options"]["seed"])}))
