// The ring. Its arcs are far finer than a pixel, so the outer band samples real positions, and
// the inner band sums each backend's arcs into one.

import { get } from "./api.js";
import { paint } from "./colours.js";
import { byId, reconcile, shape, write } from "./dom.js";
import { count, percent, whole } from "./format.js";

export const SIZE = 2 ** 32;
const RADIUS = { dots: 185, outer: 178, inner: 154, shares: 129 };
const LETTER = 7.4; // the width of one in a label, generously
let backends = [];
let isolated = null;
let poolName = null;
let sampled = null; // the digest that the outer band is of
let sampling = false;

// Position 0 is at the top, and positions grow clockwise.
function at(turn, radius) {
  const angle = turn * 2 * Math.PI;
  return `${(radius * Math.sin(angle)).toFixed(2)} ${(-radius * Math.cos(angle)).toFixed(2)}`;
}

// In two halves, as one arc cannot close a circle.
function arc(from, to, radius) {
  const bend = `A${radius} ${radius} 0 0 ${to > from ? 1 : 0}`;
  const [start, middle, end] = [from, (from + to) / 2, to].map((turn) => at(turn, radius));
  return `M${start}${bend} ${middle}${bend} ${end}`;
}

function drawSamples({ backends: names, owners, serving }) {
  const ticks = names.map(() => "");
  const dots = names.map(() => "");
  owners.forEach((owner, i) => {
    const turn = i / owners.length;
    ticks[serving[i]] += `M${at(turn, RADIUS.inner)}L${at(turn, RADIUS.outer)}`;
    if (owner !== serving[i]) dots[owner] += `M${at(turn, RADIUS.dots)}h0`;
  });
  const width = (0.8 * 2 * Math.PI * RADIUS.inner) / (owners.length || 1);
  const groups = names.map((name, i) => {
    const group = paint(shape("g"), name);
    group.append(
      shape("path", { class: "ticks", d: ticks[i], "stroke-width": width }),
      shape("path", { class: "dots", d: dots[i] }),
    );
    return group;
  });
  byId("samples").replaceChildren(...groups);
  byId("legend").classList.toggle("has-displaced", dots.some(Boolean));
  write(byId("legend-outer"), `Who serves ${whole(owners.length)} evenly spaced positions`);
  highlight();
}

// One request at a time. If it fails or is overtaken, the next status asks again.
async function sample(pool, digest) {
  if (sampling || sampled === digest) return;
  sampling = true;
  const samples = backends.length > 24 ? 720 : 360;
  const found = await get("ring", { pool, samples }).catch(() => null);
  sampling = false;
  if (!found || pool !== poolName) return;
  sampled = digest;
  drawSamples(found);
}

function drawShare({ name, share, from, index }) {
  const gap = share > 0.9999 ? 0 : Math.min(0.0015, share / 8);
  const [start, end] = [from + gap, from + share - gap];
  const group = paint(shape("g"), name);
  group.append(shape("path", { class: "band", d: arc(start, end, RADIUS.shares) }));
  const room = Math.floor((share * 2 * Math.PI * RADIUS.shares - 10) / LETTER);
  const label = [`${name}  ${percent(share)}`, name].find((text) => text.length <= room);
  if (label) {
    const upright = Math.cos((start + end) * Math.PI) >= 0;
    const d = upright ? arc(start, end, RADIUS.shares) : arc(end, start, RADIUS.shares);
    const along = shape("textPath", { href: `#label-${index}`, startOffset: "50%" });
    const text = shape("text", { dy: "0.35em" });
    along.textContent = label;
    text.append(along);
    group.append(shape("path", { id: `label-${index}`, d }), text);
  }
  return group;
}

function highlight() {
  const backend = backends.find(({ name }) => name === isolated);
  for (const group of byId("ring").querySelectorAll("[data-backend]")) {
    group.classList.toggle("faded", Boolean(backend) && group.dataset.backend !== isolated);
  }
  const open = backends.filter(({ usable, share }) => usable && share > 0).length;
  const [figure, name, note] = backend
    ? [percent(backend.share), backend.name, "share of new clients"]
    : [whole(open), `of ${count(backends.length, "backend")}`, "open to new clients"];
  write(byId("centre-figure"), figure);
  write(byId("centre-name"), name);
  write(byId("centre-note"), note);
}

export function isolate(name) {
  if (name === isolated) return;
  isolated = name;
  highlight();
}

export function mark(position) {
  byId("marker").setAttribute("visibility", position === null ? "hidden" : "visible");
  byId("marker").setAttribute("transform", `rotate(${(360 * position) / SIZE})`);
}

export function showRing(pool, digest) {
  if (pool.name !== poolName) {
    [poolName, sampled] = [pool.name, null];
    byId("samples").replaceChildren();
  }
  backends = pool.backends;
  let sum = 0;
  const shares = backends
    .filter(({ share }) => share > 0)
    .map(({ name, share }, index) => ({ name, share, index, from: (sum += share) - share }));
  reconcile(byId("shares"), shares, (each) => JSON.stringify([pool.name, each]), drawShare);
  const { by, hold, learn } = pool.sticky;
  const facts = [count(pool.points, "point"), `by ${by}`];
  if (learn) facts.push("learned");
  if (hold && by !== "cookie" && by !== "none") facts.push("held");
  if (pool.ring.layout === "nginx") facts.push("nginx layout");
  write(byId("ring-facts"), facts.join(" · "));
  const label = `The ring of pool ${pool.name}. The table of backends lists each one’s share.`;
  byId("ring").setAttribute("aria-label", label);
  highlight();
  sample(pool.name, digest);
}
