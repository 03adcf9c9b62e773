"""Double clicks, reloads, wrong numbers and a server that hangs, in Chromium."""

import itertools
from threading import Event

import pytest

from tests.server.playground.tab import expect, prompt_of

pytestmark = pytest.mark.browser

CLIPPED = """field => {
    const style = getComputedStyle(field), pen = document.createElement("canvas").getContext("2d");
    pen.font = style.font;
    const room = field.clientWidth - parseFloat(style.paddingLeft) - parseFloat(style.paddingRight);
    const arrow = field.options ? 20 : 0;
    return pen.measureText(field.placeholder ?? field.selectedOptions[0].text).width + arrow > room;
}"""
SKIP_SEVEN_SECONDS = """() => {
    const now = performance.now.bind(performance);
    performance.now = () => now() + 7000;
}"""


def test_no_turn_is_lost(scripted):
    numbers = itertools.count(1)
    tab, backend = scripted(lambda job: f"Answer {next(numbers)}", rate=200)
    three = ["Answer 1", "Answer 2", "Answer 3"]
    for prompt in "abc":
        tab.ask(prompt)

    tab.button("New chat").dblclick()
    expect(tab.turns).to_have_count(0)
    tab.button("New chat").click()
    tab.button("Undo").click()
    expect(tab.answers).to_have_text(three)

    tab.button("Regenerate").last.click()
    expect(tab.answers.last).to_have_text("Answer 4")
    tab.button("Replay slowly").last.click()
    expect(tab.notice).to_have_text("The answer was replaced.Undo")  # The replay has come and gone.
    tab.button("Edit").last.click()
    tab.page.get_by_label("Edit your message").fill("d")
    tab.button("Resend").dblclick()
    expect(tab.answers.last).to_have_text("Answer 5")
    tab.wait_answered(3)
    tab.button("Undo").click()
    expect(tab.answers.last).to_have_text("Answer 4")

    backend.script = [*b"Half", Event()]
    tab.button("Regenerate").first.click()
    expect(tab.answers).to_have_text(["Half"])
    tab.reload()
    expect(tab.answers).to_have_text([*three[:2], "Answer 4"])
    for earlier in (["Half"], three):
        tab.button("Undo").click()
        expect(tab.answers).to_have_text(earlier)

    with tab.page.expect_file_chooser() as chooser:
        tab.button("Import").click()
    chooser.value.element.evaluate("""input => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(2 ** 25 + 1)], "huge.json"));
        input.files = files.files;
        input.dispatchEvent(new Event("change"));
    }""")
    expect(tab.notice).to_contain_text("larger than the limit of 32 MiB")
    expect(tab.answers).to_have_text(three)


def test_forms_the_tab_and_the_theme_outlast_a_reload_and_errors_name_the_fields(scripted):
    tab, _ = scripted()
    page, body = tab.page, tab.page.locator("body")
    page.emulate_media(color_scheme="dark")
    expect(body).to_contain_class("dark")
    page.click("#theme")
    page.set_viewport_size({"width": 320, "height": 640})
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        expect(body).not_to_contain_class("dark")
    assert not tab.prompt.evaluate(CLIPPED)

    tab.open_tab("Race")
    page.locator("#race-prompt textarea").fill("My race")
    page.locator("#race-seed input").fill("99999999999999999999")
    tab.button("Start the race").click()
    expect(page.locator("#race-notice")).to_have_text("Seed: enter a whole number from 0 to 999,999,999,999,999.")
    page.locator("#race-seed input").fill("7")
    tab.open_tab("Profile")
    expect(page.locator("#profile-notice")).to_be_visible()
    page.locator("#profile-context input").fill("77")
    tab.open_tab("Estimate")
    model, weights = page.get_by_label("Model", exact=True), page.get_by_label("Weights", exact=True)
    model.select_option("qwen2.5-coder-7b")
    assert not weights.evaluate(CLIPPED)
    page.get_by_label("Card", exact=True).select_option("RTX 3090")
    page.get_by_label("Context", exact=True).fill("40000")
    model.select_option("gpt-oss-120b")
    expect(page.locator("#estimate-figures")).to_contain_text("would fit with GPUs set to")
    model.select_option(label="Paste a config.json")
    page.get_by_label("config.json").fill('{"model_type": "mine"}')

    page.goto("about:blank")
    page.goto(tab.address)
    expect(page.get_by_label("config.json")).to_be_visible()
    expect(page.get_by_label("config.json")).to_have_value('{"model_type": "mine"}')
    expect(page.get_by_label("Card", exact=True)).to_have_value("RTX 3090")
    tab.open_tab("Profile")
    expect(page.locator("#profile-notice")).to_be_visible()
    tab.open_tab("Race")
    expect(page.locator(".lane").first).to_be_visible()
    page.wait_for_timeout(500)  # Gradio sets a tab's values once more, just after it has shown them.
    for field, value in {
        "race-prompt textarea": "My race",
        "race-seed input": "7",
        "profile-context input": "77",
    }.items():
        expect(page.locator(f"#{field}")).to_have_value(value)
    expect(page).to_have_url(f"{tab.address}#race")


def test_a_double_click_starts_once_and_every_wait_ends(scripted):
    tab, backend = scripted([*b"On and on", Event()])
    page, states = tab.page, tab.page.locator("#race-lanes .state")
    tab.open_tab("Race")
    tab.button("Start the race").dblclick()
    expect(states.first).to_have_text("Running")
    expect(states.last).to_have_text("Waiting for its turn")
    tab.button("Stop").click()
    expect(states.first).to_have_text("Did not finish")
    expect(states.last).to_have_text("Did not start")
    tab.open_tab("Estimate")
    expect(page.locator("#estimate-result")).to_be_visible()

    tab.open_tab("Chat")
    tab.prompt.fill("Go")
    tab.button("Send").dblclick()
    expect(tab.answers).to_have_text(["On and on"])
    expect(tab.button("Stop")).to_be_visible()
    assert prompt_of(backend.jobs[-1]).count("Go") == 1

    unanswered = []  # As with a suspended server, whose connections stay open.
    page.route("**/playground/{status,estimate}", lambda route: unanswered.append(route))
    tab.open_tab("Estimate")
    page.get_by_label("Context", exact=True).fill("1000")
    expect(page.locator("#estimate-result")).to_be_hidden()
    page.evaluate(SKIP_SEVEN_SECONDS)  # Of the ten that the page allows a silent server.
    expect(page.locator("#status")).to_have_text("Not answering")
    expect(page.locator("#estimate-notice")).to_have_text("The server is not answering.")
    expect(tab.turns.locator(".state")).to_have_text("Interrupted: The server is not answering.")
    page.unroute_all()
    tab.wait_ready()
    expect(page.locator("#estimate-title")).to_contain_text("1,000")
