// Recent events of one pool, and those of the whole balancer.

import { paint } from "./colours.js";
import { byId, element, reconcile } from "./dom.js";
import { clock, percent } from "./format.js";

function createEvent({ time, level, message, fields, cause, moved_share: moved }) {
  const date = new Date(time * 1000);
  const when = element("time", "", clock(date));
  when.dateTime = date.toISOString();
  when.title = date.toLocaleString();

  const { pool, backend, member, reason, ...rest } = fields;
  const what = element("span", "what");
  const afterName = (noun) =>
    message.startsWith(`${noun} `) ? message.slice(noun.length) : `: ${message}`;
  let text = message;
  if (backend !== undefined) {
    what.append(paint(element("b", "named", backend), backend));
    text = afterName("backend");
  } else if (member !== undefined) {
    what.append(element("b", "", member));
    text = afterName("member");
  }
  const details = [reason, ...Object.entries(rest).map((pair) => pair.join(" "))].filter(Boolean);
  what.append(element("span", level, text), " ", element("small", "", details.join(" · ")));

  const share = element("span", moved ? "moved" : "moved nil");
  // Load steers newcomers, and "moved" would contradict "it keeps its sessions".
  const how = cause === "load" ? " of newcomers" : " moved";
  if (moved !== null) share.append(element("b", "", percent(moved)), how);
  return element("li", "", when, what, share);
}

export function showEvents(events, pool) {
  const ours = events.filter(({ fields }) => (fields.pool ?? pool) === pool);
  reconcile(byId("events"), ours, JSON.stringify, createEvent);
  byId("events").hidden = ours.length === 0;
  byId("no-events").hidden = ours.length > 0;
}
