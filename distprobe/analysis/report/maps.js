// The layer-by-step and rank-by-step heatmaps.

const SHARES = ["zeros", "negatives", "non_finite"];
const STATISTICS = ["rms", "abs_max", "l2", "abs_mean", "std", "mean", "min", "max", ...SHARES];
const SHARE_SCALE = { low: 0, high: 1, tickvals: [0, 0.5, 1], ticktext: ["0%", "50%", "100%"] };

const gridOf = (grids, kind) => grids.find((grid) => grid.kind === kind);
const firstKind = (grids, liked) => liked.find((kind) => gridOf(grids, kind));
const stateIn = (flags, keys) => keys.find((key) => flags & FLAG[key]);

function layerCells(grid, id, statistic, relative) {
  const n = grid.first.length;
  const start = (id - grid.start) * n;
  const values = grid.cells[statistic].subarray(start, start + n);
  const isShare = SHARES.includes(statistic);
  const levelOf = (value) => (isShare ? value : Math.log10(Math.abs(value)));
  const usual = median(values.map(levelOf));
  return range(n).map((column) => {
    const at = start + column;
    const flags = grid.cells.flags[at];
    let [value, step] = [values[column], grid.cells[`${statistic}_step`]?.[at]];
    // A dip is as unusual as a peak.
    const low = grid.cells.rms_low[at];
    if (relative && statistic === "rms" && usual - levelOf(low) > levelOf(value) - usual) {
      [value, step] = [low, grid.cells.rms_low_step[at]];
    }
    let state = stateIn(flags, statistic === "non_finite" ? [] : ["nan", "inf", "differs"]);
    if (!state && Number.isNaN(value)) state = stateIn(flags, ["absent"]);
    if (!state && Number.isNaN(value)) return null;
    if (!state && value === 0 && !isShare) state = "zero";
    const oddness = Math.abs(levelOf(value) - usual) || (state ? NOTABLE + 0.01 : 0);
    return { id, at, value, step, state, oddness, usual, level: relative && !isShare ? oddness : levelOf(value) };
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
    tensors[cell.id].label,
    stepsOf(grid, column),
    !Number.isNaN(cell.value) && `${statistic} ${(isShare ? percent : figure)(cell.value)}${when}`
      + (isShare || !Number.isFinite(cell.usual) ? "" : `, usually ${figure(10 ** cell.usual)}`),
    share > 0 && `${flags & FLAG.nan ? "NaN" : "Inf"} in ${percent(share)} of its elements${pooled ? `, first at step ${bad}` : ""}`,
    flags & FLAG.differs && "replicas differ",
    flags & FLAG.absent && "no gradient",
    flags & FLAG.incomplete && "a piece or a rank is missing",
  ];
}

function drawLayers(mark) {
  const section = byId("layers");
  const grid = gridOf(data.layers, byId("layer-kind").value);
  const statistic = byId("layer-statistic").value;
  const isShare = SHARES.includes(statistic);
  const relative = byId("layer-relative").checked && !isShare;
  const matches = matcher(byId("layer-search").value);
  const ids = grid ? range(grid.count, grid.start).filter((id) => matches(tensors[id].label)) : [];
  byId("layer-every").parentElement.hidden = ids.length <= MOST_ROWS;
  if (!ids.length) {
    section.querySelector(".key").replaceChildren();
    return showInstead(section.querySelector(".by-step"), grid ? "No name matches." : "No tensors were captured.");
  }
  const rows = ids.map((id) => ({ key: id, label: tensors[id].label, cells: layerCells(grid, id, statistic, relative) }));
  const signed = ["mean", "min", "max"].includes(statistic);
  return drawHeatmap(section, {
    grid, rows, mark, everyRow: byId("layer-every").checked,
    scale: isShare ? SHARE_SCALE : relative ? factorScale(rows) : logScale(rows),
    title: relative ? "from its own median" : signed ? `|${statistic}|` : statistic,
    describe: (cell, column) => describeLayerCell(grid, statistic, cell, column),
    open: (cell, column) => {
      const steps = [grid.cells.bad_step[cell.at], cell.step, grid.first[column]];
      openTensor(cell.id, steps.find(Number.isFinite));
    },
  });
}

function rankCells(grid, row) {
  const n = grid.first.length;
  return range(n, row * n).map((at) => {
    const [flags, ratio] = [grid.cells.flags[at], grid.cells.ratio[at]];
    if (!flags) return null;
    const level = Math.abs(ratio || 0) * Math.log10(2);
    const state = stateIn(flags, ["later", "nan", "inf", "differs", "copied"]);
    return { rank: data.ranks[row], id: grid.cells.tensor[at], step: grid.cells.step[at], ratio, level, state, oddness: level };
  });
}

function describeRankCell(grid, cell, column) {
  const factor = cell.level > 100 ? (cell.ratio < 0 ? "zero, unlike the median rank's" : "not zero, unlike the median rank's") : `${figure(2 ** cell.ratio)} × the median rank's`;
  if (!cell.state && !cell.level) return [`rank ${cell.rank}`, stepsOf(grid, column), "no different from its peers"];
  return [
    `rank ${cell.rank}`,
    Number.isNaN(cell.step) ? stepsOf(grid, column) : `step ${cell.step}`,
    cell.state !== "copied" && tensors[cell.id].label,
    cell.state ? STATES[cell.state][0] : `rms is ${factor}`,
  ];
}

function drawRanks(mark) {
  const section = byId("ranks");
  const grid = gridOf(data.rank_grids, byId("rank-kind").value);
  byId("rank-every").parentElement.hidden = data.ranks.length <= MOST_ROWS;
  if (!grid) {
    section.querySelector(".controls").hidden = true;
    const why = data.ranks.length > 1 ? "This run has no shards, which hold each rank's own rows." : "There are no other ranks to compare with.";
    return showInstead(section.querySelector(".by-step"), why);
  }
  const rows = data.ranks.map((rank, row) => ({ key: rank, label: `rank ${rank}`, cells: rankCells(grid, row) }));
  return drawHeatmap(section, {
    grid, rows, mark, everyRow: byId("rank-every").checked, scale: factorScale(rows), title: "from the median",
    groupLabel: ({ key, members, notable }) => `${notable ? `rank ${key} of ` : ""}${members[0]}–${members.at(-1)}`,
    describe: (cell, column) => describeRankCell(grid, cell, column),
    open: (cell) => Number.isFinite(cell.id) && openTensor(cell.id, cell.step),
  });
}

function setUpMaps() {
  const kinds = (grids) => grids.map((grid) => grid.kind);
  fillSelect(byId("layer-kind"), kinds(data.layers), firstKind(data.layers, ["grad", "activation", "param"]));
  fillSelect(byId("layer-statistic"), STATISTICS);
  // What a rank computes for itself tells more about it than what a collective gave it.
  const own = ["activation", "local_grad", "activation_grad", "grad", "param"];
  fillSelect(byId("rank-kind"), kinds(data.rank_grids), firstKind(data.rank_grids, own));
  byId("layers").querySelector(".controls").addEventListener("input", () => drawLayers());
  byId("ranks").querySelector(".controls").addEventListener("input", () => drawRanks());
}
