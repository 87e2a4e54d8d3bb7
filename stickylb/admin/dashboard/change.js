// The dialog that previews a drain or an enable, applies it, and reports who took it.

import { get, setDraining } from "./api.js";
import { paint } from "./colours.js";
import { byId, element, write } from "./dom.js";
import { count, percent } from "./format.js";

const dialog = byId("change");
const apply = byId("change-apply");
let pool = null;
let digest = null;
let change = null; // { pool, name, draining, previewed, sent }

// Not `disabled`, which would drop the focus.
const allow = (allowed) => apply.setAttribute("aria-disabled", String(!allowed));

function warn(text) {
  write(byId("change-warning"), text);
  byId("change-warning").hidden = !text;
}

function whatStays({ name, draining }) {
  const { sticky, sessions, backends } = pool;
  const held = backends.find((each) => each.name === name)?.sessions ?? 0;
  const open = "Requests in flight, open WebSockets and TCP connections are not interrupted.";
  if (sticky.by === "cookie") {
    return `Clients with a cookie stay where they are. ${open}`;
  }
  if (sticky.by === "none") return `This pool keeps no sessions. ${open}`;
  if (sessions === null) {
    return `This pool holds no sessions, so those clients move with their next request. ${open}`;
  }
  const which = draining ? `(${held} on ${name}) ` : "";
  return `Held sessions ${which}stay where they are until idle. ${open}`;
}

function showPreview({ moved_share: moved, flows, before, after, usable_after: usable }) {
  const { name, draining } = change;
  const others = new Map();
  for (const flow of flows) {
    const other = flow.from === name ? flow.to : flow.from;
    others.set(other, (others.get(other) ?? 0) + flow.share);
  }
  const who = pool.sticky.by === "cookie" || pool.sessions !== null ? "new clients" : "clients";
  const where = `${draining ? "to" : `to ${name}, from`} ${count(others.size, "other backend")}`;
  const { state } = pool.backends.find((each) => each.name === name) ?? {};
  const still = state === "down" ? `while ${name} is down` : "for now";
  byId("change-summary").replaceChildren(
    element("b", "figure", percent(moved)),
    ` of ${who} move ${moved ? where : still}.`,
  );
  write(byId("flows-direction"), draining ? "To" : "From");
  const rows = [...others].sort((a, b) => b[1] - a[1]).map(([other, share]) => {
    const heading = element("th", "", paint(element("b", "named", other), other));
    heading.scope = "row";
    const figures = [share, before[other] ?? 0, after[other] ?? 0].map(percent);
    return element("tr", "", heading, ...figures.map((text) => element("td", "number", text)));
  });
  byId("flows").replaceChildren(...rows);
  byId("flows-box").hidden = rows.length === 0;
  write(byId("change-sessions"), whatStays(change));
  warn(usable ? "" : "No backend would be usable, so clients would be sent to unusable ones.");
}

// A sentence for each kind of member that has not confirmed the change.
function whoLacksIt({ silent, behind = [], dead = {} }) {
  const unanswered = silent.filter((name) => !behind.includes(name) && !Object.hasOwn(dead, name));
  const deadAnd = (fate) => Object.keys(dead).filter((name) => dead[name] === fate);
  const say = (names, before, after) => (names.length ? `${before} ${names.join(", ")}${after}` : "");
  const sentences = [
    say(unanswered, "No answer from", ". Gossip keeps offering it."),
    say(behind, "Not yet applied by the workers of", ". It follows when they catch up."),
    say(deadAnd("frozen"), "Control is frozen on", ", whose workers may serve without the change."),
    say(deadAnd("unreachable"), "Could not ask", ": dead and unreachable, but perhaps still serving."),
    say(deadAnd("gone"), "Did not ask", ": dead, and no longer running."),
  ];
  return sentences.filter(Boolean).join(" ");
}

async function preview() {
  const [mine, version] = [change, digest];
  if (mine.previewed === version || mine.sent) return;
  mine.previewed = version;
  allow(false);
  const stale = () => change !== mine || mine.previewed !== version;
  try {
    const query = { pool: mine.pool, backend: mine.name, draining: mine.draining };
    const found = await get("ring/preview", query);
    if (stale()) return;
    showPreview(found);
    allow(true);
  } catch (failure) {
    if (stale()) return;
    warn(`There is no preview: ${failure.message}.`);
    if (failure.status !== 404) mine.previewed = null; // the next status asks again
  }
}

export function openChange(name) {
  const draining = !pool.backends.find((each) => each.name === name).draining;
  const verb = draining ? "Drain" : "Enable";
  change = { pool: pool.name, name, draining, previewed: null, sent: false };
  write(byId("change-title"), `${verb} ${name}`);
  write(byId("change-summary"), "Working out what would move…");
  write(byId("change-sessions"), "");
  write(byId("change-result"), "");
  write(byId("change-close"), "Cancel");
  write(apply, verb);
  warn("");
  byId("flows-box").hidden = true;
  apply.hidden = false;
  dialog.showModal();
  preview();
}

// An open preview follows the cluster.
export function followChange(shown, routingDigest) {
  [pool, digest] = [shown, routingDigest];
  if (dialog.open && change.pool === pool.name) preview();
}

apply.addEventListener("click", async () => {
  if (apply.getAttribute("aria-disabled") === "true") return;
  const mine = change;
  mine.sent = true;
  allow(false);
  write(byId("change-close"), "Close");
  write(byId("change-result"), "Applying…");
  try {
    const reply = await setDraining(mine.pool, mine.name, mine.draining);
    if (change !== mine) return;
    const { applied, members } = reply;
    write(byId("change-result"), `Applied by ${applied} of ${count(members, "balancer")}.`);
    const lacking = whoLacksIt(reply);
    if (lacking) warn(lacking);
    byId("change-close").focus();
    apply.hidden = true;
  } catch (failure) {
    if (change !== mine) return;
    const outcome = failure.status ? "Not applied" : "It may or may not have been applied";
    write(byId("change-result"), "");
    warn(`${outcome}: ${failure.message}.`);
    mine.sent = false;
    allow(true);
  }
});

byId("change-close").addEventListener("click", () => dialog.close());
