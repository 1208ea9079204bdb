// A tensor's histogram at one step, under the ranges of the narrow number formats.

// Each format's least subnormal, least normal and greatest value.
const FORMATS = [
  ["fp16", 2 ** -24, 2 ** -14, 65504],
  ["fp8 e5m2", 2 ** -16, 2 ** -14, 57344],
  ["fp8 e4m3", 2 ** -9, 2 ** -6, 448],
];

function histogramsOf(id) {
  const { hist_exp: exponents, hist_count: counts, ...columns } = shown().histograms;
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
  const decades = range(700, -350).filter((decade) => decade % Math.ceil((high - low) / clamp(byId("histogram").clientWidth / 22, 10, 24)) === 0);
  // In a narrow chart, a label is longer than its band.
  const isNarrow = byId("histogram").clientWidth < 420;
  const bars = {
    type: "bar", x: exponents.map((exponent) => exponent + 0.5), y: counts, width: 0.9, marker: { color: COLOUR.lines[0] },
    hoverinfo: "text", hovertext: exponents.map((e, i) => `${figure(2 ** e)} to ${figure(2 ** (e + 1))}: ${counted(counts[i], "element")}`),
  };
  return draw(byId("histogram"), `histogram ${tensor.key} step ${step}`, [bars], {
    height: 360, shapes: [...bands, ...rules],
    annotations: formats.map(([name, least, , greatest], i) => ({
      text: `<b>${name}</b>: ${losses(histogram, least, greatest)}`, showarrow: false, font: { size: 11, color: COLOUR.ink },
      x: isNarrow ? high + 2 : Math.log2(greatest), xanchor: "right", yref: "paper", y: 0.9675 - 0.075 * i, yanchor: "middle",
    })),
    xaxis: {
      title: { text: "magnitude", standoff: 6 }, range: [low - 1, high + 2], fixedrange: true, showgrid: false, ticks: "outside",
      tickvals: decades.map((decade) => decade * Math.log2(10)), ticktext: decades.map((decade) => (decade ? `1e${decade}` : "1")),
    },
    yaxis: { type: "log", dtick: 1, domain: [0, 0.75], range: [-0.3, Math.log10(extent(counts)[1]) + 0.2], title: { text: "elements" } },
  });
}
