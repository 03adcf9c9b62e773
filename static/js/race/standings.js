// A race's result, as a sentence and a table.

import { $, setText, table } from "../dom.js";
import * as format from "../format.js";

const COLUMNS = ["Lane", "Tokens/s", "First token", "Speed-up", "Text"];

const times = (ratio) => (ratio ? `${format.number(ratio, 1)}×` : "–");

/** `lanes` are the views of the standings' rows, in order. Without standings the table stands ready and empty. */
export function showStandings(lanes, standings = null) {
  const rows = lanes.map((lane, index) => {
    const cells = standings ? figures(standings[index], index) : ["–", "–", "–", "–"];
    return [[lane.swatch(), lane.name], ...cells];
  });
  $("#race-result").replaceChildren(table(COLUMNS, rows));
  setText($("#race-verdict"), standings ? verdict(standings) : "");
  setText($("#race-footnote"), footnote(standings));
}

function figures(row, index) {
  const text = row.first_different_token ? `differs at token ${format.number(row.first_different_token)}` : "identical";
  return [
    format.rate(row.tokens_per_second),
    format.duration(row.first_token_ms),
    times(row.speed_up),
    index ? text : "reference",
  ];
}

function verdict(standings) {
  const timed = standings.filter((row) => row.tokens_per_second);
  const [best, ...others] = timed.sort((a, b) => b.tokens_per_second - a.tokens_per_second);
  if (!others.length) return "There is no second lane to compare with.";
  const margin = (row) => `${times(best.tokens_per_second / row.tokens_per_second)} as fast as ${row.lane}`;
  return `${best.lane} was ${new Intl.ListFormat("en").format(others.map(margin))}.`;
}

function footnote(standings) {
  if (!standings) {
    return "Lanes run one after another, so that none slows another, and then replay together on one clock.";
  }
  return [
    "Speed-up is over the slowest lane.",
    standings.some((row) => row.first_different_token) &&
      "Engines round differently, so their texts can part where two tokens are nearly tied.",
    standings.some((row) => row.backend === "server") &&
      "Another server runs its own model and sampler, and is timed as its text arrives.",
  ]
    .filter(Boolean)
    .join(" ");
}
