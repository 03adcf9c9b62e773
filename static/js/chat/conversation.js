// The conversation as data, and its stored form.
//
// A turn is { prompt, text, times, sizes, options, system, ... }: a timeline, with the request that made it and the
// figures that the server gave.

import { splitReasoning } from "../answer.js";
import { meanRate } from "../timeline.js";

const FORMAT = "monokernel-conversation";
const VERSION = 1;

const isText = (value) => typeof value === "string";
const isCount = (value) => Number.isFinite(value) && value >= 0;
const isSeries = (value) => Array.isArray(value) && value.every(isCount);
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isOption = ([name, value]) => /^[a-z_]+$/.test(name) && (Number.isFinite(value) || typeof value === "boolean");

const OPTIONAL = {
  times: isSeries,
  sizes: isSeries,
  options: (value) => isObject(value) && Object.entries(value).every(isOption),
  begins_thinking: (value) => typeof value === "boolean",
  system: isText,
  model: isText,
  backend: isText,
  device: isText,
  finish_reason: isText,
  error: isText,
  prompt_tokens: isCount,
  cached_tokens: isCount,
  first_token_ms: isCount,
  tokens_per_second: isCount,
  bandwidth_share: isCount,
  bandwidth_limit: isCount,
};

export const toDocument = (turns, system) => ({ format: FORMAT, version: VERSION, system, turns });

/** Checks a stored conversation, and throws an error that says what is wrong with it. */
export function fromDocument(stored) {
  if (stored?.format !== FORMAT) throw new Error("it is not a conversation exported from this page");
  if (stored.version !== VERSION) {
    throw new Error(`its version is ${JSON.stringify(stored.version)}, and this page reads version ${VERSION}`);
  }
  if (!Array.isArray(stored.turns)) throw new Error('it has no list of "turns"');
  if (!isText(stored.system ?? "")) throw new Error('its "system" is not text');
  return { system: stored.system ?? "", turns: stored.turns.map(checkedTurn) };
}

function checkedTurn(stored, index) {
  const turn = { times: [], sizes: [] };
  for (const [name, isValid] of Object.entries({ prompt: isText, text: isText, ...OPTIONAL })) {
    const value = stored?.[name] ?? null;
    if (value === null && name in OPTIONAL) continue;
    if (!isValid(value)) throw new Error(`turn ${index + 1} has no valid "${name}"`);
    turn[name] = value;
  }
  if (turn.times.length !== turn.sizes.length) throw new Error(`turn ${index + 1} has unequal "times" and "sizes"`);
  return turn;
}

/** The messages that ask for `turn`'s answer. Earlier reasoning is left out, as thinking models expect. */
export function messages(earlier, turn) {
  return [
    ...(turn.system?.trim() ? [{ role: "system", content: turn.system }] : []),
    ...earlier.flatMap(({ prompt, text, begins_thinking: beginsThinking }) => [
      { role: "user", content: prompt },
      { role: "assistant", content: splitReasoning(text, beginsThinking).answer },
    ]),
    { role: "user", content: turn.prompt },
  ];
}

/** The server's figures where it gave them. An answer that is unfinished has only its timestamps. */
export function figures(turn, count = turn.times.length) {
  const whole = count === turn.times.length;
  const rate = (whole && turn.tokens_per_second) || meanRate(turn.times, count);
  return {
    rate,
    firstTokenMs: turn.first_token_ms ?? turn.times[0] * 1000,
    share: (whole && turn.bandwidth_share) || (rate && turn.bandwidth_limit ? rate / turn.bandwidth_limit : null),
  };
}
