// A backend's colour follows from its name, and never changes while the page shows its pool.

const PALETTE = [
  "#4c7fe0", "#e8923a", "#2aa79b", "#9170db", "#dd6592",
  "#8fb339", "#62bfe6", "#d9bb3c", "#a5745a", "#74839b",
];
const byPool = new Map();
let shown = new Map();

function hash(name) {
  let value = 0x811c9dc5; // FNV-1a
  for (const character of name) value = Math.imul(value ^ character.codePointAt(0), 0x01000193);
  return value >>> 0;
}

// The first free colour from the name's own place in the palette, or else a hue of its own.
function choose(name, taken) {
  const value = hash(name);
  const order = PALETTE.map((_, step) => PALETTE[(value + step) % PALETTE.length]);
  const spare = `oklch(${58 + (value % 3) * 9}% 0.12 ${value % 359})`;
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
