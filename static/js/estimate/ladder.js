// A Plotly chart with a rung for each estimate, from its speed to its bandwidth limit, on a logarithmic scale.

import { CONFIG, font, label, plotly } from "../chart.js";
import * as format from "../format.js";
import { colour, onThemeChange } from "../theme.js";

const RUNG_PX = 28;
const AXIS_PX = 30;
const LABEL_PX = 52; // For the figure to the left of the slowest point.
const NAME_CHARS = 22;

const notRun = (point) => Object.keys(point.not_run).length > 0;
const measured = (point) => point.measured_tokens_per_second;
const shown = (point) => measured(point) ?? point.tokens_per_second;

export class Ladder {
  #node;
  #points = [];

  constructor(node) {
    this.#node = node;
    onThemeChange(() => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(node);
  }

  show(points) {
    this.#points = points.toSorted((a, b) => shown(b) - shown(a)).map((point, rung) => ({ ...point, rung }));
    this.#node.style.minHeight = `${RUNG_PX * points.length + AXIS_PX}px`;
    this.#node.ariaLabel = this.#points.map((point) => `${point.name}: ${describe(point).join(", ")}`).join(". ");
    this.#draw();
  }

  async #draw() {
    const Plotly = await plotly;
    const { clientWidth: width, clientHeight: height } = this.#node;
    if (!width || !this.#points.length) return;
    Plotly.react(this.#node, traces(this.#points), { ...layout(this.#points, width), width, height }, CONFIG);
  }
}

function describe(point) {
  const estimate = `${format.rate(point.tokens_per_second)} tokens/s estimated`;
  const limit = `limit ${format.rate(point.bandwidth_limit)}`;
  if (measured(point)) return [`${format.rate(measured(point))} tokens/s measured`, estimate, limit];
  return [estimate, ...point.marks, limit];
}

const painted = (color) => ({ color, line: { color, width: 2 } });

function traces(points) {
  const series = (name, subset, x, marker) => ({
    name,
    type: "scatter",
    mode: "markers",
    x: subset.map(x),
    y: subset.map(({ rung }) => rung),
    marker: { size: 10, ...marker },
    hoverinfo: "skip",
  });
  const speeds = (name, subset, symbol, hue) => ({
    ...series(name, subset, shown, { symbol, ...painted(subset.map(({ fits }) => colour(fits ? hue : "axis"))) }),
    mode: "markers+text",
    text: subset.map((point) => `${format.rate(shown(point))} `),
    textposition: "middle left",
    textfont: { color: colour("text") },
    hoverinfo: "text",
    hovertext: subset.map((point) => [`<b>${label(point.name)}</b>`, point.weights, ...describe(point)].join("<br>")),
  });
  const projected = points.filter((point) => !measured(point));
  const limit = { symbol: "line-ns-open", size: 12, ...painted(colour("limit")) };
  return [
    series("Bandwidth limit", points, (point) => point.bandwidth_limit, limit),
    speeds("Projection", projected.filter((point) => !notRun(point)), "circle-open", "accent"),
    speeds("Not run", projected.filter(notRun), "diamond-open", "lane-1"),
    speeds("Measured", points.filter(measured), "circle", "accent"),
  ];
}

function layout(points, width) {
  const left = 14 + 6.4 * Math.max(...points.map((point) => brief(point.name).length));
  const low = Math.log10(Math.min(...points.map(shown)));
  const high = Math.log10(Math.max(...points.map((point) => point.bandwidth_limit)));
  const perPixel = (high - low) / Math.max(width - left - LABEL_PX - 24, 40);
  const range = [low - LABEL_PX * perPixel, high + 12 * perPixel];
  const { rung } = points.find(({ chosen }) => chosen);
  const band = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: rung - 0.5, y1: rung + 0.5, line: { width: 0 } };
  const axis = { fixedrange: true, zeroline: false, ticklabelstandoff: 5 };
  return {
    margin: { l: left, r: 12, t: 4, b: AXIS_PX - 4 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: font(),
    showlegend: false,
    dragmode: false,
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: colour("surface"), font: { ...font(), color: colour("text") } },
    xaxis: { ...axis, ...ticks(range, perPixel), type: "log", range, gridcolor: colour("grid") },
    yaxis: {
      ...axis,
      range: [points.length - 0.5, -0.5],
      showgrid: false,
      tickvals: points.map((point) => point.rung),
      ticktext: points.map(({ name, chosen }) => (chosen ? `<b>${label(brief(name))}</b>` : label(brief(name)))),
    },
    shapes: [{ ...band, fillcolor: `${colour("accent")}18`, layer: "below" }, ...points.map(gap)],
  };
}

/** A name's end tells models apart better than its owner does. */
const brief = (name) => (name.length > NAME_CHARS ? `…${name.slice(1 - NAME_CHARS)}` : name);

function gap(point) {
  const line = { color: `${colour("axis")}55`, width: 1, dash: point.fits ? "solid" : "dot" };
  const { rung, bandwidth_limit: limit } = point;
  return { type: "line", x0: shown(point), x1: limit, y0: rung, y1: rung, line, layer: "below" };
}

/** Powers of ten, with the twos and fives between where they have room. */
function ticks([low, high], perPixel) {
  const steps = Math.log10(2) / perPixel > 34 ? [1, 2, 5] : [1];
  const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) }, (_, i) => 10 ** (Math.floor(low) + i));
  const tickvals = powers.flatMap((power) => steps.map((step) => step * power));
  const text = (value) => (value < 1000 ? `${Number(value.toPrecision(1))}` : `${value / 1000}k`);
  return { tickvals, ticktext: tickvals.map(text) };
}
