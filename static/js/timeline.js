// A timeline is { text, times, sizes }: for each token, when it was chosen (in seconds) and its bytes of UTF-8.

import { pace, stepEnds } from "./steps.js";

const POINTS = 160;

export const emptyTimeline = () => ({ text: "", times: [], sizes: [] });

export function extend(timeline, { text, times, sizes, drafted }) {
  timeline.text += text;
  for (const time of times) timeline.times.push(time);
  for (const size of sizes) timeline.sizes.push(size);
  for (const flag of drafted ?? []) (timeline.drafted ??= []).push(flag);
}

/** Evenly spaced indices below `count`, the last included: no more than a chart can show. */
export function sample(count) {
  const length = Math.min(count, POINTS);
  return Array.from({ length }, (_, i) => Math.round((i * (count - 1)) / Math.max(length - 1, 1)));
}

/** The rate along the first `count` tokens, each point averaged over the few whole steps before it. */
export function rates(timeline, count) {
  const { times } = timeline;
  const ends = stepEnds(timeline);
  const window = Math.max(8, Math.ceil(ends.length / 40));
  const points = { x: [], y: [], tokensPerStep: [] };
  for (const step of sample(ends.findLastIndex((end) => end < count) + 1)) {
    const steps = Math.min(window, step);
    const [from, to] = [ends[step - steps], ends[step]];
    if (times[to] <= times[from]) continue;
    points.x.push(times[to]);
    points.y.push((to - from) / (times[to] - times[from]));
    points.tokensPerStep.push((to - from) / steps);
  }
  return points;
}

/** The highest rate worth charting. Drafts may lift it, but one burst of steps must not flatten the line. */
export function peakRate(timeline) {
  const { y, tokensPerStep } = rates(timeline, Infinity);
  return Math.min(Math.max(...y), 2 * pace(timeline).stepsPerSecond * Math.max(...tokensPerStep));
}

/** Returns a function that gives the text that is new at each of a rising series of token counts. */
export function reader({ text, sizes }) {
  const bytes = new TextEncoder().encode(text);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  let [read, offset] = [0, 0];
  return (count) => {
    const start = offset;
    while (read < count) offset += sizes[read++];
    if (read === sizes.length) offset = bytes.length;
    return decoder.decode(bytes.subarray(start, offset), { stream: true });
  };
}

/** Returns a function that gives the text and the token count as they stood at each of a rising series of times. */
export function rewind(timeline) {
  const { times } = timeline;
  const read = reader(timeline);
  let [text, count] = ["", 0];
  return (seconds) => {
    while (count < times.length && times[count] <= seconds) count++;
    text += read(count);
    return { text, count };
  };
}

/** Runs a clock from `start` to `end` seconds, `slowdown` times slower than life. Returns a function that ends it. */
export function play({ start = 0, end, slowdown, onTick, onEnd }) {
  const began = performance.now();
  let frame = requestAnimationFrame(function tick() {
    const seconds = start + (performance.now() - began) / 1000 / slowdown;
    if (seconds >= end) return finish();
    onTick(seconds);
    frame = requestAnimationFrame(tick);
  });
  function finish() {
    if (frame === null) return;
    cancelAnimationFrame(frame);
    frame = null;
    onEnd();
  }
  return finish;
}
