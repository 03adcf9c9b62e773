"""Where a token's time goes inside the kernel: the trace, and its picture by block."""

import json
from base64 import b64encode
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.cuda.backend import KernelBackend
from ..backends.cuda.profile import FINAL_STAGES, LAYER_STAGES, Profile
from ..backends.failures import explain
from ..errors import BackendError
from ..files import write_whole
from ..runtime.engine import Engine
from ..runtime.internals import loaded_model

_IDLE = {"no work": "rgba(0,0,0,0)", "waiting for other blocks": "#c3c8d0", "waiting for weights": "#59606c"}
_WORK = ("#0072b2", "#cc79a7", "#56b4e9", "#7b52c9", "#009e73", "#e69f00", "#d55e00", "#f0e442")
_COLOURS = _IDLE | dict(zip(LAYER_STAGES + FINAL_STAGES, _WORK, strict=True))
_NOTE = "Within a stage, each wait is drawn as one piece, ahead of the work."


def trace(engine: Engine, context: int) -> Profile:
    """One greedy token after `context` positions. It takes a turn in the engine's queue."""
    backend = loaded_model(engine).backend
    if not isinstance(backend, KernelBackend):
        raise BackendError(f"Only the monokernel backend can be profiled, and this one is {engine.info.backend}")
    with engine.exclusive():
        try:
            return backend.profile(context)
        except Exception as error:
            raise explain(error)  # noqa: B904 - explain() sets the cause


def figure(profile: Profile) -> dict[str, Any]:
    """A Plotly figure as plain JSON: the whole token above, and its middle layer below.

    Both are heat maps, since a bar for each of some 20,000 spans would bring a browser to a halt.
    """
    end = profile.start + profile.duration
    starts = [index for index, name in enumerate(profile.stages) if name in (LAYER_STAGES[0], FINAL_STAGES[0])]
    layer = (len(starts) - 1) // 2
    first, last = starts[layer], starts[layer + 1] - 1
    whole = _panel(profile, 0, float(end.max()), columns=1400)
    detail = _panel(profile, float(profile.start[:, first].min()), float(end[:, last].max()), columns=500)
    states = states_of(profile)
    bands = [[(index + side) / len(states), _COLOURS[name]] for index, name in enumerate(states) for side in (0, 1)]
    key = {"tickvals": list(range(len(states))), "ticktext": ["", *states[1:]], "thickness": 14, "outlinewidth": 0}
    block = {"title": {"text": "Block"}, "autorange": "reversed", "showgrid": False, "zeroline": False}
    time = {"ticksuffix": " µs", "showgrid": False, "zeroline": False}
    return {
        "data": [whole, {**detail, "xaxis": "x2", "yaxis": "y2"}],
        "layout": {
            "coloraxis": {"colorscale": bands, "cmin": -0.5, "cmax": len(states) - 0.5, "colorbar": key},
            "xaxis": {**time, "title": {"text": "One token"}},
            "yaxis": {**block, "domain": [0.57, 1]},
            "xaxis2": {**time, "title": {"text": f"Layer {layer}. {_NOTE}"}, "anchor": "y2"},
            "yaxis2": {**block, "domain": [0, 0.43], "anchor": "x2"},
            "margin": {"l": 60, "r": 10, "t": 40, "b": 60},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
        },
    }


def states_of(profile: Profile) -> list[str]:
    return [*_IDLE, *dict.fromkeys(profile.stages)]


def states_at(profile: Profile, times: NDArray[np.float64]) -> NDArray[np.uint8]:
    """[block, time]: indices into `states_of`."""
    working = np.array(list(map(states_of(profile).index, profile.stages)))
    rows = []
    for start, duration, hand_off, weights in zip(
        profile.start, profile.duration, profile.hand_off, profile.weights, strict=True
    ):
        stage = np.maximum(np.searchsorted(start, times, side="right") - 1, 0)
        into = times - start[stage]
        cases = [(into < 0) | (into > duration[stage]), into < hand_off[stage], into < (hand_off + weights)[stage]]
        rows.append(np.select(cases, [0, 1, 2], working[stage]))
    return np.array(rows, dtype=np.uint8)


def save(profile: Profile, path: Path, title: str) -> None:
    """A page that needs no network; or, for a .json path, the figure alone, which needs no plotly package."""
    plot = figure(profile)
    plot["layout"]["title"] = {"text": escape(title, quote=False)}
    if path.suffix == ".json":
        text = json.dumps(plot)
    else:
        import plotly.io

        text = plotly.io.to_html(plot, include_plotlyjs=True, validate=False, default_height="95vh")
    write_whole(path, text)


def _panel(profile: Profile, begin: float, end: float, columns: int) -> dict[str, Any]:
    width = (end - begin) / columns
    states = states_at(profile, begin + width * (np.arange(columns) + 0.5))
    return {
        "type": "heatmap",
        "z": {"dtype": "u1", "bdata": b64encode(states.tobytes()).decode(), "shape": f"{len(states)},{columns}"},
        "x0": begin + width / 2,
        "dx": width,
        "coloraxis": "coloraxis",
        "hovertemplate": "block %{y} at %{x:.1f}<extra></extra>",
    }
