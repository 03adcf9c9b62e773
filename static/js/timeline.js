// A timeline is { text, times, sizes }: for each token, when it was chosen (in seconds) and its bytes of UTF-8.

const POINTS = 160;

export const emptyTimeline = () => ({ text: "", times: [], sizes: [] });

export function extend(timeline, { text, times, sizes }) {
  timeline.text += text;
  for (const time of times) timeline.times.push(time);
  for (const size of sizes) timeline.sizes.push(size);
}

/** Tokens a second over the first `count` tokens, or null if they span no time. */
export function meanRate(times, count = times.length) {
  const span = times[count - 1] - times[0];
  return span > 0 ? (count - 1) / span : null;
}

/** Evenly spaced indices below `count`, the last included: no more than a chart can show. */
export function sample(count) {
  const length = Math.min(count, POINTS);
  return Array.from({ length }, (_, i) => Math.round((i * (count - 1)) / Math.max(length - 1, 1)));
}

/** The rate along the first `count` tokens, each point averaged over the few tokens before it. */
export function rates(times, count = times.length) {
  const window = Math.max(8, Math.ceil(times.length / 40));
  const points = { x: [], y: [] };
  for (const index of sample(count)) {
    const from = Math.max(index - window, 0);
    if (times[index] <= times[from]) continue;
    points.x.push(times[index]);
    points.y.push((index - from) / (times[index] - times[from]));
  }
  return points;
}

/** Returns a function that gives the text and the token count as they stood at each of a rising series of times. */
export function rewind({ text, times, sizes }) {
  const bytes = new TextEncoder().encode(text);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  let [shown, count, offset] = ["", 0, 0];
  return (seconds) => {
    const start = offset;
    while (count < times.length && times[count] <= seconds) offset += sizes[count++];
    shown += decoder.decode(bytes.subarray(start, offset), { stream: true });
    return { text: count === times.length ? text : shown, count };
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
