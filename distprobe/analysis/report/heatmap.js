// Heatmaps by step: one colour scale for values, and a colour of its own for each other state.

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
  uncounted: ["does not count", "#84806f"],
};
const STATE_KEYS = Object.keys(STATES);
const MOST_ROWS = 80;
// On a log10 scale, a cell this far from the usual is never given up for its neighbour's.
const NOTABLE = 0.4;

const colourScale = (colours) => colours.map((colour, i) => [i / (colours.length - 1), colour]);

// How much a cell deserves to be seen.
function weight(cell) {
  if (!cell) return 0;
  const ordinary = !cell.state || STATE_KEYS.indexOf(cell.state) >= STATE_KEYS.indexOf("absent");
  return ordinary ? Math.min(cell.oddness || 0, 100) : 1000 - STATE_KEYS.indexOf(cell.state);
}

// Several rows as one. It shows the row that stands out most, and whatever stands out in the others.
function poolRows(rows, marked) {
  const score = (row) => {
    const weights = row.cells.map(weight);
    const [, top] = extent(weights);
    // Of rows that all turn NaN, the first to do so leads.
    const early = top > 100 ? 0.5 - (0.5 * weights.indexOf(top)) / weights.length : 0;
    return (marked.includes(row.key) ? 1e4 : 0) + top + early + (row.cells.includes(null) ? NOTABLE : 0);
  };
  const scores = rows.map(score);
  const top = extent(scores)[1];
  const lead = rows[scores.indexOf(top)];
  const cells = lead.cells.map((own, column) =>
    rows.reduce((best, row) => {
      const cell = row.cells[column];
      return weight(cell) > Math.max(weight(best), NOTABLE) ? cell : best;
    }, own),
  );
  return { ...lead, cells, members: rows.map((row) => row.key), notable: top >= NOTABLE };
}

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

// A scale of factors from 1. It ends at 4 or more, so that noise stays pale, and at 100 or less.
function factorScale(rows) {
  const high = Math.min(2, Math.max(Math.log10(4), extent(levelsOf(rows))[1]));
  return { low: 0, high, ...scaleTicks(0, high, (factor) => `×${factor}`) };
}

function stepTicks(grid) {
  const n = grid.first.length;
  const rough = Math.max(1, (grid.last[n - 1] - grid.first[0]) / 12);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  const ticks = [];
  for (const column of range(n)) {
    const round = Math.ceil(grid.first[column] / gap) * gap;
    const step = round <= grid.last[column] ? round : n <= 16 ? grid.first[column] : null;
    if (step !== null) ticks.push([column, step]);
  }
  if (ticks.length < 3) ticks.splice(0, 3, ...range(n).filter((i) => i % Math.ceil(n / 10) === 0).map((i) => [i, grid.first[i]]));
  return { tickvals: ticks.map((tick) => tick[0]), ticktext: ticks.map((tick) => String(tick[1])) };
}

// The first and last index of each stretch of true values.
function stretches(flags) {
  const starts = range(flags.length).filter((i) => flags[i] && !flags[i - 1]);
  return starts.map((start) => [start, [...flags, false].indexOf(false, start) - 1]);
}

const shortened = (text) => (text.length > 46 ? `${text.slice(0, 22)}…${text.slice(-23)}` : text);

function showTip(lines, event) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  tip.hidden = false;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

function drawKey(node, rows, notes) {
  const seen = new Set(rows.flatMap((row) => row.cells.map((cell) => (cell ? cell.state : "missing"))));
  const entry = (text, swatch) => element("span", {}, element("i", swatch), text);
  node.replaceChildren(
    ...STATE_KEYS.filter((key) => seen.has(key)).map((key) => entry(STATES[key][0], { style: `background:${STATES[key][1]}` })),
    ...(seen.has("missing") ? [entry("not captured", { className: "hatched" })] : []),
    ...notes.filter(Boolean).map((note) => element("span", {}, note)),
  );
}

