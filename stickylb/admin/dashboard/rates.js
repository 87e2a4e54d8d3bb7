// Rates, from the differences between this balancer's cumulative counters.

export const KEPT = 61; // readings of each backend, a second or so apart
const WINDOW = 5.5; // seconds: five intervals, and room for their jitter
let readings = new Map();

const keyOf = (pool, name) => JSON.stringify([pool, name]);

export function recordCounters(pools) {
  const time = performance.now() / 1000;
  const next = new Map();
  for (const [pool, { backends }] of Object.entries(pools)) {
    for (const { name, requests, responses_5xx, errors, timed_requests, seconds } of backends) {
      const reading = { time, requests, responses_5xx, errors, timed_requests, seconds };
      const past = readings.get(keyOf(pool, name)) ?? [];
      const last = past.at(-1);
      // A counter that fell means a restart.
      const follows = last && Object.keys(reading).every((field) => reading[field] >= last[field]);
      const recent = follows && time - last.time < WINDOW;
      next.set(keyOf(pool, name), [...(recent ? past.slice(1 - KEPT) : []), reading]);
    }
  }
  readings = next;
}

// Each is null until it can be known.
export function rates(pool, name) {
  const past = readings.get(keyOf(pool, name));
  const last = past.at(-1);
  const first = past.find((reading) => last.time - reading.time < WINDOW);
  const ratio = (field, per, from = first, to = last) =>
    to[per] > from[per] ? (to[field] - from[field]) / (to[per] - from[per]) : null;
  return {
    requests: ratio("requests", "time"),
    responses5xx: ratio("responses_5xx", "time"),
    errors: ratio("errors", "time"),
    latency: ratio("seconds", "timed_requests"),
    trend: past.slice(1).map((to, i) => ratio("requests", "time", past[Math.max(0, i - 2)], to)),
  };
}
