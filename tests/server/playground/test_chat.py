"""A conversation's flows, in Chromium."""

import json
import os
import subprocess
import sys
from threading import Event

import pytest

from monokernel.backends.base import Verdict
from tests.server.live import wait_until
from tests.server.playground.tab import expect, prompt_of
from tests.support.formats import final, harmony_engine, on, tokens
from tests.support.tokenizer import EOS, TEMPLATE

pytestmark = pytest.mark.browser


def numbered():
    numbers = iter(range(1, 100))
    return lambda job: f"Answer {next(numbers)}"


@pytest.mark.real_model
def test_a_suggested_prompt_is_answered_by_the_real_model(real_engine, serve, visit):
    tab = visit(serve(real_engine))
    info = real_engine.info
    facts = [info.model, info.device, info.backend, info.weights, "learned drafter" if info.drafter else "on"]
    expect(tab.page.locator("#facts dd")).to_contain_text(facts)
    tab.page.locator("#suggestions button").first.click()
    tab.wait_answered(1, timeout=120_000)
    expect(tab.answers.locator("p").nth(1)).to_be_visible()  # Prose, code, prose again.

    scope = {}
    exec(tab.copied(tab.button("Copy code").first), scope)
    assert [scope["is_prime"](n) for n in (1, 2, 9, 13)] == [False, True, False, True]
    expect(tab.answers.locator(".keyword").first).to_have_text("def")
    expect(tab.turns.locator(".figures")).to_contain_text(f"{info.backend} on {info.device}")
    assert min(tab.chart("#speed-chart", "data[0].y.length > 8")["data"][0]["y"]) > 0  # A point a step.


def test_follow_up_regenerate_edit_and_new_chat(scripted):
    tab, backend = scripted(numbered())
    tab.prompt.press("Enter")
    tab.prompt.press_sequentially("one")
    tab.prompt.press("Shift+Enter")
    tab.prompt.press_sequentially("more")
    tab.prompt.press("Enter")
    tab.wait_answered(1)
    expect(tab.prompt).to_have_value("")
    tab.prompt.fill("two")
    tab.button("Send").click()
    expect(tab.answers).to_have_text(["Answer 1", "Answer 2"])
    assert prompt_of(backend.jobs[1]) == "user\none\nmore\nassistant\nAnswer 1\nuser\ntwo\nassistant\n"

    tab.button("Regenerate").last.click()
    expect(tab.answers).to_have_text(["Answer 1", "Answer 3"])
    assert backend.jobs[2].prompt == backend.jobs[1].prompt
    assert backend.jobs[2].sampling.seed != backend.jobs[1].sampling.seed

    tab.button("Edit").first.click()
    tab.page.get_by_label("Edit your message").fill("changed")
    tab.button("Resend").click()
    expect(tab.answers).to_have_text(["Answer 4"])
    assert prompt_of(backend.jobs[3]) == "user\nchanged\nassistant\n"
    tab.button("Undo").click()
    expect(tab.answers).to_have_text(["Answer 1", "Answer 3"])
    expect(tab.turns.locator(".bubble")).to_have_text(["one\nmore", "two"])

    tab.button("New chat").click()
    expect(tab.turns).to_have_count(0)
    tab.ask("afresh")
    assert prompt_of(backend.jobs[4]) == "user\nafresh\nassistant\n"


def test_settings_reach_the_engine_and_a_reload_keeps_everything(scripted):
    tab, backend = scripted("A **long** answer")
    tab.open_settings()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Think before answering").uncheck()
    for label, value in {"Temperature": "0.7", "Top-k": "5", "Top-p": "0.9", "Max tokens": "10"}.items():
        tab.setting(label).fill(value)
    tab.page.get_by_label("Seed").fill("x")
    tab.send("hi")
    expect(tab.notice).to_contain_text("The seed must be a whole number")
    tab.page.get_by_label("Seed").fill("42")
    tab.ask("hi")
    sampling = backend.jobs[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0.7, 5, 0.9, 42)
    assert prompt_of(backend.jobs[0]).startswith("system\nBe brief.\nuser\nhi\n")
    assert backend.jobs[0].prompt[-1] > EOS  # The template's own </think>.
    expect(tab.turns.locator(".state")).to_contain_text("Cut off at the token limit")

    tab.prompt.fill("half typed")
    tab.reload()
    expect(tab.answers.locator("strong")).to_have_text("long")
    expect(tab.prompt).to_have_value("half typed")
    tab.open_settings()
    expect(tab.setting("Temperature")).to_have_value("0.7")
    tab.ask("again")
    assert backend.jobs[1].sampling == sampling

    tab.button("Restore the model's defaults").click()
    expect(tab.setting("Temperature")).to_have_value("0")
    expect(tab.page.get_by_label("System prompt")).to_have_value("Be brief.")