// `rows` have a key, a label and a cell for each of the grid's columns. A cell is null, or has a
// `level` on the scale or a `state`, and an `oddness`. `mark` holds the keys and step of a finding.
async function drawHeatmap(section, { grid, rows, scale, title, describe, open, mark, everyRow, groupLabel }) {
  const node = section.querySelector(".by-step");
  const marked = mark?.keys ?? [];
  const size = everyRow ? 1 : Math.ceil(rows.length / (rows.length > MOST_ROWS ? 64 : MOST_ROWS));
  const shown = range(Math.ceil(rows.length / size)).map((i) => poolRows(rows.slice(i * size, (i + 1) * size), marked));
  const layer = (value, rest) => ({
    type: "heatmap", hoverinfo: "none", z: shown.map((row) => row.cells.map((cell) => (cell ? value(cell) : null))), ...rest,
  });
  const rowHeight = shown.length > 400 ? 4 : Math.max(12, Math.min(30, Math.floor(360 / shown.length)));
  const plotHeight = Math.max(120, rowHeight * shown.length);
  const { low, high, note, ...ticks } = scale;
  const traces = [
    layer((cell) => (cell.state ? null : cell.level), {
      colorscale: colourScale(SCALE), zmin: low, zmax: high,
      colorbar: {
        ...ticks, title: { text: title, side: "right" }, thickness: 12, outlinewidth: 0, ypad: 0,
        lenmode: "pixels", len: Math.min(240, plotHeight), y: 1, yanchor: "top",
      },
    }),
    layer((cell) => (cell.state ? STATE_KEYS.indexOf(cell.state) : null), {
      colorscale: colourScale(STATE_KEYS.map((key) => STATES[key][1])), zmin: 0, zmax: STATE_KEYS.length - 1, showscale: false,
    }),
  ];
  const isMarked = (row) => row.members.some((key) => marked.includes(key));
  const column = mark?.step == null ? -1 : columnOf(grid, mark.step);
  // The frame stands about three pixels clear of its cell.
  const [padX, padY] = [0.5 + grid.first.length / 300, 0.5 + 3 / rowHeight];
  const frames = column < 0 ? [] : stretches(shown.map(isMarked)).slice(0, MOST_ROWS);
  const labelled = range(shown.length).filter((y) => y % Math.ceil(12 / rowHeight) === 0);
  const label = (row) => {
    const others = row.members.length - 1;
    const text = plain(others ? (groupLabel?.(row) ?? `${shortened(row.label)} (+${others})`) : shortened(row.label));
    return isMarked(row) ? `<b>${text}</b>` : text;
  };
  node.replaceChildren();
  await draw(node, traces, {
    height: plotHeight + 56, margin: { l: 52, r: 84, t: 12, b: 44 },
    xaxis: { ...stepTicks(grid), showgrid: false, ticks: "outside", range: [-0.5, grid.first.length - 0.5] },
    yaxis: {
      tickvals: labelled, ticktext: labelled.map((y) => label(shown[y])), tickfont: { size: 11, color: COLOUR.ink },
      showgrid: false, ticks: "outside", ticklen: 4, tickcolor: "#fff", range: [shown.length - 0.5, -0.5],
    },
    shapes: frames.flatMap(([top, bottom]) => [["#fff", 5], ["#000", 2]].map(([color, width]) => ({
      type: "rect", x0: column - padX, x1: column + padX, y0: top - padY, y1: bottom + padY, line: { color, width },
    }))),
  });
  const cellAt = ({ points: [point] }) => shown[point.y]?.cells[point.x];
  node.on("plotly_hover", (hover) => {
    const [cell, { x, y }] = [cellAt(hover), hover.points[0]];
    showTip(cell ? describe(cell, x) : [shown[y].label, stepsOf(grid, x), "not captured"], hover.event);
  });
  node.on("plotly_unhover", () => (byId("tip").hidden = true));
  node.on("plotly_click", (click) => cellAt(click) && open(cellAt(click), click.points[0].x));
  drawKey(section.querySelector(".key"), shown, [
    note,
    isThinned(grid) && "A column keeps the worst of several steps.",
    size > 1 && `A row keeps the worst of ${size}, and names the one that stands out most.`,
  ]);
}
