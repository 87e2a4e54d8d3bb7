// The table of backends. It is one stop for the Tab key, and arrows move within it.

import { openChange } from "./change.js";
import { paint } from "./colours.js";
import { byId, element, reconcile, write } from "./dom.js";
import { NOTHING, count, duration, percent, rate, whole } from "./format.js";
import { KEPT, rates } from "./rates.js";

const body = byId("backends");
const filter = byId("filter");
let pool = null;

// The gravest first. "up" is said only if there is nothing else to say.
const GRAVITY = ["down", "unknown", "failing", "busy", "leaving", "draining", "full", "warming"];

function verdict({ state, conditions, draining, leaving, backup }) {
  const facts = [state, ...conditions, leaving ? "leaving" : draining && "draining"];
  const words = GRAVITY.filter((word) => facts.includes(word));
  return [...(words.length ? words : [state]), ...(backup ? ["backup"] : [])];
}

// A condition is not always in force, and one in force gives way if no backend is better.
function newcomers({ usable, conditions, avoided, backup, share }) {
  if (!usable) return null;
  if (backup && share === 0) return "in reserve";
  if (!avoided) return conditions.length > 0 && share > 0 && "still gets newcomers";
  const cause = conditions.length > 1 ? `${avoided.cause}: ` : "";
  if (avoided.percent > 0 && share < 0.9999) return `${cause}gets ${avoided.percent}% of its share`;
  return share > 0 ? "still gets newcomers" : `${cause}newcomers avoid it`;
}

function remarks(backend) {
  return [
    backend.state === "down" && backend.reason.replace(/^by \d+ of \d+ observers?: /, ""),
    newcomers(backend),
    backend.through_peer && "reached through a peer",
    backend.tunnels > 0 && count(backend.tunnels, "tunnel"),
  ].filter(Boolean);
}

function createVote({ node, state, reason }) {
  const spoken = element("span", "unseen", ` votes ${state}${reason ? `: ${reason}` : ""}`);
  const vote = element("li", state, node, spoken);
  vote.title = vote.textContent;
  return vote;
}

function createRow({ name }) {
  const row = paint(byId("backend-row").content.firstElementChild.cloneNode(true), name);
  write(row.querySelector(".name"), name);
  row.querySelector("button").addEventListener("click", () => openChange(name));
  return row;
}

function updateRow(row, backend, { requests, responses5xx, errors, latency, trend }, peak) {
  const cell = (name, text) => {
    const node = row.querySelector(`.${name}`);
    write(node, text);
    node.classList.toggle("nil", ["0", "0%", NOTHING].includes(text));
    return node;
  };
  const { name, address, weight } = backend;
  const details = [address !== name && address, weight !== 1 && `weight ${weight}`];
  cell("address", details.filter(Boolean).join(" · "));
  cell("state", verdict(backend).join(", ")).dataset.state = verdict(backend)[0];
  cell("why", remarks(backend).join(" · "));
  const { queued, max_requests: cap } = backend;
  const queue = cell("queue", cap ? `${whole(queued)} queued* · cap ${whole(cap)}` : "");
  queue.classList.toggle("warning", queued > 0);
  const votes = backend.votes.toSorted((a, b) => a.node.localeCompare(b.node));
  reconcile(row.querySelector(".votes"), votes, JSON.stringify, createVote);
  cell("share", percent(backend.share));
  cell("sessions", pool.sessions === null ? NOTHING : whole(backend.sessions));
  cell("requests", rate(requests));
  cell("responses-5xx", rate(responses5xx)).classList.toggle("bad", responses5xx > 0);
  cell("errors", rate(errors)).classList.toggle("bad", errors > 0);
  cell("latency", duration(latency));
  const step = (KEPT - 2) / Math.max(1, trend.length - 1);
  const points = trend.map((value, i) => `${i * step},${15 - (14 * value) / peak}`);
  row.querySelector("polyline").setAttribute("points", points.join(" "));

  const button = row.querySelector("button");
  write(button, backend.draining ? "Enable" : "Drain");
  button.setAttribute("aria-label", `${button.textContent} ${name}`);
  button.disabled = backend.leaving;
}

const buttons = () => [...body.querySelectorAll("button:enabled")];
const tabStop = () => body.querySelector("button:enabled[tabindex='0']");

export function showBackends(shown) {
  pool = shown;
  const tally = new Map();
  for (const backend of pool.backends) {
    const [word] = verdict(backend);
    tally.set(word, (tally.get(word) ?? 0) + 1);
  }
  const facts = [...tally].sort((a, b) => b[1] - a[1]).map(([word, n]) => `${whole(n)} ${word}`);
  if (pool.sessions !== null) facts.push(`${count(pool.sessions, "session")} held`);
  if (pool.queued > 0) facts.push(`${count(pool.queued, "request")} queued*`);
  write(byId("backend-facts"), facts.join(" · "));

  const wanted = filter.value.trim().toLowerCase();
  const matching = pool.backends.filter(
    (each) =>
      [each.name, each.address].some((text) => text.toLowerCase().includes(wanted)) ||
      verdict(each).some((word) => word.startsWith(wanted)), // "up" is not to find "backup"
  );
  const traffic = new Map(matching.map((each) => [each, rates(pool.name, each.name)]));
  const peak = Math.max(1, ...[...traffic.values()].map(({ trend }) => Math.max(...trend)));
  const keyOf = ({ name }) => JSON.stringify([pool.name, name]);
  const update = (row, backend) => updateRow(row, backend, traffic.get(backend), peak);
  reconcile(body, matching, keyOf, createRow, update);
  if (!tabStop()) buttons()[0]?.setAttribute("tabindex", "0");
  byId("no-backends").hidden = matching.length > 0;
  write(byId("no-backends"), wanted ? "No backend matches." : "This pool has no backends.");
}

filter.addEventListener("input", () => pool && showBackends(pool));

body.addEventListener("focusin", ({ target }) => {
  tabStop()?.setAttribute("tabindex", "-1");
  target.tabIndex = 0;
});

body.addEventListener("keydown", (event) => {
  const all = buttons();
  const here = all.indexOf(event.target);
  const to = { ArrowDown: here + 1, ArrowUp: here - 1, Home: 0, End: all.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  all[to]?.focus();
});
