// The tensor table, and the history and histogram that a row opens.

const PAGE = 25;
// Each format's least subnormal, least normal and greatest value.
const FORMATS = [
  ["fp16", 2 ** -24, 2 ** -14, 65504],
  ["fp8 e5m2", 2 ** -16, 2 ** -14, 57344],
  ["fp8 e4m3", 2 ** -9, 2 ** -6, 448],
];
const table = { shown: PAGE, key: "id", sign: 1 };

function trouble(tensor) {
  const found = [["NaN", tensor.nan_step], ["Inf", tensor.inf_step], ["replicas differ", tensor.odd_step]];
  const [first] = found.filter(([, step]) => !Number.isNaN(step)).sort((a, b) => a[1] - b[1]);
  return first ? { text: `${first[0]} at step ${first[1]}`, step: first[1] } : { text: "", step: Infinity };
}

const shapeText = (tensor) => (tensor.shape ? tensor.shape.join(" × ") || "scalar" : "varies");

function tableRow(tensor) {
  const cell = (className, ...children) => element("td", { className }, ...children);
  const level = (value) => (Number.isNaN(value) && !Number.isNaN(tensor.nan_step) ? "NaN" : figure(value));
  return element(
    "tr",
    { onclick: () => openTensor(tensor.id) },
    cell("name", element("button", { className: "link" }, tensor.label)),
    cell("", tensor.kind), cell("", shapeText(tensor)), cell("", tensor.dtype ?? ""),
    cell("number", level(tensor.first)), cell("number", level(tensor.last)), cell("number", figure(tensor.abs_max)),
    cell("bad", trouble(tensor).text),
  );
}

function drawTable() {
  const matches = matcher(byId("tensor-search").value);
  const kind = byId("tensor-kind").selectedIndex ? byId("tensor-kind").value : null;
  const keyOf = (tensor) => (table.key === "trouble" ? trouble(tensor).step : tensor[table.key]);
  const found = tensors
    .filter((tensor) => (kind === null || tensor.kind === kind) && matches(`${tensor.label} ${tensor.kind}`))
    .map((tensor) => [table.sign * keyOf(tensor), tensor])
    .sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || (a > b) - (a < b));
  byId("tensor-rows").replaceChildren(...found.slice(0, table.shown).map(([, tensor]) => tableRow(tensor)));
  byId("tensor-count").textContent = `${whole(Math.min(table.shown, found.length))} of ${counted(found.length, "tensor")}`;
  byId("tensor-more").hidden = found.length <= table.shown;
}

function drawHistory(tensor, step) {
  const grid = gridOf(data.layers, tensor.kind);
  const places = range(grid.first.length, (tensor.id - grid.start) * grid.first.length);
  const points = (key) => places
    .map((at, column) => [(grid.cells[`${key}_step`] ?? grid.cells.rms_step)[at], grid.cells[key][at], column])
    .filter(([, value]) => !Number.isNaN(value));
  const line = (name, found, colour) => {
    found.sort((a, b) => a[0] - b[0]);
    return { name, colour, steps: found.map((point) => point[0]), values: found.map((point) => point[1]) };
  };
  const lines = tensor.kind === "logged" && !tensor.shape?.length
    ? [line("mean over ranks", points("mean"), COLOUR.lines[0])]
    : [
      line("rms", [...points("rms"), ...(isThinned(grid) ? points("rms_low") : [])], COLOUR.lines[0]),
      line("abs_max", points("abs_max"), COLOUR.lines[1]),
    ];
  const broken = places.filter((at) => grid.cells.flags[at] & (FLAG.nan | FLAG.inf)).map((at) => grid.cells.bad_step[at]);
  if (lines[0].steps.length || broken.length) return drawLines(byId("history"), lines, { broken, step, logFrom: 3, height: 360 });
  const partial = "Each rank holds one term of a sum, so the whole tensor's statistics are not known.";
  return showInstead(byId("history"), tensor.layout === "partial" ? partial : "It had no values at any step.");
}

function histogramsOf(id) {
  const { hist_exp: exponents, hist_count: counts, ...columns } = data.histograms;
  const found = [];
  for (let i = 0, at = 0; i < columns.id.length; at += columns.length[i++]) {
    if (columns.id[i] !== id) continue;
    const own = Object.fromEntries(Object.entries(columns).map(([key, all]) => [key, all[i]]));
    found.push({ ...own, exponents: [...exponents.subarray(at, at + own.length)], counts: [...counts.subarray(at, at + own.length)] });
  }
  return found;
}

// What would be lost in one format. A bin that straddles a limit makes the share an upper bound.
function losses(histogram, least, greatest) {
  const share = (test) => histogram.counts.reduce((sum, n, i) => sum + (test(2 ** histogram.exponents[i]) ? n : 0), 0) / histogram.numel;
  const below = share((edge) => edge < least);
  const above = histogram.abs_max > greatest ? share((edge) => 2 * edge > greatest) : 0;
  const exact = above === share((edge) => edge > greatest);
  const parts = [below && `${percent(below)} below`, above && `${exact ? "" : "up to "}${percent(above)} above`];
  return parts.filter(Boolean).join(", ") || "all within";
}

