// Line charts, and the look that all charts share.

// The lines are from Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOUR = {
  lines: ["#0072b2", "#e69f00", "#56b4e9", "#cc79a7"], other: "#3d4451",
  nan: "#d55e00", later: "#fde0b8", inf: "#e8c000", differs: "#8f2045", zero: "#8b929c",
  ink: "#1c2330", faint: "#5d6675", grid: "#e8ebf0",
};

// Plotly reads tags and entities in any text that it is given.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function draw(node, traces, layout) {
  const axis = { gridcolor: COLOUR.grid, zeroline: false, exponentformat: "e", automargin: true };
  return Plotly.newPlot(
    node,
    traces,
    {
      height: 260,
      margin: { l: 52, r: 14, t: 26, b: 40 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: COLOUR.faint },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hoverlabel: { namelength: -1 },
      ...layout,
      xaxis: { ...axis, title: { text: "step", standoff: 6 }, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    },
    // The buttons are listed so that none appears which leads to another site.
    { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] },
  );
}

function showInstead(node, message) {
  Plotly.purge(node);
  node.replaceChildren(element("p", { className: "empty" }, message));
}

// Positive values get a log axis once they span more than this factor.
function valueAxis(values, factor) {
  const [low, high] = extent(values.filter((value) => value !== 0));
  if (!(low > 0 && high > factor * low)) return { type: "linear" };
  return { type: "log", tickformat: ".4~g", dtick: high > 30 * low ? Math.ceil(Math.log10(high / low) / 6) : "D2" };
}

function stepRule(step, text, colour, xanchor) {
  return {
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
    line: { color: colour, width: 1, dash: "dot" },
    label: { text: ` ${text} `, textposition: "start", textangle: 0, xanchor, yanchor: "bottom", font: { color: colour, size: 11 } },
  };
}

// `lines` have a name, steps, values, a colour and maybe a dash. What an axis cannot show, NaN
// and Inf, or zero on a log scale, is marked along its edge.
function drawLines(node, lines, { broken = [], step = null, logFrom = 1, height = 260 } = {}) {
  const yaxis = valueAxis(lines.flatMap((line) => [...line.values]), logFrom);
  const drawable = (value) => Number.isFinite(value) && (yaxis.type !== "log" || value > 0);
  const traces = lines.map((line) => ({
    name: plain(line.name), x: [...line.steps], y: Array.from(line.values, (v) => (drawable(v) ? v : null)),
    mode: "lines+markers", marker: { size: line.steps.length > 100 ? 2.5 : 4 },
    line: { color: line.colour, width: line.width ?? 1.5, dash: line.dash },
    hovertemplate: `step %{x:d}: %{y:.${line.digits ?? 3}g}`,
  }));
  const zeros = lines.flatMap((line) => [...line.steps].filter((_, i) => line.values[i] === 0));
  for (const [name, steps, y, symbol, color] of [
    ["NaN or Inf", broken, 0.96, "x", COLOUR.nan],
    ["zero", yaxis.type === "log" ? zeros : [], 0.03, "circle-open", COLOUR.zero],
  ]) {
    if (!steps.length) continue;
    traces.push({
      name, x: steps, y: steps.map(() => y), yaxis: "y2", mode: "markers",
      marker: { symbol, color, size: 7 }, hovertemplate: "step %{x:d}",
    });
  }
  const [first, last] = extent([...lines.flatMap((line) => [...line.steps]), ...broken]);
  const rule = (at, text, colour) => stepRule(at, text, colour, at - first < 0.9 * (last - first) ? "left" : "right");
  const shapes = data.restarts.map((each) => rule(each.step, `attempt ${each.attempt}`, COLOUR.zero));
  if (step !== null) shapes.push(rule(step, `step ${step}`, COLOUR.ink));
  node.replaceChildren();
  return draw(node, traces, {
    height, yaxis, shapes, showlegend: true,
    xaxis: { tickformat: "d", dtick: last - first < 8 ? 1 : undefined },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  });
}

const NORMS = {
  grad: { name: "at the optimizer step", colour: COLOUR.lines[0] },
  unclipped_grad: { name: "before clipping", colour: "#9ccdee", width: 4 },
};

// Whether a curve is the norm before clipping, in a run that clipped nothing.
const isUnclipped = (curve, [first]) =>
  curve.curve === "unclipped_grad" && curve !== first && String(curve.values) === String(first.values);

function drawCurves(step = null) {
  const absent = {
    loss: 'No loss was logged. Capture with log_backward=true, or call probe.log("loss", loss).',
    norm: "No gradients were captured. Add the grads probe.",
  };
  for (const key of ["loss", "norm"]) {
    const sides = [[data.curves[key], ""], [data.against?.curves[key] ?? [], ` (${data.against?.name})`]];
    const lines = sides.flatMap(([curves, suffix]) =>
      curves.filter((curve) => !isUnclipped(curve, curves)).map((curve, i) => {
        const { name = curve.curve, ...look } = key === "norm" ? NORMS[curve.curve] : { colour: COLOUR.lines[i] };
        const theirs = suffix && { colour: [COLOUR.other, COLOUR.zero][i % 2], dash: "dot", width: 1.5 };
        return { ...curve, ...look, ...theirs, digits: 6, name: name + (curve.caveat && `, ${curve.caveat}`) + suffix };
      }),
    );
    // At steps that are not clipped the two norms coincide, so the wide line goes underneath.
    lines.sort((a, b) => (b.width ?? 1.5) - (a.width ?? 1.5));
    const broken = lines.flatMap((line) => [...line.steps].filter((_, i) => !Number.isFinite(line.values[i])));
    if (lines.length) drawLines(byId(key), lines, { broken, step, logFrom: key === "loss" ? 10 : 3 });
    else showInstead(byId(key), absent[key]);
  }
}
