// The panel beside the conversation: one answer's rate, chart and figures.

import { Chart } from "../chart.js";
import { $, fillList, setText } from "../dom.js";
import * as format from "../format.js";
import { engine, onReady } from "../status.js";
import { emptyTimeline, meanRate, rates } from "../timeline.js";
import { figures } from "./conversation.js";

export class SpeedPanel {
  #turn = emptyTimeline();
  #count = 0;
  chart = new Chart($("#speed-chart"), () => this.#figure());

  constructor() {
    this.show();
    onReady(() => this.show(this.#turn));
  }

  /** Shows the first `count` tokens of a turn. `mode` says what is going on, such as "Live". */
  show(turn = emptyTimeline(), mode = "", count = turn.times.length) {
    [this.#turn, this.#count] = [turn, count];
    const { rate, firstTokenMs, share } = figures(turn, count);
    setText($("#speed-mode"), mode);
    setText($("#speed-now strong"), format.rate(rate));
    fillList($("#speed-figures"), [
      ["First token", format.duration(firstTokenMs)],
      ["Tokens", count ? format.number(count) : "–"],
      ["Bandwidth used", format.percent(share)],
    ]);
    const caption = this.#limit()
      ? "Each token reads all the weights once, so the card's memory bandwidth sets the limit."
      : "This device's memory bandwidth is unknown, so no limit is drawn.";
    setText($("#speed-caption"), engine ? caption : "");
    this.chart.refresh();
  }

  #limit() {
    return (this.#turn.times.length ? this.#turn : engine)?.bandwidth_limit;
  }

  #figure() {
    const { times } = this.#turn;
    const points = rates(times, this.#count);
    const value = this.#limit();
    return {
      lines: points.x.length ? [{ ...points, colour: "accent", fill: true }] : [],
      seconds: times.at(-1) || 1,
      // One burst must not flatten the rest of the line.
      top: points.x.length ? Math.min(Math.max(...rates(times).y), 2 * meanRate(times)) : 100,
      unit: "tokens/s",
      limit: value && { value, label: `Bandwidth limit: ${format.number(value)} tokens/s` },
    };
  }
}
