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

// A comparison adds the pipeline stage to a name only if several stages have that name.
const pairLabels = ({ name, slot, first_rank }) => [`${name}@${first_rank}`, name].map((each) => tensorLabel({ name: each, slot }));
const rowLabels = (grid) => grid.name.map((name, row) => tensorLabel({ name, slot: grid.slot[row] }));

// The grid and row that compare `tensor` with the other run's. Only the latest attempts are compared.
function pairOf(tensor) {
  const grid = shown() === data && gridOf(data.against?.grids ?? [], tensor.kind);
  const row = grid ? rowLabels(grid).findIndex((label) => pairLabels(tensor).includes(label)) : -1;
  return row < 0 ? null : { grid, row };
}

function partingRows(grid) {
  const own = new Map(data.tensors.filter((t) => t.kind === grid.kind).flatMap((t) => pairLabels(t).map((label) => [label, t])));
  const n = grid.first.length;
  const rows = rowLabels(grid).map((label, row) => {
    const cells = range(n, row * n).map((at) => {
      const [distance, tolerance, step] = ["distance", "tolerance", "step"].map((key) => grid.cells[key][at]);
      const status = data.against.statuses[grid.cells.status[at]];
      if (!status) return null;
      const state = status in UNCOUNTED ? "uncounted" : distance > 0 ? undefined : status === "diverged" ? "unlike" : "equal";
      const level = Math.log10(distance);
      // Among pooled rows the furthest apart wins.
      return { label, tensor: own.get(label), distance, tolerance, status, state, level, step, oddness: state ? 0 : 50 + level };
    });
    return { key: label, label, cells };
  });
  return rows.sort((a, b) => (own.get(a.key)?.id ?? Infinity) - (own.get(b.key)?.id ?? Infinity) || 0);
}

function drawDistances(kind) {
  const { distances, first, followed } = data.against;
  const curve = (line) => distances.find((each) => each.curve === `${kind} ${line}`);
  const one = followed.find((each) => each.kind === kind);
  const lines = [
    ["furthest", { name: "furthest tensor", colour: COLOUR.lines[2], width: 4 }],
    ["median", { name: "median tensor", colour: COLOUR.lines[1] }],
    ["followed", { name: one && tensorLabel(one), colour: COLOUR.lines[0] }],
    ["tolerance", { name: "its tolerance", colour: COLOUR.zero, dash: "dash" }],
  ].filter(([line]) => curve(line)).map(([line, look]) => ({ ...curve(line), ...look }));
  byId("parting-pace").textContent = growth(curve("median"));
  if (!lines.length) return showInstead(byId("distance"), "No tensor of this kind counts.");
  return drawLines(byId("distance"), `distance ${kind}`, lines, { step: first?.step });
}

function drawParting() {
  const { grids, first } = data.against;
  const grid = gridOf(grids, chosen("parting-kind", kindsOf(grids), [first?.kind, "grad"]));
  const rows = partingRows(grid);
  return Promise.all([drawDistances(grid.kind), drawHeatmap(byId("parting"), {
    name: `distance by layer ${grid.kind}`, grid, rows, scale: logScale(rows), title: "relative distance",
    mark: first?.kind === grid.kind ? { keys: [tensorLabel(first)], step: first.step } : null,
    describe: (cell, column) => [
      cell.label,
      Number.isNaN(cell.step) ? stepsOf(grid, column) : `step ${cell.step}`,
      UNCOUNTED[cell.status] ?? `${cell.status}: distance ${figure(cell.distance)}, tolerance ${figure(cell.tolerance)}`,
    ],
    target: (cell, column) => cell.tensor && { attempt: "", tensor: cell.tensor.key, step: Number.isNaN(cell.step) ? grid.first[column] : cell.step },
  })]);
}
