// A heatmap's colours: one scale for values, and a colour of its own for each other state.

// Blue throughout: to many colour-blind readers, a blue-green looks like the grey of zero.
const SCALE = ["#eaf2fc", "#b9d5f5", "#7db2ea", "#3f88d6", "#135cae", "#0a2a5e"];
// Worst first. Those from `absent` on need not be faults.
const STATES = {
  nan: ["NaN", COLOUR.nan],
  inf: ["Inf", COLOUR.inf],
  differs: ["replicas differ", COLOUR.differs],
  later: ["NaN or Inf, after another rank's", COLOUR.later],
  copied: ["same batch as another rank", COLOUR.differs],
  unlike: ["differs in shape or in NaNs", COLOUR.nan],
  absent: ["no gradient", "#141414"],
  zero: ["zero", "#b5b2aa"],
  equal: ["identical", "#b5b2aa"],
  weightless: ["the weight is zero", "#84806f"],
  unlabelled: ["every label is ignored", "#84806f"],
  alone: ["no other rank to compare with", "#84806f"],
  uncounted: ["does not count", "#84806f"],
};
const STATE_KEYS = Object.keys(STATES);

// Spreads `colours` evenly over a scale, from the share `start` of it to its end.
const colourScale = (colours, start = 0) => colours.map((colour, i) => [start + ((1 - start) * i) / (colours.length - 1), colour]);
// Factors have 1 in the middle, so that a dip is paler than what is usual and a spike is darker.
const FACTOR_COLOURS = [[0, "#fff"], [0.25, SCALE[0]], ...colourScale(["#a5c9f2", ...SCALE.slice(3)], 0.5)];

function scaleTicks(low, high, text) {
  const gap = high - low >= 2 ? Math.ceil((high - low) / 6) : 0;
  const decades = range(Math.ceil(high) - Math.floor(low) + 1, Math.floor(low));
  const factors = high - low > 0.8 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 6, 8];
  const levels = gap
    ? decades.filter((decade) => decade % gap === 0)
    : decades.flatMap((decade) => factors.map((factor) => decade + Math.log10(factor)));
  const tickvals = levels.filter((level) => level >= low - 1e-9 && level <= high + 1e-9);
  return { tickvals, ticktext: tickvals.map((level) => text(Number((10 ** level).toPrecision(2)))) };
}

const shortFigure = (value) => (value >= 1e-3 && value < 1e4 ? String(value) : value.toExponential().replace("+", ""));

const levelsOf = (rows) => rows.flatMap((row) => row.cells.map((cell) => (cell && !cell.state ? cell.level : NaN)));

// The range and ticks of a log scale for `rows`. A few tensors that are only rounding noise would
// take up most of it, so it ends a decade below the lowest tenth of the cells.
function logScale(rows) {
  const levels = Float64Array.from(levelsOf(rows)).filter(Number.isFinite).sort();
  const [least, high] = [levels[0] ?? 0, levels.at(-1) ?? 0];
  const low = Math.max(least, (levels[Math.floor(levels.length / 10)] ?? 0) - 1);
  const pad = Math.max(0, 0.3 - (high - low)) / 2;
  const note = low > least && `The palest colour goes down to ${figure(10 ** least)}.`;
  return { low: low - pad, high: high + pad, note, ...scaleTicks(low - pad, high + pad, shortFigure) };
}

// A scale of factors either side of 1. It ends at 4 or more, so that noise does not show, and at 100
// or less, unless it takes more to reach the level `needed`.
function factorScale(rows, needed = 0) {
  const high = Math.max(clamp(extent(levelsOf(rows).map(Math.abs))[1], Math.log10(4), 2), needed);
  const up = scaleTicks(high / 3, high, whole);
  const [level, text] = [up.tickvals.at(-1), up.ticktext.at(-1)];
  return { low: -high, high, colours: FACTOR_COLOURS, tickvals: [-level, 0, level], ticktext: [`÷${text}`, "×1", `×${text}`] };
}
