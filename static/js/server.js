// Requests to the page's own routes.

export const url = (path) => new URL(`../../${path}`, import.meta.url);

export const GONE = "The server can't be reached.";

export class ServerError extends Error {
  constructor(message, { gone = false, contextFull = false } = {}) {
    super(message);
    Object.assign(this, { gone, contextFull });
  }
}

const refusal = (event) => new ServerError(event.message, { contextFull: event.context_full });

async function request(path, body, signal) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url(path), { ...post, signal }).catch(() => {
    throw new ServerError(GONE, { gone: true });
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ServerError("You are signed out. Reload the page to sign in again.");
  const reply = await response.json().catch(() => null);
  throw reply?.message || reply?.error ? refusal(reply.error ?? reply) : new ServerError(GONE, { gone: true });
}

export async function json(path, body, signal) {
  return (await request(path, body, signal)).json();
}

/** Posts `body`, and hands each server-sent event to `handle` until that returns true, for the last one. */
export async function stream(path, body, signal, handle) {
  const reader = (await request(path, body, signal)).body.getReader();
  const decoder = new TextDecoder();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The connection to the server was lost.", { gone: true });
    const frames = (pending + decoder.decode(value, { stream: true })).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.type === "error") throw refusal(event);
      if (handle(event)) return;
    }
  }
}
