// The heatmaps of one run: layers, updates and ranks by step.

const SHARES = ["zeros", "negatives", "non_finite"];
const SIGNED = ["mean", "min", "max"];
const STATISTICS = ["rms", "rank_rms_max", "rank_rms_min", "abs_max", "l2", "abs_mean", "std", ...SIGNED, ...SHARES];
const SHARE_SCALE = { low: 0, high: 1, tickvals: [0, 0.5, 1], ticktext: ["0%", "50%", "100%"] };

const kindsOf = (grids) => grids.map((grid) => grid.kind);
const stateIn = (flags, keys) => keys.find((key) => flags & FLAG[key]);
const tensorAt = (id, step) => ({ tensor: shown().tensors[id].key, step });

function attemptNote() {
  const { attempt, repeated_from: step } = shown();
  return attempt !== null && `This is attempt ${attempt}. A later one ran again from step ${step}.`;
}

// A row for each of the grid's tensors whose name matches the search of the section with this prefix.
function layerRows(prefix, grid, cellsOf) {
  const matches = matcher(view[`${prefix}-search`] ?? "");
  const found = grid ? shown().tensors.slice(grid.start, grid.start + grid.count).filter(({ label }) => matches(label)) : [];
  byId(`${prefix}-every`).parentElement.hidden = found.length <= MOST_ROWS;
  return found.map(({ id, label }) => ({ key: id, label, cells: cellsOf(id) }));
}

// A cell is set against `baseline`, or without one against the median of its row.
function layerCells(grid, id, statistic, relative, baseline) {
  const n = grid.first.length;
  const start = (id - grid.start) * n;
  const values = grid.cells[statistic].subarray(start, start + n);
  const isShare = SHARES.includes(statistic);
  const levelOf = (value) => (isShare ? value : Math.log10(Math.abs(value)));
  const [usual, usualLevel] = baseline ? [baseline, levelOf(baseline)] : [median(values), median(values.map(levelOf))];
  return range(n).map((column) => {
    const at = start + column;
    const flags = grid.cells.flags[at];
    let [value, step] = [values[column], grid.cells[`${statistic}_step`]?.[at]];
    // A dip is as unusual as a peak.
    const low = grid.cells.rms_low[at];
    if (relative && statistic === "rms" && usualLevel - levelOf(low) > levelOf(value) - usualLevel) {
      [value, step] = [low, grid.cells.rms_low_step[at]];
    }
    let state = stateIn(flags, statistic === "non_finite" ? [] : ["nan", "inf", "differs"]);
    if (!state && Number.isNaN(value)) state = stateIn(flags, ["absent"]);
    if (!state && Number.isNaN(value)) return null;
    if (!state && value === 0 && !isShare) state = "zero";
    const rise = levelOf(value) - usualLevel;
    const oddness = Math.abs(rise) || (state ? NOTABLE + 0.01 : 0);
    return { id, at, value, step, state, oddness, usual, rise: relative ? rise : NaN, level: relative ? rise : levelOf(value) };
  });
}

function describeLayerCell(grid, statistic, cell, column) {
  const { flags, bad_step: bad, non_finite: share } = Object.fromEntries(
    ["flags", "bad_step", "non_finite"].map((key) => [key, grid.cells[key][cell.at]]),
  );
  const isShare = SHARES.includes(statistic);
  const pooled = grid.first[column] !== grid.last[column];
  const when = pooled && Number.isFinite(cell.step) ? ` at step ${cell.step}` : "";
  return [
    shown().tensors[cell.id].label,
    stepsOf(grid, column),
    !Number.isNaN(cell.value) && `${statistic} ${(isShare ? percent : figure)(cell.value)}${when}`
      + (isShare || !Number.isFinite(cell.usual) ? "" : `, usually ${figure(cell.usual)}`),
    Number.isFinite(cell.rise) && `${times(10 ** cell.rise)} its usual size`,
    share > 0 && `${flags & FLAG.nan ? "NaN" : "Inf"} in ${percent(share)} of its elements${pooled ? `, first at step ${bad}` : ""}`,
    flags & FLAG.differs && "replicas differ",
    flags & FLAG.absent && "no gradient",
    flags & FLAG.incomplete && "a piece or a rank is missing",
  ];
}

function drawLayers() {
  const [section, { layers }] = [byId("layers"), shown()];
  const grid = gridOf(layers, chosen("layer-kind", kindsOf(layers), ["grad", "activation", "param"]));
  const statistic = chosen("layer-statistic", STATISTICS);
  const isShare = SHARES.includes(statistic);
  const relative = view["layer-relative"] === "1" && !isShare;
  const marked = markedFinding();
  const finding = marked && [marked.kind, mappedKind(marked)].includes(grid?.kind) ? marked : null;
  // A spike is drawn against what its rule measured it from, so that the two give one factor.
  const baselines = relative && finding?.statistic === statistic ? finding.usual : null;
  const rows = layerRows("layer", grid, (id) => layerCells(grid, id, statistic, relative, baselines?.[id - grid.start]));
  if (!rows.length) return showNoHeatmap(section, grid ? "No name matches." : "No tensors were captured.");
  const mark = finding && { keys: finding.kind === grid.kind ? tensorsOf(finding).map((tensor) => tensor.id) : null, step: finding.step };
  const framed = baselines && rows.find((row) => row.key === mark.keys[0])?.cells[columnOf(grid, mark.step)];
  return drawHeatmap(section, {
    name: `layers ${grid.kind} ${statistic}`, grid, rows, mark, everyRow: view["layer-every"] === "1",
    scale: isShare ? SHARE_SCALE : relative ? factorScale(rows, framed && !framed.state ? framed.oddness : 0) : logScale(rows),
    title: relative ? "over its usual" : SIGNED.includes(statistic) ? `|${statistic}|` : statistic,
    notes: [attemptNote(), relative && `The usual size is a tensor's median over ${baselines ? `up to 20 captured steps before step ${mark.step}` : "all its steps"}.`],
    describe: (cell, column) => describeLayerCell(grid, statistic, cell, column),
    target: (cell, column) => tensorAt(cell.id, [grid.cells.bad_step[cell.at], cell.step, grid.first[column]].find(Number.isFinite)),
  });
}

