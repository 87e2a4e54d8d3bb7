// Calls to the balancer. Paths are relative, so a proxy may serve the page under a prefix.

const TOKEN = "stickylb-token";

// `status` is 0 when nothing answered.
export class Failure extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

async function call(path, seconds, options = {}) {
  const headers = {};
  if (hasToken()) {
    // fetch takes a header as one character for each byte.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(TOKEN));
    headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  let response, body;
  try {
    const signal = AbortSignal.timeout(seconds * 1000);
    response = await fetch(`api/${path}`, { ...options, headers, signal });
    body = await response.json();
  } catch {
    throw new Failure(0, "the balancer does not answer");
  }
  if (!response.ok) throw new Failure(response.status, body.message);
  return body;
}

export const getStatus = () => call("status", 4);
export const get = (path, query) => call(`${path}?${new URLSearchParams(query)}`, 30);

export function setDraining(pool, name, draining) {
  const path = `pools/${encodeURIComponent(pool)}/backends/${encodeURIComponent(name)}`;
  return call(path, 30, { method: "PATCH", body: JSON.stringify({ draining }) });
}
