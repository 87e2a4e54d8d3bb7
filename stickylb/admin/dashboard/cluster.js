// The members, and how their files differ.

import { byId, element, reconcile, write } from "./dom.js";

function createMember({ name, state, address }, node) {
  const badge = element("span", "state", state);
  badge.dataset.state = state;
  const who = element("span", "who", element("b", "", name));
  if (name === node) who.append(element("small", "", " this one"));
  return element("li", "", who, element("small", "", address ?? ""), badge);
}

export function showCluster({ node, members, drift, routing_digest: digest }) {
  const alive = members.filter(({ state }) => state === "alive").length;
  const files = drift.length ? "files differ" : "files agree";
  const facts = members.length > 1 ? `${alive} of ${members.length} alive · ${files}` : "one balancer";
  write(byId("cluster-facts"), facts);
  reconcile(byId("members"), members, JSON.stringify, (member) => createMember(member, node));
  byId("drift").hidden = drift.length === 0;
  reconcile(byId("differences"), drift, String, (text) => element("li", "", text));
  write(byId("digest"), digest);
}