function drawHistogram(tensor, histogram) {
  const { step, numel, exponents, counts } = histogram;
  const others = [["zero", histogram.n_zero], ["NaN", histogram.n_nan], ["Inf", histogram.n_inf]];
  const parts = others.filter(([, n]) => n).map(([what, n]) => `${whole(n)} ${what}`);
  byId("histogram-note").textContent = [`step ${step}: ${counted(numel, "element")}`, ...parts].join(", ");
  if (!counts.length) return showInstead(byId("histogram"), "No element is finite and other than zero at this step.");
  // Gradients are recorded without the loss scale, but fp16 held them with it.
  const scale = tensor.kind.endsWith("grad") && histogram.loss_scale > 0 ? histogram.loss_scale : 1;
  const formats = FORMATS.map(([name, ...limits], i) =>
    i === 0 && scale !== 1 ? [`${name} at loss scale ${scale}`, ...limits.map((limit) => limit / scale)] : [name, ...limits]);
  const bands = formats.flatMap(([, least, normal, greatest], i) =>
    [[least, normal, "#e6eaf0"], [normal, greatest, "#c9d2df"]].map(([from, to, fillcolor]) => ({
      type: "rect", x0: Math.log2(from), x1: Math.log2(to), yref: "paper", y0: 1 - 0.075 * i, y1: 0.935 - 0.075 * i,
      fillcolor, line: { width: 0 }, layer: "below",
    })));
  const limits = formats.flatMap(([, least, , greatest]) => [least, greatest]).map(Math.log2);
  const rules = limits.map((x, i) => ({
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 0.935 - 0.075 * (i >> 1), line: { color: "#aab4c3", width: 1, dash: "dot" }, layer: "below",
  }));
  const [low, high] = extent([...limits, ...exponents]);
  const decades = range(700, -350).filter((decade) => decade % Math.ceil((high - low) / 24) === 0);
  const bars = {
    type: "bar", x: exponents.map((exponent) => exponent + 0.5), y: counts, width: 0.9, marker: { color: COLOUR.lines[0] },
    hoverinfo: "text", hovertext: exponents.map((e, i) => `${figure(2 ** e)} to ${figure(2 ** (e + 1))}: ${counted(counts[i], "element")}`),
  };
  byId("histogram").replaceChildren();
  return draw(byId("histogram"), [bars], {
    height: 360, shapes: [...bands, ...rules],
    annotations: formats.map(([name, least, , greatest], i) => ({
      text: `<b>${name}</b>: ${losses(histogram, least, greatest)}`, showarrow: false, font: { size: 11, color: COLOUR.ink },
      x: Math.log2(greatest), xanchor: "right", yref: "paper", y: 0.9675 - 0.075 * i, yanchor: "middle",
    })),
    xaxis: {
      title: { text: "magnitude", standoff: 6 }, range: [low - 1, high + 2], showgrid: false, ticks: "outside",
      tickvals: decades.map((decade) => decade * Math.log2(10)), ticktext: decades.map((decade) => (decade ? `1e${decade}` : "1")),
    },
    yaxis: { type: "log", dtick: 1, domain: [0, 0.75], range: [-0.3, Math.log10(extent(counts)[1]) + 0.2], title: { text: "elements" } },
  });
}

function openTensor(id, step = null) {
  const tensor = tensors[id];
  const histograms = histogramsOf(id);
  const slider = byId("histogram-step");
  byId("tip").hidden = true;
  byId("tensor-name").textContent = tensor.label;
  byId("tensor-facts").textContent = [
    tensor.kind, shapeText(tensor), tensor.dtype, tensor.layout === "local" && "pooled over ranks and calls", trouble(tensor).text,
  ].filter(Boolean).join(" · ");
  if (!byId("tensor").open) byId("tensor").showModal();
  drawHistory(tensor, step);
  slider.hidden = histograms.length < 2;
  if (!histograms.length) {
    byId("histogram-note").textContent = "";
    return showInstead(byId("histogram"), "No histogram was recorded.");
  }
  const gaps = histograms.map((each) => (step !== null ? Math.abs(each.step - step) : each.length ? -each.step : 1));
  slider.max = histograms.length - 1;
  slider.value = gaps.indexOf(extent(gaps)[0]);
  slider.oninput = () => drawHistogram(tensor, histograms[slider.value]);
  return slider.oninput();
}

function setUpTable() {
  fillSelect(byId("tensor-kind"), ["every kind", ...data.layers.map((grid) => grid.kind)]);
  const redraw = (changes) => {
    Object.assign(table, changes);
    drawTable();
  };
  byId("tensors").querySelector(".controls").addEventListener("input", () => redraw({ shown: PAGE }));
  byId("tensor-more").onclick = () => redraw({ shown: 4 * table.shown });
  for (const button of document.querySelectorAll("[data-sort]")) {
    const { sort: key, sign } = button.dataset;
    button.onclick = () => redraw({ key, sign: key === table.key ? -table.sign : Number(sign) });
  }
  byId("tensor").addEventListener("click", (event) => event.target === byId("tensor") && byId("tensor").close());
  drawTable();
}
