// A backend's colour follows from its name, and never changes while the page shows its pool.

// The first are the furthest apart, so a small pool uses only those.
const PALETTES = [
  ["#5b8def", "#ee9b45", "#35b5a5", "#e26d9a", "#a687e8"],
  ["#9bbd45", "#84d0f0", "#e6cd55", "#b3836a", "#8794aa"],
];
const byPool = new Map();
let shown = new Map();

function hash(name) {
  let value = 0x811c9dc5; // FNV-1a
  for (const character of name) value = Math.imul(value ^ character.codePointAt(0), 0x01000193);
  return value >>> 0;
}

// The first free colour from the name's own place in a palette, or else a hue of its own.
function choose(name, taken) {
  const value = hash(name);
  const order = PALETTES.flatMap((all) => all.map((_, step) => all[(value + step) % all.length]));
  const spare = `oklch(${62 + (value % 3) * 8}% 0.12 ${value % 359})`;
  return order.find((colour) => !taken.has(colour)) ?? spare;
}

export function assignColours(pool, names) {
  const known = byPool.get(pool) ?? new Map();
  shown = new Map(names.filter((name) => known.has(name)).map((name) => [name, known.get(name)]));
  const taken = new Set(shown.values());
  for (const name of names) {
    if (!shown.has(name)) shown.set(name, choose(name, taken));
    taken.add(shown.get(name));
  }
  byPool.set(pool, shown);
}

// Gives a node the backend's colour, and makes pointing at it isolate that backend.
export function paint(node, name) {
  node.dataset.backend = name;
  node.style.setProperty("--colour", shown.get(name) ?? "var(--quiet)");
  return node;
}
