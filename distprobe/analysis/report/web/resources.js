// The timing probe's rows: each rank's time by phase, and its memory.

// In the order of a step. The time spent waiting for other ranks is the pale end of a bar.
const PHASES = {
  data: COLOUR.lines[1], forward: COLOUR.lines[2], backward: COLOUR.lines[0], optimizer: COLOUR.lines[3],
  evaluation: COLOUR.other, wait: "#d5d9e0",
};
const OWN_WORK = ["data", "forward", "backward", "optimizer"];
const MOST_BARS = 32;

const duration = (seconds) => (seconds < 1 ? `${figure(1000 * seconds)} ms` : `${figure(seconds)} s`);
const total = (values) => values.reduce((sum, value) => sum + value, 0);

function timeCells(grid, row, phase) {
  const n = grid.first.length;
  return range(n, row * n).map((at) => {
    const seconds = phase === "own work" ? total(OWN_WORK.map((each) => grid.cells[each][at])) : grid.cells[phase][at];
    if (Number.isNaN(seconds)) return null;
    return { rank: grid.ranks[row], at, seconds, state: seconds ? undefined : "zero", level: Math.log10(seconds) };
  });
}

function drawTimes() {
  const [section, grid] = [byId("timing"), shown().times];
  const phase = chosen("timing-phase", ["own work", ...Object.keys(PHASES), "step"]);
  if (!grid) return showNoHeatmap(section, "No step of this attempt was timed.");
  byId("timing-every").parentElement.hidden = grid.ranks.length <= MOST_ROWS;
  const rows = grid.ranks.map((rank, row) => ({ key: rank, label: `rank ${rank}`, cells: timeCells(grid, row, phase) }));
  const cells = rows.flatMap((row) => row.cells).filter(Boolean);
  const usual = median(cells.map((cell) => cell.level));
  for (const cell of cells) cell.oddness = Math.max(0, cell.level - usual);
  const finding = markedFinding()?.pictures.includes("timing") ? markedFinding() : null;
  return drawHeatmap(section, {
    name: `time ${phase}`, grid, rows, everyRow: view["timing-every"] === "1", scale: logScale(rows), title: "seconds",
    mark: finding && { keys: finding.ranks, step: finding.step }, pooling: "the mean",
    notes: [attemptNote(), phase === "own work" && "Own work leaves out evaluation and the wait for other ranks."],
    groupLabel: ({ key, members, notable }) => `${notable ? `rank ${key} of ` : ""}${members[0]}–${members.at(-1)}`,
    describe: ({ rank, at, seconds }, column) => [
      `rank ${rank}`, stepsOf(grid, column), `${phase}: ${duration(seconds)}`,
      phase !== "step" && `in a step of ${duration(grid.cells.step[at])}`,
    ],
    target: () => null,
  });
}

// A rank's mean seconds in each phase, over the columns that the range of steps touches.
function meanPhases(grid, row) {
  const [from, to] = stepRange();
  const n = grid.first.length;
  const places = range(n).filter((column) => grid.last[column] >= from && grid.first[column] <= to).map((column) => row * n + column);
  return Object.fromEntries(Object.keys(PHASES).map((phase) => {
    const known = places.filter((at) => !Number.isNaN(grid.cells[phase][at]));
    const weighted = (of) => total(known.map((at) => of(at) * grid.cells.n[at]));
    return [phase, weighted((at) => grid.cells[phase][at]) / weighted(() => 1)];
  }));
}

function drawPhases() {
  const [node, grid] = [byId("phases"), shown().times];
  const every = (grid?.ranks ?? []).map((rank, row) => ({ rank, ...meanPhases(grid, row) })).filter((bar) => !Number.isNaN(bar.wait));
  if (!every.length) return showInstead(node, NOTHING_IN_RANGE);
  // The ranks that wait least are those that the others wait for.
  const bars = every.sort((a, b) => a.wait - b.wait).slice(0, MOST_BARS).sort((a, b) => a.rank - b.rank);
  const traces = Object.entries(PHASES).filter(([phase]) => bars.some((bar) => bar[phase])).map(([phase, color]) => ({
    type: "bar", orientation: "h", name: phase, marker: { color },
    x: bars.map((bar) => bar[phase]), y: bars.map((bar) => `rank ${bar.rank}`),
    customdata: bars.map((bar) => duration(bar[phase])), hovertemplate: "%{y}: %{customdata}",
  }));
  const among = every.length > bars.length ? `, for the ${bars.length} ranks that wait least` : "";
  return draw(node, "time by phase", traces, {
    height: (node.clientWidth < 480 ? 130 : 80) + 20 * bars.length, barmode: "stack", showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { title: { text: `mean seconds a step${among}`, standoff: 6 }, fixedrange: true },
    yaxis: { autorange: "reversed", dtick: 1, ticksuffix: " " },
  });
}

function drawMemory(memory) {
  const [node, curves] = [byId(`${memory}-memory`), shown().memory[memory]];
  if (!curves.length) return showInstead(node, "No step of this attempt was timed.");
  const lines = curves.map((curve, i) => ({
    ...curve, name: curve.curve, digits: 5, ...(curve.curve.startsWith("rank") ? { colour: COLOUR.lines[i] } : { colour: COLOUR.zero, dash: "dot" }),
  }));
  const step = markedFinding()?.pictures.includes("memory") ? markedFinding().step : null;
  return drawLines(node, `${memory} memory`, lines, { step, logFrom: Infinity });
}
