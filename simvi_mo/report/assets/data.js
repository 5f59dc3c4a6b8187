// What packing.py wrote, and how it becomes text. Names enter the page only as text nodes.
const contents = JSON.parse(document.getElementById("contents").textContent);
const unpacked = new Map();

function unpack(blob) {
  if (!unpacked.has(blob.id)) unpacked.set(blob.id, inflate(blob));
  return unpacked.get(blob.id);
}

async function inflate({ id, type }) {
  const text = atob(document.getElementById(`blob-${id}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const inflated = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
  if (type === "json") return inflated.json();
  const arrays = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };
  return new arrays[type](await inflated.arrayBuffer());
}

// A column's codes index its levels. A gap has the code after the last level.
async function unpackColumn(column) {
  const [levels, codes] = await Promise.all([unpack(column.levels), unpack(column.codes)]);
  return { ...column, levels, codes };
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function asText(value) {
  if (typeof value !== "number") return value ?? "";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  return value.toLocaleString("en", Number.isInteger(value) ? {} : { maximumSignificantDigits: 3 });
}

// Beyond this, digits say more about rounding than about the evidence.
const asPValue = (value) => (value < 1e-100 ? "< 1e-100" : asText(value));

function featureLink(name, outcome, text = name) {
  const link = element("a", { href: "#explorer" }, text);
  Object.assign(link.dataset, outcome === null ? { feature: name } : { feature: name, outcome });
  return link;
}

function fillChoice(select, all, names) {
  select.replaceChildren(...(all ? [new Option(all, -1)] : []), ...names.map((name, at) => new Option(name, at)));
}
