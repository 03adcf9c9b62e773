"""The calculator's routes, and its tab in Chromium."""

import json

import pytest

from monokernel.estimate.measurements import read_rows
from monokernel.server import playground
from monokernel.server.playground.routes import add_routes
from monokernel.server.state import EngineState
from tests.server.live import running
from tests.server.playground.tab import expect

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": False,
}


def test_the_routes_work_while_the_model_loads_and_take_no_path(monkeypatch, tiny_model):
    monkeypatch.setattr(playground, "mount", add_routes)
    with running(EngineState(), ui=playground.UiSettings()) as client:

        def ask(**body):
            reply = client.post("/playground/estimate", json={"gpu": "h100", **body})
            return reply.status_code, reply.json()

        assert ask(shape="gpt-oss-20b")[1]["weights"] == "mxfp4"
        assert ask()[0] == 503
        for field in ("shape", "config", "model"):
            assert ask(**{field: str(tiny_model / "config.json")})[0] == 400

        # Were this pattern run, it would find a projection that is left unquantised, and count more bytes.
        fp8 = {"quantization_config": {"quant_method": "fp8", "ignore": ["re:.*q_proj"]}}
        found = ask(config="\ufeff" + json.dumps(LLAMA | fp8))[1]
        assert (found["weights"], found["not_run"]) == ("fp8", {})
        whole = ask(config=json.dumps(LLAMA | {"quantization_config": {"quant_method": "fp8"}}))[1]
        assert found["weight_bytes_per_token"] == whole["weight_bytes_per_token"]


@pytest.mark.browser
def test_the_tab_by_keyboard_in_each_theme_and_width(scripted):
    tab, _ = scripted(model="<b>owner</b>/served")
    page, keys = tab.page, tab.page.keyboard
    title, notice, marks = (page.locator(f"#estimate-{name}") for name in ("title", "notice", "marks .tag"))

    def points(chart, until):
        """The names in each of a chart's traces."""
        figure = tab.chart(f"#estimate-{chart}", until)
        names = [name.removeprefix("<b>").removesuffix("</b>") for name in figure["layout"]["yaxis"]["ticktext"]]
        return {trace["name"]: {names[rung] for rung in trace["y"]} for trace in figure["data"]}

    page.get_by_role("tab", name="Estimate").press("Enter")
    card = read_rows()[0].gpu
    expect(title).to_contain_text(f"qwen2.5-coder-1.5b in bfloat16 on one {card}")
    drawn = points("models", "true")
    assert drawn["Measured"] == {r.shape for r in read_rows() if (r.gpu, r.weights, r.context) == (card, None, 384)}
    assert drawn["Not run"] == {"deepseek-v4-flash", "deepseek-v4-pro"}
    assert "qwen3-1.7b" in drawn["Projection"]
    assert {"MI300X", "RTX 4090"} <= points("cards", "true")["Not run"]

    for typed in ("qwen3-coder", "RTX 3090", "2", "int4", "9000"):
        keys.press("Tab")
        keys.type(typed)
    expect(title).to_contain_text("qwen3-coder-30b-a3b in int4 on 2 x RTX 3090")
    expect(title).to_contain_text("9,000")
    expect(marks).to_have_text(["a projection", "card not run", "GPU count not run"])
    assert points("cards", "!data[3].x.length && !data[1].x.length")["Projection"] == set()
    keys.type("000")
    expect(notice).to_contain_text("takes up to 262144")
    expect(title).to_be_hidden()
    page.get_by_label("Context", exact=True).fill("100")

    page.get_by_label("Model", exact=True).select_option(label="Loaded: <b>owner</b>/served")
    expect(title).to_contain_text("<b>owner</b>/served")
    expect(page.locator("#estimate-models")).to_contain_text("<b>owner</b>/served")
    page.get_by_label("Model", exact=True).select_option(label="Paste a config.json")
    page.get_by_label("config.json").fill("{")
    expect(notice).to_contain_text("not valid JSON")
    page.get_by_label("config.json").fill(json.dumps(LLAMA | {"model_type": "<i>new</i>", "hidden_act": "silu"}))
    expect(page.locator("#estimate-figures")).to_contain_text("7.50B of 8.03B")
    expect(page.locator("#estimate-notes")).to_contain_text("does not run the <i>new</i> family")

    light = tab.chart("#estimate-cards", "true")["layout"]["font"]["color"]
    page.get_by_label("Switch between light and dark").click()
    page.set_viewport_size({"width": 360, "height": 700})
    tab.chart("#estimate-cards", f"layout.font.color != '{light}' && layout.width < 340")
    expect(page.get_by_role("tab", name="Estimate")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
