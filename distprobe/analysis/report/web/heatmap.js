// Draws rows of cells by step, pooling the rows if there are too many to tell apart.

const MOST_ROWS = 80;
// On a log10 scale, a cell this far from the usual is never given up for its neighbour's.
const NOTABLE = 0.4;

// In pixels. A narrower heatmap has its colour bar on top, to leave the width to the cells.
const NARROW = 700;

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

// The first columns of the bursts, longest first, as far as they are `apart` columns from each other.
function burstStarts(grid, apart) {
  const edges = [0, ...jumpsIn(grid), grid.first.length];
  const bursts = edges.slice(0, -1).map((start, i) => [start, edges[i + 1] - start]).sort((a, b) => b[1] - a[1]);
  return bursts.reduce((kept, [start]) => (kept.every((other) => Math.abs(other - start) >= apart) ? [...kept, start] : kept), []).sort((a, b) => a - b);
}

// At most about `most` labels: where the steps jump, or else at round steps that the columns hold.
function stepTicks(grid, most) {
  const n = grid.first.length;
  const rough = Math.max(1, (grid.last[n - 1] - grid.first[0]) / most);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  const round = range(n).map((i) => [i, Math.ceil(grid.first[i] / gap) * gap]).filter(([i, step]) => step <= grid.last[i]);
  const even = range(n).filter((i) => i % Math.ceil(n / most) === 0).map((i) => [i, grid.first[i]]);
  const starts = burstStarts(grid, n / most).map((i) => [i, grid.first[i]]);
  // Round steps would crowd together where the steps jump.
  const liked = jumpsIn(grid).length ? starts.length > 2 && starts : round.length > 1 && round;
  const ticks = (n > most && liked) || even;
  return { tickvals: ticks.map((tick) => tick[0]), ticktext: ticks.map((tick) => String(tick[1])) };
}

