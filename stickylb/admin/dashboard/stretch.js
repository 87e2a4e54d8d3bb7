// A few real points round a client, to scale, each with a line to its label below.

import { paint } from "./colours.js";
import { byId, element, shape, write } from "./dom.js";
import { percent, whole } from "./format.js";
import { SIZE } from "./ring.js";

const Y = { client: 8, band: 30, point: 44, label: 68 };

function role(point, isOwner) {
  if (point.part === "skipped") return isOwner ? "owner, skipped" : "skipped";
  if (point.part === "chosen") return isOwner ? "owner" : "next usable";
  return "";
}

export function drawStretch(position, { points, omitted }) {
  const [first, last] = [points[0].offset, points.at(-1).offset];
  const x = (offset) => `${1 + (98 * (offset - first)) / (last - first)}%`;
  const line = (kind, x1, y1, x2, y2) => shape("line", { class: kind, x1, y1, x2, y2 });
  const owner = points.find(({ offset }) => offset >= 0);
  const chosen = points.find(({ part }) => part === "chosen");
  const columns = points.flatMap((point) => (point === chosen && omitted ? [null, point] : [point]));

  const shapes = [];
  const labels = columns.map((point, i) => {
    if (point === null) {
      return element("li", "skipped", `${whole(omitted)} more`, element("small", "", "skipped"));
    }
    const here = x(point.offset);
    const kind = `${point.part}${point.usable ? "" : " unusable"}`;
    const group = paint(shape("g", { class: kind }), point.backend);
    if (i > 0) {
      // After points that are not listed, the arc is of many owners.
      const from = x((columns[i - 1] ?? columns[i - 2]).offset);
      group.append(line(columns[i - 1] ? "arc" : "arc mixed", from, Y.band, here, Y.band));
    }
    group.append(
      line("leader", here, Y.point, `${(100 * (i + 0.5)) / columns.length}%`, Y.label),
      line("stem", here, Y.band - 7, here, Y.point),
      shape("circle", { cx: here, cy: Y.point, r: 4 }),
    );
    shapes.push(group);
    const note = element("small", "", role(point, point === owner));
    const label = element("li", kind, element("span", "", point.backend), note);
    label.title = `${point.backend} at ${whole((position + point.offset + 2 * SIZE) % SIZE)}`;
    return paint(label, point.backend);
  });
  byId("stretch-axis").replaceChildren(
    ...shapes,
    line("walk", x(0), Y.client, x(chosen.offset), Y.client),
    line("walk", x(chosen.offset), Y.client, x(chosen.offset), Y.band - 9),
    line("client", x(0), Y.client, x(0), Y.band + 9),
    shape("circle", { class: "client", cx: x(0), cy: Y.client, r: 5 }),
  );
  byId("stretch-points").replaceChildren(...labels);
  const share = (last - first) / SIZE;
  const scale = share < 0.1 ? `1/${whole(Math.round(1 / share))}` : percent(share);
  write(byId("stretch-scale"), `● Position ${whole(position)}, in ${scale} of the ring`);
}
