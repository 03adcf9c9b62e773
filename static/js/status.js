// What the server is doing, and the header that shows it.

import { $, button, element, fillList, notify, setText } from "./dom.js";
import * as format from "./format.js";
import { abandonIfSilent, json, ServerError, SIGNED_OUT, SILENT } from "./server.js";

const LABELS = {
  loading: "Loading",
  ready: "Ready",
  failed: "Failed",
  gone: "Offline",
  silent: "Not answering",
  out: "Signed out",
};
const POLL_MS = { loading: 300, ready: 3000, failed: 2000, gone: 1000, silent: 1000, out: 3000 };
const TIMEOUT_MS = 4000;
const KEPT = "Your work is kept, and the page will reconnect by itself.";

const changes = new EventTarget();
let current = { state: "loading" };
let timer;

/** The engine's description, as last seen. */
export let engine = null;

/** Calls `listener` now if the engine is ready, and whenever it becomes so. */
export function onReady(listener) {
  changes.addEventListener("ready", () => listener(engine));
  if (current.state === "ready") listener(engine);
}

export const isLoading = () => current.state === "loading";

/** Waits while the model loads, unless `signal` aborts first. */
export async function loaded(signal) {
  while (isLoading() && !signal.aborted) await new Promise((resolve) => setTimeout(resolve, 50));
}

export async function poll() {
  const patience = new AbortController();
  const timeout = setTimeout(() => patience.abort(new ServerError(SILENT, { gone: true })), TIMEOUT_MS);
  const next = await json("status", null, patience.signal).catch((error) => {
    // A server that has failed exits, and its reason is worth more than the news that it has gone.
    if (current.state === "failed") return current;
    const state = { [SILENT]: "silent", [SIGNED_OUT]: "out" }[error.message] ?? "gone";
    return { state, message: error.gone === false ? error.message : null };
  });
  clearTimeout(timeout);
  if (next.state === "silent") abandonIfSilent();
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS[next.state]);
  if (JSON.stringify(next) === JSON.stringify(current)) return;
  if (next.state === "ready") engine = next;
  current = next;
  show();
  if (next.state === "ready") changes.dispatchEvent(new Event("ready"));
}

function show() {
  const { state, message, progress } = current;
  $("#status").dataset.state = state;
  setText($("#status"), LABELS[state]);
  const banner = $("#banner");
  if (state === "loading") {
    const [, done, total] = progress;
    const bar = element("progress", total > 1 ? { value: done, max: total } : {});
    notify(banner, `Getting the model ready: ${format.stage(...progress)}`, { kind: "info", extra: bar });
  } else if (state === "gone") {
    notify(banner, message ?? `The server has gone. ${KEPT}`);
  } else if (state === "silent") {
    notify(banner, `${SILENT} It may be suspended or overloaded. ${KEPT}`);
  } else if (state === "out") {
    notify(banner, `${SIGNED_OUT} Your work is kept.`, { extra: button("Sign in", () => location.reload()) });
  } else {
    notify(banner, state === "failed" && `The model can't run: ${message}`);
  }
  if (state === "ready") setText($("#note"), engine.note ?? "");
}

/** `speculates` is the visitor's own switch, as well as the engine's. */
export function showFacts(speculates) {
  const { model, device, backend, weights, kv, note, max_batch: batch } = engine;
  const facts = { Model: model, Device: device, Backend: backend, Weights: weights, ...(kv && { "KV cache": kv }) };
  const on = engine.drafter ? "learned drafter" : "on";
  facts.Speculation = speculates ? on : "off";
  if (batch > 1) facts.Batch = `up to ${batch}`;
  fillList($("#facts"), Object.entries(facts));
  $("#facts").children[2].lastChild.title = note ?? backend;
}