// The first and last index of each stretch of true values.
function stretches(flags) {
  const starts = range(flags.length).filter((i) => flags[i] && !flags[i - 1]);
  return starts.map((start) => [start, [...flags, false].indexOf(false, start) - 1]);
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

function showNoHeatmap(section, message) {
  section.querySelector(".key").replaceChildren();
  showInstead(section.querySelector(".by-step"), message);
}

function heatmapTraces(rows, { low, high, tickvals, ticktext, colours = colourScale(SCALE) }, colorbar) {
  const layer = (value, rest) => ({
    type: "heatmap", hoverinfo: "none", z: rows.map((row) => row.cells.map((cell) => (cell ? value(cell) : null))), ...rest,
  });
  return [
    layer((cell) => (cell.state ? null : cell.level), {
      colorscale: colours, zmin: low, zmax: high,
      colorbar: { tickvals, ticktext, thickness: 12, outlinewidth: 0.5, outlinecolor: COLOUR.zero, ...colorbar },
    }),
    layer((cell) => (cell.state ? STATE_KEYS.indexOf(cell.state) : null), {
      colorscale: colourScale(STATE_KEYS.map((key) => STATES[key][1])), zmin: 0, zmax: STATE_KEYS.length - 1, showscale: false,
    }),
  ];
}

// The sizes, in pixels or characters, for a heatmap of `nRows` rows that is `width` wide.
function heatmapSizes(width, nRows, title) {
  const rowHeight = nRows > 400 ? 4 : clamp(Math.floor(360 / nRows), 12, 30);
  const height = Math.max(120, rowHeight * nRows);
  const letters = clamp(Math.floor(width / 18), 16, 46);
  const wide = {
    margin: { l: 52, r: 84, t: 12, b: 44 },
    colorbar: { title: { text: title, side: "right" }, ypad: 0, lenmode: "pixels", len: Math.min(240, height), y: 1, yanchor: "top" },
  };
  const narrow = {
    margin: { l: 30, r: 10, t: 66, b: 26 },
    colorbar: { title: { text: title, side: "top" }, orientation: "h", ypad: 4, y: 1, yanchor: "bottom", tickangle: 0, tickfont: { size: 10 } },
    // Under a horizontal colour bar, Plotly puts the axis's title among its labels.
    xaxis: { title: { text: "" } },
  };
  const { margin, ...rest } = width < NARROW ? narrow : wide;
  return { ...rest, margin, rowHeight: height / nRows, letters, height: height + margin.t + margin.b, plotWidth: width - margin.r - 6 * letters };
}

// `rows` have a key, a label and a cell for each of the grid's columns. A cell is null, or has a
// `level` on the scale or a `state`, and an `oddness`. `mark` holds the step of a finding, and
// the keys of its rows if it is not about them all.
// `describe` gives the lines of a cell's tip, and `target` the tensor and step that it opens.
async function drawHeatmap(section, { name, grid: full, rows, scale, title, describe, target, mark, everyRow, groupLabel, pooling = "the worst", notes = [] }) {
  const node = section.querySelector(".by-step");
  const [from, to] = stepRange();
  const [start, end] = [full.last.findIndex((step) => step >= from), full.first.findLastIndex((step) => step <= to) + 1];
  if (start < 0 || end <= start) return showNoHeatmap(section, NOTHING_IN_RANGE);
  const grid = { first: full.first.slice(start, end), last: full.last.slice(start, end) };
  const nColumns = end - start;
  const marked = mark?.keys ?? [];
  const size = everyRow ? 1 : Math.ceil(rows.length / (rows.length > MOST_ROWS ? 64 : MOST_ROWS));
  const cut = rows.map((row) => ({ ...row, cells: row.cells.slice(start, end) }));
  const pooled = range(Math.ceil(rows.length / size)).map((i) => poolRows(cut.slice(i * size, (i + 1) * size), marked));
  const { rowHeight, letters, margin, colorbar, xaxis, height, plotWidth } = heatmapSizes(node.clientWidth, pooled.length, title);
  const isMarked = (row) => row.members.some((key) => marked.includes(key));
  const column = mark?.step == null ? -1 : columnOf(grid, mark.step);
  // The frame stands about three pixels clear of its cell.
  const [padX, padY] = [0.5 + (3 * nColumns) / plotWidth, 0.5 + 3 / rowHeight];
  const frames = column < 0 ? [] : stretches(pooled.map((row) => !mark.keys || isMarked(row))).slice(0, MOST_ROWS);
  const jumps = jumpsIn(grid);
  const cuts = jumps.length < plotWidth / 20 ? jumps : [];
  const labelled = range(pooled.length).filter((y) => y % Math.ceil(12 / rowHeight) === 0);
  const label = (row) => {
    const [others, own] = [row.members.length - 1, shortened(row.label, letters)];
    const text = plain(others ? (groupLabel?.(row) ?? `${own} (+${others})`) : own);
    return isMarked(row) ? `<b>${text}</b>` : text;
  };
  drawKey(section.querySelector(".key"), pooled, [
    ...notes,
    scale.note,
    isThinned(grid) && `A column keeps ${pooling} of several steps.`,
    jumps.length && `Only captured steps have columns, so the steps jump${cuts.length ? " at each white line" : ""}.`,
    size > 1 && `A row keeps the worst of ${size}, and names the one that stands out most.`,
    isZoomed() && `Showing steps ${grid.first[0]}–${grid.last.at(-1)}. Double-click for every step.`,
  ]);
  const drawn = draw(node, name, heatmapTraces(pooled, scale, colorbar), {
    // page.css hatches the background, which Plotly draws only if it differs from the paper.
    height, margin, plot_bgcolor: "#e4e4e4",
    xaxis: {
      ...xaxis, ...stepTicks(grid, clamp(Math.floor(plotWidth / 45), 4, 16)),
      tickangle: 0, showgrid: false, ticks: "outside", range: [-0.5, nColumns - 0.5],
    },
    yaxis: {
      tickvals: labelled, ticktext: labelled.map((y) => label(pooled[y])), tickfont: { size: 11, color: COLOUR.ink },
      showgrid: false, ticks: "outside", ticklen: 4, tickcolor: "#fff", range: [pooled.length - 0.5, -0.5],
    },
    shapes: [
      ...cuts.map((x) => ({ type: "line", x0: x - 0.5, x1: x - 0.5, yref: "paper", y0: 0, y1: 1, line: { color: "#fff", width: 3 } })),
      ...frames.flatMap(([top, bottom]) => [["#fff", 5], ["#000", 2]].map(([color, width]) => ({
        type: "rect", x0: column - padX, x1: column + padX, y0: top - padY, y1: bottom + padY, line: { color, width },
      }))),
    ],
  });
  const describeAt = (y, x) => (pooled[y].cells[x] ? describe(pooled[y].cells[x], start + x) : [pooled[y].label, stepsOf(grid, x), "not captured"]);
  const openAt = (y, x) => {
    const changes = pooled[y].cells[x] && target(pooled[y].cells[x], start + x);
    if (changes) go(changes, { section: section.id });
  };
  const nearest = (x) => clamp(Math.round(x), 0, nColumns - 1);
  listen(node, (left, right) => [grid.first[nearest(left)], grid.last[nearest(right)]], ({ x, y }) => openAt(y, x));
  node.on("plotly_hover", ({ points: [{ x, y }], event }) => showTip(describeAt(y, x), event));
  node.on("plotly_unhover", hideTip);
  // The cursor starts on the framed cell that stands out most.
  const framed = frames.flatMap(([top, bottom]) => range(bottom - top + 1, top));
  const [row = 0] = framed.sort((a, b) => weight(pooled[b].cells[column]) - weight(pooled[a].cells[column]));
  const first = { row, step: frames.length ? mark.step : -Infinity };
  const showCursor = followKeys(node, { grid, nRows: pooled.length, start: first, describe: describeAt, open: openAt });
  hideTip();
  await drawn;
  showCursor();
}
