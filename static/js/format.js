// Figures as the page shows them. One that is unknown is a dash.

export function number(value, digits = 0) {
  if (!Number.isFinite(value)) return "–";
  return (formats[digits] ??= new Intl.NumberFormat("en-US", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
  })).format(value);
}
const formats = [];

export const rate = (value) => number(value, value < 100 ? 1 : 0);

export const perStep = (value) => number(value, 2);

export const percent = (share) => (Number.isFinite(share) ? `${number(share * 100)}%` : "–");

export function duration(ms) {
  if (!Number.isFinite(ms)) return "–";
  return ms < 1000 ? `${number(ms, ms < 10 ? 1 : 0)} ms` : `${number(ms / 1000, ms < 10_000 ? 2 : 1)} s`;
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const stage = (name, done, total) => (total > 1 ? `${name}, ${percent(done / total)}` : name);