def test_export_and_import(scripted):
    tab, backend = scripted(numbered())
    tab.ask("héllo 🦊")
    exported = tab.download("Export")
    stored = json.loads(exported)
    assert (stored["version"], stored["turns"][0]["prompt"]) == (1, "héllo 🦊")

    for data, cause in [
        (exported[:-9], "not valid JSON"),
        (b"[]", "not a conversation"),
        (exported.replace("é".encode(), b"\xe9"), "not UTF-8"),
        (exported.replace(b'"drafted":[0', b'"drafted":[0,0'), 'unequal "times" and "drafted"'),
        (json.dumps(stored | {"version": 2}).encode(), "its version is 2"),
        (json.dumps(stored | {"turns": [{"prompt": "a", "text": 5}]}).encode(), 'turn 1 has no valid "text"'),
    ]:
        tab.import_file(data)
        expect(tab.notice).to_contain_text(cause)
        expect(tab.answers).to_have_text(["Answer 1"])

    tab.button("New chat").click()
    tab.import_file(exported)
    expect(tab.answers).to_have_text(["Answer 1"])
    known = {name: value for name, value in stored["turns"][0].items() if value is not None}
    assert json.loads(tab.download("Export"))["turns"] == [known]

    by_hand = stored | {"system": "Be kind.", "turns": [{"prompt": "é", "text": "b"}]}
    for encoding in ("utf-8-sig", "utf-16"):
        tab.button("New chat").click()
        tab.import_file(json.dumps(by_hand, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
        expect(tab.answers).to_have_text(["b"])
    tab.ask("c")
    assert prompt_of(backend.jobs[-1]) == "system\nBe kind.\nuser\né\nassistant\nb\nuser\nc\nassistant\n"


def test_the_chart_the_figures_and_the_replay_come_from_the_timestamps(scripted):
    text = "🦊 runs. " * 12
    tab, _ = scripted(text, rate=500, device="NVIDIA H100 80GB HBM3")
    tab.ask("go")
    turn = json.loads(tab.download("Export"))["turns"][0]
    times = turn["times"]
    assert len(times) == len(text.encode()) + 1

    figure = tab.chart("#speed-chart", f"data[0].y.length == {len(times) - 1}")
    assert figure["data"][0]["y"][-1] == pytest.approx(8 / (times[-1] - times[-9]))
    assert figure["layout"]["shapes"][0]["y0"] == pytest.approx(3.35e12 / 212_992)  # The scripted model's bytes.
    for part in ("tokens/s", "first token", f"{len(times)} out", "% of bandwidth", "scripted on NVIDIA H100"):
        expect(tab.turns.locator(".figures")).to_contain_text(part)

    tab.answers.evaluate("""node => {
        window.seen = [];
        new MutationObserver(() => seen.push(node.textContent.trim()))
            .observe(node, { childList: true, subtree: true });
    }""")
    tab.button("Replay slowly").click()
    expect(tab.page.locator("#speed-mode")).to_contain_text("slower")
    expect(tab.button("End replay")).to_be_hidden()
    expect(tab.answers).to_have_text(text)
    seen = tab.page.evaluate("seen")
    assert len(set(seen)) > 3
    assert all(text.startswith(step) for step in seen)


def test_the_copied_code_repeats_the_request(scripted):
    tab, backend = scripted("Done.")
    tab.ask("First")
    awkward = 'It\'s "$HOME" \\n `ls` 🦊\n```\nx\n```'
    tab.paste_code(awkward)
    tab.ask(awkward)
    tab.button("Copy as code").last.click()
    buttons = tab.page.locator("#snippets .copy")
    curl, python = tab.copied(buttons.first), tab.copied(buttons.last)
    for command in (["bash", "-c", curl], [sys.executable, "-c", python]):
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        assert "Done." in subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    original, *repeats = [(job.prompt, job.sampling, job.max_tokens, job.prediction) for job in backend.jobs[1:]]
    assert original[-1] == list(f"````\n{awkward}\n````".encode())
    assert repeats == [original, original]


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        (TEMPLATE, b"<think>", b"</think>"),
        (TEMPLATE + "<think>\n", b"", b"</think>"),
        (TEMPLATE.replace("<think></think>", "<channel|>"), b"<|channel>thought\n", b"<channel|>"),
    ],
    ids=["opened by the model", "opened by the template", "in Gemma's tags"],
)
def test_reasoning_folds_away_and_is_not_sent_back(scripted, template, opening, closing):
    go_on = Event()
    tab, backend = scripted([*opening, *b"Let me see", go_on, *closing, *b"\n\nFour.", EOS], template=template)
    tab.send("2+2?")
    expect(tab.page.get_by_text("Let me see")).to_be_visible()
    go_on.set()
    expect(tab.answers).to_have_text(["Four."])
    expect(tab.page.get_by_text("Let me see")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.get_by_text("Let me see")).to_be_visible()
    tab.send("Sure?")
    wait_until(lambda: len(backend.jobs) == 2)
    assert "assistant\nFour.\n" in prompt_of(backend.jobs[1])


def test_the_analysis_channel_folds_away_too(serve, visit):
    answer = tokens(on("analysis", "Is </think> a tag?") + final("Four."))
    engine, backend = harmony_engine(answer, judge=lambda job, index, token: Verdict(token == ord("F")))
    with engine:
        tab = visit(serve(engine))
        tab.ask("2+2?")
        expect(tab.page.get_by_text("a tag?")).to_be_hidden()
        tab.page.get_by_text("Reasoning").click()
        expect(tab.page.get_by_text("a tag?")).to_be_visible()
        tab.ask("Sure?")
        expect(tab.answers).to_have_text(["Four.", "Four."])
        assert prompt_of(backend.jobs[1]).endswith("2+2?assistantfinalFour.userSure?assistant")
        tab.button("Show drafts").first.click()
        expect(tab.page.locator(".drafts .source mark")).to_have_text(["</think>\n\nF"])
