"""Draws tokens/s against context from the output of several `monokernel bench --json --context N`, one a line."""

import argparse
import json
import shutil
from pathlib import Path

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright


def figure(runs):
    runs = sorted(runs, key=lambda run: run["context"])
    first, contexts = runs[0], [run["context"] for run in runs]
    limit = [run["peak_bandwidth"] / run["bytes_per_token"] for run in runs]
    rates = [run["tokens_per_second"] for run in runs]
    chart = go.Figure()
    chart.add_scatter(x=contexts, y=limit, name="Datasheet bandwidth limit", line={"dash": "dash", "color": "#94a3b8"})
    labels = {"text": [f"{rate:,.0f}" for rate in rates], "textposition": "bottom center"}
    chart.add_scatter(x=contexts, y=rates, name=first["backend"], mode="lines+markers+text", **labels)
    chart.update_traces(mode="lines", selector=0)
    chart.update_traces(line_color="#2563eb", selector=1)
    weights = "real" if first["real_weights"] else "random"
    return chart.update_layout(
        template="plotly_white",
        title=f"{first['model']}, {weights} {first['weights']} weights, on {first['device']}",
        xaxis={"type": "log", "title": "Prompt tokens", "tickvals": contexts, "tickformat": ","},
        yaxis={"title": "Tokens/s", "rangemode": "tozero"},
        legend={"x": 0.02, "y": 0.05},
        margin={"l": 60, "r": 20, "t": 60, "b": 50},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("png", type=Path)
    options = parser.parse_args()
    chart = figure(map(json.loads, options.results.read_text().splitlines()))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 860, "height": 440})
        page.set_content(chart.to_html(config={"staticPlot": True}, default_height="420px"))
        page.wait_for_selector(".scatterlayer .point")
        page.screenshot(path=options.png)


if __name__ == "__main__":
    main()
