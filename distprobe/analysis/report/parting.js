// Where and how fast this run parts from another.

const UNCOUNTED = {
  incomplete: "a piece is missing in one run",
  pooled: "the runs split the batch differently",
  noise: "only rounding noise, which does not count",
};

function growth(curve) {
  const start = curve?.values.findIndex((value) => value > 0) ?? -1;
  if (start < 0) return "";
  const [from, top] = [curve.values[start], extent(curve.values)[1]];
  const [end, last] = [curve.values.indexOf(top), curve.values.length - 1];
  const at = (i) => `${figure(curve.values[i])} at step ${curve.steps[i]}`;
  if (top < 10 * from) return `The median distance is ${at(start)}${start < last ? `, and ${at(last)}` : ""}.`;
  // Distances level off, so the pace is that of the climb to half of the peak.
  const near = curve.values.findIndex((value) => value >= top / 2);
  const pace = (curve.steps[near] - curve.steps[start]) / Math.log10(curve.values[near] / from);
  const tenfold = pace < 1 ? "over tenfold a step" : `tenfold every ${counted(Number(pace.toPrecision(2)), "step")}`;
  return `The median distance grows from ${at(start)} to ${at(end)}, ${tenfold} on average as it climbs.`;
}

function partingRows(grid) {
  const own = new Map(tensors.filter((t) => t.kind === grid.kind).map((t) => [t.label, t.id]));
  const n = grid.first.length;
  const rows = grid.name.map((name, row) => {
    const label = tensorLabel({ name, slot: grid.slot[row] });
    const cells = range(n, row * n).map((at) => {
      const [distance, status] = [grid.cells.distance[at], data.against.statuses[grid.cells.status[at]]];
      if (!status) return null;
      const state = status in UNCOUNTED ? "uncounted" : distance > 0 ? undefined : status === "diverged" ? "unlike" : "equal";
      const level = Math.log10(distance);
      // Among pooled rows the furthest apart wins.
      return { label, id: own.get(label), distance, status, state, level, step: grid.cells.step[at], oddness: state ? 0 : 50 + level };
    });
    return { key: label, label, cells };
  });
  return rows.sort((a, b) => (own.get(a.key) ?? Infinity) - (own.get(b.key) ?? Infinity) || 0);
}

function drawParting() {
  const { grids, distances, first } = data.against;
  const grid = gridOf(grids, byId("parting-kind").value);
  const curve = (line) => distances.find((each) => each.curve === `${grid.kind} ${line}`);
  const lines = [["furthest", "furthest tensor", COLOUR.lines[0]], ["median", "median tensor", COLOUR.lines[1]], ["tolerance", "tolerance", COLOUR.zero, "dash"]]
    .filter(([line]) => curve(line))
    .map(([line, name, colour, dash]) => ({ ...curve(line), name, colour, dash }));
  byId("parting-pace").textContent = growth(curve("median"));
  if (lines.length) drawLines(byId("distance"), lines, { step: first?.step });
  else showInstead(byId("distance"), "No tensor of this kind counts.");
  const rows = partingRows(grid);
  return drawHeatmap(byId("parting"), {
    grid, rows, scale: logScale(rows), title: "relative distance",
    mark: first?.kind === grid.kind ? { keys: [tensorLabel(first)], step: first.step } : null,
    describe: (cell, column) => [
      cell.label,
      Number.isNaN(cell.step) ? stepsOf(grid, column) : `step ${cell.step}`,
      UNCOUNTED[cell.status] ?? `${cell.status}: distance ${figure(cell.distance)}`,
    ],
    open: (cell, column) => cell.id !== undefined && openTensor(cell.id, Number.isNaN(cell.step) ? grid.first[column] : cell.step),
  });
}

function setUpParting() {
  const { grids, first } = data.against;
  fillSelect(byId("parting-kind"), grids.map((grid) => grid.kind), firstKind(grids, [first?.kind, "grad"]));
  byId("parting-kind").addEventListener("input", drawParting);
  return drawParting();
}
