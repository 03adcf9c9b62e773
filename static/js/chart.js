// A Plotly line chart over time that never takes more than a sixth of the main thread.

import { element } from "./dom.js";
import { url } from "./server.js";
import { colour, onThemeChange } from "./theme.js";

const MIN_GAP_MS = 100;
export const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

export const plotly = new Promise((resolve) => {
  document.head.append(element("script", { src: url("plotly.js"), onload: () => resolve(window.Plotly) }));
});

export function font() {
  return { family: getComputedStyle(document.body).getPropertyValue("--font"), size: 11, color: colour("axis") };
}

/** Plotly reads labels as HTML. */
export const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

export class Chart {
  #node;
  #describe;
  #timer = null;
  #gap = MIN_GAP_MS;

  /** `describe` is called at each draw, and returns { lines, seconds, top, unit, limit, logFrom }. */
  constructor(node, describe) {
    this.#node = node;
    this.#describe = describe;
    onThemeChange(() => this.refresh());
    new ResizeObserver(() => this.refresh()).observe(node);
  }

  /** A draw blocks for tens of milliseconds, so it always waits: the text that prompted it is painted first. */
  refresh() {
    this.#timer ??= setTimeout(() => this.#draw(), this.#gap);
  }

  /** Drops a draw that is due, for text that must be painted now. The next refresh comes soon after that text. */
  giveWay() {
    clearTimeout(this.#timer);
    [this.#timer, this.#gap] = [null, MIN_GAP_MS];
  }

  async #draw() {
    const Plotly = await plotly;
    this.#timer = null;
    const { clientWidth: width, clientHeight: height } = this.#node;
    if (!width) return;
    const began = performance.now();
    const figure = this.#describe();
    // Until there is a line to draw, an unseen one has Plotly run that code once, which is slow the first time.
    const lines = figure.lines.length ? figure.lines : [{ x: [-2, -1], y: [0, 0], colour: "accent", fill: true }];
    const scale = figure.seconds < 1 && !figure.logFrom ? 1000 : 1;
    const traces = lines.map((line) => trace(line, scale, figure.unit));
    await Plotly.react(this.#node, traces, { ...layout(figure, scale), width, height }, CONFIG);
    this.#gap = Math.min(Math.max(MIN_GAP_MS, 5 * (performance.now() - began)), 1000);
  }
}

function trace({ x, y, name = "", colour: hue, dash = "solid", fill }, scale, unit) {
  return {
    x: x.map((seconds) => seconds * scale),
    y,
    name: label(name),
    type: "scatter",
    mode: "lines",
    line: { color: colour(hue), width: 2, dash },
    fill: fill ? "tozeroy" : "none",
    fillcolor: `${colour(hue)}22`,
    hovertemplate: `%{y:,.0f} ${unit}${name ? "" : "<extra></extra>"}`,
  };
}

/** With `logFrom`, time is logarithmic, and starts at that many seconds. */
function timeAxis({ seconds, logFrom }, scale) {
  if (!logFrom) return { type: "linear", range: [0, seconds * scale], ticksuffix: scale === 1 ? " s" : " ms" };
  const ticktext = ["1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];
  const tickvals = ticktext.map((_, index) => 10 ** (index - 3));
  return { type: "log", range: [Math.log10(logFrom), Math.log10(seconds)], tickvals, ticktext, showgrid: true };
}

function layout(figure, scale) {
  const { top, limit } = figure;
  const grid = colour("grid");
  const axis = { fixedrange: true, gridcolor: grid, zerolinecolor: grid, nticks: 5, ticklabelstandoff: 5 };
  return {
    margin: { l: 42, r: 18, t: limit ? 16 : 8, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: font(),
    showlegend: false,
    dragmode: false,
    hovermode: "x",
    xaxis: { ...axis, showgrid: false, ...timeAxis(figure, scale) },
    yaxis: { ...axis, range: [0, Math.max(top, limit?.value ?? 0) * 1.15], tickformat: "~s" },
    shapes: limit
      ? [{ xref: "paper", type: "line", x0: 0, x1: 1, y0: limit.value, y1: limit.value, line: dashes(colour("limit")) }]
      : [],
    annotations: limit ? [key(limit.label)] : [],
  };
}

/** Above the plot, where a line that passes the limit can't cross it. */
function key(name) {
  const text = `<span style="color:${colour("limit")}"><b>– –</b></span> ${name}`;
  return { text, xref: "paper", yref: "paper", x: 1, y: 1, xanchor: "right", yanchor: "bottom", showarrow: false };
}

const dashes = (color) => ({ color, width: 1.5, dash: "dash" });
