// Reads the numbers that are embedded in the page, and puts them into words.

// The bits of a cell's `flags`, as the queries set them.
const FLAG = {
  captured: 1, nan: 2, inf: 4, differs: 8, incomplete: 16, absent: 32, partial: 64,
  later: 128, copied: 256, alone: 512,
};

const byId = (id) => document.getElementById(id);
const range = (n, start = 0) => Array.from({ length: n }, (_, i) => start + i);

// The reverse of packing.py.
async function unpack(text) {
  const binary = atob(text);
  const deflated = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) deflated[i] = binary.charCodeAt(i);
  const stream = new Response(deflated).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const n = planes.length / 8;
  for (let plane = 0; plane < 8; plane++) {
    for (let i = 0; i < n; i++) bytes[8 * i + plane] = planes[plane * n + i];
  }
  return new Float64Array(bytes.buffer);
}

async function readData() {
  const pending = [];
  const parsed = JSON.parse(byId("data").textContent, function (key, value) {
    if (value?.packed) pending.push(unpack(value.packed).then((array) => (this[key] = array)));
    return value;
  });
  await Promise.all(pending);
  return parsed;
}

const data = await readData();

function tensorLabel({ name, slot, first_rank }) {
  return name + (slot ? ` [${slot}]` : "") + (first_rank ? ` @${first_rank}` : "");
}

// The pictures of each step's latest attempt, then those of attempts whose steps were repeated.
const attempts = [data, ...data.earlier];
for (const own of attempts) {
  const columns = Object.entries(own.tensors);
  own.tensors = own.tensors.name.map((_, id) => {
    const tensor = Object.fromEntries(columns.map(([key, all]) => [key, all[id]]));
    const label = tensorLabel(tensor);
    return { ...tensor, id, label, key: `${tensor.kind}:${label}` };
  });
}

const gridOf = (grids, kind) => grids.find((grid) => grid.kind === kind);

function figure(value) {
  if (Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return "Inf";
  const size = Math.abs(value);
  if (size === 0) return "0";
  return size >= 1e-3 && size < 999.5 ? value.toPrecision(3) : value.toExponential(2).replace("+", "");
}

const percent = (share) => (share === 0 ? "0%" : `${Number((100 * share).toPrecision(3))}%`);
const times = (ratio) => `×${ratio >= 999.5 && ratio < 1e9 ? whole(Number(ratio.toPrecision(3))) : figure(ratio)}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const whole = (n) => n.toLocaleString("en-US");
const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;

function stepsOf(grid, column) {
  const [first, last] = [grid.first[column], grid.last[column]];
  return first === last ? `step ${first}` : `steps ${first}–${last}`;
}

const isThinned = (grid) => grid.first.some((step, column) => step !== grid.last[column]);

// The column that holds `step`, or -1.
const columnOf = (grid, step) => grid.first.findIndex((first, i) => first <= step && step <= grid.last[i]);

// The columns before which more steps are left out than usual, as between two bursts of captured steps.
function jumpsIn(grid) {
  const gaps = grid.first.map((step, column) => step - grid.last[column - 1]);
  const usual = median(gaps);
  return range(gaps.length).filter((column) => gaps[column] > usual);
}

function median(values) {
  const sorted = Float64Array.from(values).filter(Number.isFinite).sort();
  return sorted.length ? sorted[sorted.length >> 1] : NaN;
}

// The least and the greatest finite value. There can be too many to spread into Math.min.
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

// Whether a name has every word of a search, in which `*` stands for anything.
function matcher(search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean).map((word) => word.split("*"));
  const holds = (text, parts) => {
    let at = 0;
    return parts.every((part) => (at = text.indexOf(part, at)) >= 0 && (at += part.length) >= 0);
  };
  return (name) => words.every((parts) => holds(name.toLowerCase(), parts));
}

// Strings among the children become text nodes, so a name is never read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