// `usualLevel` is that of all weights, so that among pooled rows one that hardly moves stands out.
function updateCells(grid, id, usualLevel) {
  const n = grid.first.length;
  return range(n, (id - grid.start) * n).map((at) => {
    const [flags, ratio, step] = ["flags", "ratio", "step"].map((key) => grid.cells[key][at]);
    if (!flags) return null;
    const state = stateIn(flags, ["nan", "inf"]) ?? (Number.isNaN(ratio) ? "weightless" : ratio ? undefined : "zero");
    const level = Math.log10(ratio);
    return { id, ratio, step, state, level, oddness: Math.abs(level - usualLevel) };
  });
}

function drawUpdates() {
  const [section, [grid]] = [byId("updates"), shown().updates];
  const usualLevel = grid && median(grid.cells.ratio.map(Math.log10));
  const rows = layerRows("update", grid, (id) => updateCells(grid, id, usualLevel));
  section.querySelector(".controls").hidden = !grid;
  if (!rows.length) return showNoHeatmap(section, grid ? "No name matches." : "This needs the updates and params probes, on the same steps and on every rank that holds a piece.");
  return drawHeatmap(section, {
    name: "update over weight", grid, rows, everyRow: view["update-every"] === "1", scale: logScale(rows), title: "update / weight",
    notes: [attemptNote()],
    describe: (cell) => [
      shown().tensors[cell.id].label,
      `step ${cell.step}`,
      cell.state && cell.state !== "zero" ? STATES[cell.state][0] : `the update is ${figure(cell.ratio)} of the weight`,
    ],
    target: (cell) => tensorAt(cell.id, cell.step),
  });
}

function rankCells(grid, row) {
  const n = grid.first.length;
  return range(n, row * n).map((at) => {
    const [flags, ratio] = [grid.cells.flags[at], grid.cells.ratio[at]];
    if (!flags) return null;
    const level = (ratio || 0) * Math.log10(2);
    const state = stateIn(flags, ["later", "nan", "inf", "differs", "copied", "alone"]);
    return { rank: shown().ranks[row], id: grid.cells.tensor[at], step: grid.cells.step[at], ratio, level, state, oddness: Math.abs(level) };
  });
}

function describeRankCell(grid, cell, column) {
  const factor = cell.oddness > 100 ? (cell.ratio < 0 ? "zero, unlike the median rank's" : "not zero, unlike the median rank's") : `${times(2 ** cell.ratio)} the median rank's`;
  if (!cell.state && !cell.level) return [`rank ${cell.rank}`, stepsOf(grid, column), "no different from its peers"];
  return [
    `rank ${cell.rank}`,
    Number.isNaN(cell.step) ? stepsOf(grid, column) : `step ${cell.step}`,
    !["copied", "alone"].includes(cell.state) && shown().tensors[cell.id].label,
    cell.state ? STATES[cell.state][0] : `rms is ${factor}`,
  ];
}

function drawRanks() {
  const [section, { ranks, rank_grids: grids }] = [byId("ranks"), shown()];
  // What a rank computes for itself tells more about it than what a collective gave it.
  const grid = gridOf(grids, chosen("rank-kind", kindsOf(grids), ["activation", "local_grad", "activation_grad", "grad", "param"]));
  byId("rank-every").parentElement.hidden = ranks.length <= MOST_ROWS;
  section.querySelector(".controls").hidden = !grid;
  if (!grid) {
    return showNoHeatmap(section, ranks.length > 1 ? "This run has no shards, which hold each rank's own rows." : "There are no other ranks to compare with.");
  }
  const rows = ranks.map((rank, row) => ({ key: rank, label: `rank ${rank}`, cells: rankCells(grid, row) }));
  const finding = markedFinding()?.pictures.includes("ranks") ? markedFinding() : null;
  return drawHeatmap(section, {
    name: `ranks ${grid.kind}`, grid, rows, everyRow: view["rank-every"] === "1", scale: factorScale(rows), title: "over the median",
    mark: finding && { keys: finding.ranks, step: finding.step }, notes: [attemptNote()],
    groupLabel: ({ key, members, notable }) => `${notable ? `rank ${key} of ` : ""}${members[0]}–${members.at(-1)}`,
    describe: (cell, column) => describeRankCell(grid, cell, column),
    target: (cell) => Number.isFinite(cell.id) && tensorAt(cell.id, cell.step),
  });
}
