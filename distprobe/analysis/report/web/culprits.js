// What narrows a spike or a NaN down: each sample's loss, and the operators around the NaN.

// Each cell is set against the median of its column, so a step that is high throughout stays plain.
function sampleRows(grid) {
  const n = grid.first.length;
  const levelAt = (at) => Math.log10(Math.abs(grid.cells.loss[at]));
  const usual = range(n).map((column) => median(grid.ranks.map((_, row) => levelAt(row * n + column))));
  return grid.ranks.map((rank, row) => {
    const cells = range(n, row * n).map((at, column) => {
      const cell = Object.fromEntries(Object.entries(grid.cells).map(([key, all]) => [key, all[at]]));
      if (!cell.flags) return null;
      const state = stateIn(cell.flags, ["nan", "inf"]) ?? (!cell.labels ? "unlabelled" : cell.loss ? undefined : "zero");
      const level = levelAt(at) - usual[column];
      return { ...cell, rank, state, level, oddness: Math.max(0, level) };
    });
    const { micro_batch: batch, position } = cells.find(Boolean);
    return { key: row, label: grid.by_rank ? `rank ${rank}` : `rank ${rank} · ${batch} · ${position}`, cells };
  });
}

// A finding's link needs them at every change of the view, so they are made once.
for (const grid of attempts.flatMap((own) => own.samples)) grid.rows = sampleRows(grid);

function describeSample(grid, cell, column) {
  const pooled = grid.by_rank || grid.first[column] !== grid.last[column];
  return [
    `sample ${cell.position} of micro-batch ${cell.micro_batch} on rank ${cell.rank}`,
    `step ${cell.step}${Number.isNaN(cell.index) ? "" : `, data-set index ${cell.index}`}`,
    cell.state === "unlabelled" ? "every label is ignored" : `loss ${cell.state === "nan" ? "NaN" : figure(cell.loss)}, over ${counted(cell.labels, "label")}`,
    !cell.state && `${times(10 ** cell.level)} the median of its ${pooled ? "column" : "step"}`,
  ];
}

const lossName = (grid, own) => own.tensors[grid.id].label;

// Of several loss functions, the one in which a sample stands out most at a finding's step.
function oddestLoss({ own, step }) {
  if (own.samples.length < 2) return "";
  const weights = own.samples.map((grid) => extent(grid.rows.map((row) => weight(row.cells[columnOf(grid, step)])))[1]);
  return lossName(own.samples[weights.indexOf(extent(weights)[1])], own);
}

function drawSamples() {
  const [section, own] = [byId("samples"), shown()];
  const names = own.samples.map((grid) => lossName(grid, own));
  const name = chosen("sample-loss", names);
  const grid = own.samples[names.indexOf(name)];
  byId("sample-every").parentElement.hidden = !grid || grid.ranks.length <= MOST_ROWS;
  if (!grid) return showNoHeatmap(section, "No sample of this attempt was captured.");
  const { rows } = grid;
  const finding = markedFinding()?.pictures.includes("samples") ? markedFinding() : null;
  return drawHeatmap(section, {
    name: `samples ${name}`, grid, rows, everyRow: view["sample-every"] === "1", scale: factorScale(rows), title: "over the median",
    mark: finding && { step: finding.step }, pooling: "the highest loss",
    notes: [attemptNote(), grid.by_rank ? "A row has the highest loss among a rank's samples." : "A row is a rank, a micro-batch and a place in it."],
    describe: (cell, column) => describeSample(grid, cell, column),
    target: (cell) => tensorAt(grid.id, cell.step),
  });
}

const ROLES = { input: "its input", origin: "begins here", reached: "passes it on" };

// `share` is how far along the bar of sizes the operator's largest finite value comes.
function operatorRow(row, step, share) {
  const cell = (className, ...children) => element("td", { className }, ...children);
  const broken = [[row.n_nan, "NaN"], [row.n_inf, "Inf"]].filter(([n]) => n).map(([n, what]) => `${whole(n)} ${what}`);
  return element(
    "tr",
    { className: row.role ?? "", onclick: () => go({ tensor: `operator:${tensorLabel(row)}`, step }, { section: "operators" }) },
    cell("name", element("button", { className: "link" }, row.words)),
    cell("number", figure(row.min)), cell("number", figure(row.max)),
    cell("size", element("i", { style: `width:${100 * share}%` })),
    cell("", ROLES[row.role] ?? ""),
    cell("bad", broken.length ? `${broken.join(" and ")} of ${whole(row.numel)}` : ""),
  );
}

function drawOperators() {
  const found = shown().operators;
  const isShown = Boolean(found) && inRange(found.step);
  byId("operator-rows").parentElement.hidden = !isShown;
  byId("operator-note").textContent = !found ? "No finding names an operator of this attempt."
    : !isShown ? `They are those of step ${found.step}, which is outside this range of steps.`
    : `Step ${found.step} on rank ${found.rank}: ${found.rows.length} of its ${counted(found.count, "operator")}, in the order in which they ran.`;
  if (!isShown) return;
  const levels = found.figures.abs_max.map(Math.log10);
  const [low, high] = extent(levels);
  byId("operator-rows").replaceChildren(...found.rows.flatMap((row, i) => {
    const figures = Object.fromEntries(Object.entries(found.figures).map(([key, all]) => [key, all[i]]));
    const share = Number.isFinite(levels[i]) ? (levels[i] - low + 1) / (high - low + 1) : 0;
    const skipped = i ? row.at - found.rows[i - 1].at - 1 : 0;
    const gap = element("tr", { className: "note" }, element("td", { colSpan: 6 }, `… ${whole(skipped)} more`));
    return [...(skipped ? [gap] : []), operatorRow({ ...row, ...figures }, found.step, share)];
  }));
}
