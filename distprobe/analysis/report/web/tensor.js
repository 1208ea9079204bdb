// The dialog that shows one tensor's history and histogram.

// The lines of one row of a grid's cells, for each of `keys` that the grid has.
function historyLines(grid, row, isScalar) {
  const places = range(grid.first.length, row * grid.first.length);
  const jumps = jumpsIn(grid).map((column) => grid.first[column]);
  const line = (name, colour, ...keys) => {
    const points = keys
      .flatMap((key) => places.map((at) => [(grid.cells[`${key}_step`] ?? grid.cells.rms_step)[at], grid.cells[key]?.[at] ?? NaN]))
      .filter(([, value]) => !Number.isNaN(value))
      .sort((a, b) => a[0] - b[0]);
    const [steps, values] = [0, 1].map((i) => points.map((point) => point[i]));
    return { name, colour, steps, values, bursts: steps.map((step) => jumps.findLastIndex((first) => first <= step)) };
  };
  const lines = isScalar
    ? [line("mean over ranks", COLOUR.lines[0], "mean")]
    : [line("rms", COLOUR.lines[0], "rms", ...(isThinned(grid) ? ["rms_low"] : [])), line("abs_max", COLOUR.lines[1], "abs_max")];
  return lines.filter((each) => each.steps.length);
}

function drawHistory(tensor, step) {
  const grid = gridOf(shown().layers, tensor.kind);
  const row = tensor.id - grid.start;
  const isScalar = tensor.kind === "logged" && !tensor.shape?.length;
  const pair = pairOf(tensor);
  const theirs = pair ? historyLines(pair.grid, pair.row, isScalar) : [];
  const lines = [
    ...historyLines(grid, row, isScalar),
    ...theirs.map((line) => ({ ...line, name: `${line.name} (${data.against.name})`, colour: COLOUR.other, dash: "dot" })),
  ];
  const broken = range(grid.first.length, row * grid.first.length)
    .filter((at) => grid.cells.flags[at] & (FLAG.nan | FLAG.inf))
    .map((at) => grid.cells.bad_step[at]);
  if (!lines.length && !broken.length) {
    const partial = "Each rank holds one term of a sum, so the whole tensor's statistics are not known.";
    return showInstead(byId("history"), tensor.layout === "partial" ? partial : "It had no values at any step.");
  }
  return drawLines(byId("history"), `history ${tensor.key}`, lines, { broken, step, logFrom: 3, height: 360, choose: chooseStep });
}

const chooseStep = (step) => go({ step }, { gesture: "step" });

// Sets the slider to the histogram nearest to step `asked`, or else to the last that has bars, and returns it.
function slideTo(histograms, asked) {
  const slider = byId("histogram-step");
  const gaps = histograms.map((each) => (asked !== null ? Math.abs(each.step - asked) : each.length ? -each.step : 1));
  const index = gaps.indexOf(extent(gaps)[0]);
  Object.assign(slider, { hidden: histograms.length < 2, max: histograms.length - 1, value: index });
  slider.setAttribute("aria-valuetext", `step ${histograms[index]?.step}`);
  slider.oninput = () => chooseStep(histograms[slider.value].step);
  return histograms[index];
}

function drawTensor() {
  const [dialog, tensor] = [byId("tensor"), shown().tensors.find(({ key }) => key === view.tensor)];
  if (!tensor) return dialog.close();
  hideTip();
  byId("tensor-name").textContent = tensor.label;
  byId("tensor-facts").textContent = [
    tensor.kind, shapeText(tensor), tensor.dtype, tensor.layout === "local" && "pooled over ranks and calls",
    shown() !== data && `attempt ${shown().attempt}`, trouble(tensor).text,
  ].filter(Boolean).join(" · ");
  if (!dialog.open) dialog.showModal();
  const [kept, asked] = [histogramsOf(tensor.id), stepIn(view.step)];
  const histogram = slideTo(kept.filter((each) => inRange(each.step)), asked);
  const isNearest = histogram && asked !== null && histogram.step !== asked;
  byId("histogram-nearest").textContent = isNearest ? `This is the nearest histogram to step ${asked} that the report holds.` : "";
  byId("histogram-note").textContent = "";
  const absent = kept.length ? "The report holds no histogram in this range of steps." : "No histogram was recorded.";
  return Promise.all([
    drawHistory(tensor, histogram?.step ?? asked),
    histogram ? drawHistogram(tensor, histogram) : showInstead(byId("histogram"), absent),
  ]);
}

function setUpTensor() {
  const dialog = byId("tensor");
  const close = () => {
    if (view.tensor) go({ tensor: "", step: "" });
  };
  byId("tensor-close").onclick = close;
  dialog.onclick = (event) => {
    if (event.target === dialog) close();
  };
  // Escape fires `cancel` at once, though not in a page that has yet to be touched. `close` comes a frame later.
  dialog.oncancel = close;
  dialog.onclose = () => dialog.open || close();
}
