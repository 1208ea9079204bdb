// Line charts by step.

// Positive values get a log axis once they span more than this factor.
function valueAxis(values, factor) {
  const [low, high] = extent(values.filter((value) => value !== 0));
  if (!(low > 0 && high > factor * low)) return { type: "linear" };
  return { type: "log", tickformat: ".4~g", dtick: high > 30 * low ? Math.ceil(Math.log10(high / low) / 6) : "D2" };
}

// `textposition` is "start" for a label at the foot of the rule, and "end" for one at its top.
function stepRule(step, text, colour, textposition, xanchor) {
  return {
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
    line: { color: colour, width: 1, dash: "dot" },
    label: { text: ` ${text} `, textposition, textangle: 0, xanchor, yanchor: textposition === "start" ? "bottom" : "top", font: { color: colour, size: 11 } },
  };
}

// The line's points in the range. Nothing is known between two bursts, so an empty point parts them.
function withinRange({ steps, values, bursts, ...look }) {
  const kept = range(steps.length).filter((i) => inRange(steps[i]));
  const places = kept.flatMap((i) => (i > kept[0] && bursts[i] !== bursts[i - 1] ? [-1, i] : [i]));
  return { ...look, steps: places.map((i) => steps[i] ?? null), values: places.map((i) => values[i] ?? null) };
}

// Lines have a name, steps, values, bursts, a colour and maybe a dash. What an axis cannot show, NaN and
// Inf, or zero on a log scale, is marked along its edge.
// `step` is marked, and `choose` gets a clicked step.
function drawLines(node, name, everyLine, { broken = [], step = null, logFrom = 1, height = 260, choose } = {}) {
  const lines = everyLine.map(withinRange);
  const [first, last] = extent([...lines.flatMap((line) => line.steps), ...broken.filter(inRange)]);
  if (first > last) return showInstead(node, NOTHING_IN_RANGE);
  const yaxis = valueAxis(lines.flatMap((line) => line.values), logFrom);
  const drawable = (value) => Number.isFinite(value) && (yaxis.type !== "log" || value > 0);
  const traces = lines.map((line) => ({
    name: plain(shortened(line.name, Math.floor(node.clientWidth / 9))), x: line.steps, y: line.values.map((v) => (drawable(v) ? v : null)),
    mode: "lines+markers", marker: { size: line.steps.length > 100 ? 2.5 : 4 },
    line: { color: line.colour, width: line.width ?? 1.5, dash: line.dash },
    hovertemplate: `%{y:.${line.digits ?? 3}g}`,
  }));
  const zeros = lines.flatMap((line) => line.steps.filter((_, i) => line.values[i] === 0));
  for (const [name, steps, y, symbol, color] of [
    ["NaN or Inf", broken.filter(inRange), 0.96, "x", COLOUR.nan],
    ["zero", yaxis.type === "log" ? zeros : [], 0.03, "circle-open", COLOUR.zero],
  ]) {
    if (!steps.length) continue;
    traces.push({ name, x: steps, y: steps.map(() => y), yaxis: "y2", mode: "markers", marker: { symbol, color, size: 7 }, hoverinfo: "x+name" });
  }
  const [from, to] = stepRange();
  const [left, right] = [Number.isFinite(from) ? from : Math.min(first, data.steps.first), Number.isFinite(to) ? to : Math.max(last, data.steps.last)];
  const rules = data.restarts.map((each) => [each.step, `attempt ${each.attempt}`, COLOUR.zero, "end"]);
  if (step !== null) rules.push([step, `step ${step}`, COLOUR.ink, "start"]);
  const pad = Math.max(0.3, (right - left) / 50);
  // Whether a label fits to the right of a rule.
  const hasRoom = (at) => (right + pad - at) * (node.clientWidth - 60) > 55 * (right - left + 2 * pad);
  const drawn = draw(node, name, traces, {
    // In a narrow chart, each entry of the legend takes a line.
    height: height + (node.clientWidth < 480 ? 19 * (traces.length - 1) : 0),
    yaxis, showlegend: true, hovermode: "x", hoverdistance: -1,
    shapes: rules.filter(([at]) => inRange(at)).map((rule) => stepRule(...rule, hasRoom(rule[0]) ? "left" : "right")),
    xaxis: { tickformat: "d", dtick: right - left < 8 ? 1 : undefined, range: [left - pad, right + pad] },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  });
  listen(node, (low, high) => [Math.round(low), Math.round(high)], (point) => choose?.(point.x));
  return drawn;
}

const NORMS = {
  grad: { name: "at the optimizer step", colour: COLOUR.lines[0] },
  unclipped_grad: { name: "before clipping", colour: "#9ccdee", width: 4 },
};

// Whether a curve is the norm before clipping, in a run that clipped nothing.
const isUnclipped = (curve, [first]) =>
  curve.curve === "unclipped_grad" && curve !== first && String(curve.values) === String(first.values);

const CURVES = {
  loss: { name: "loss", logFrom: 10, absent: 'No loss was logged. Capture with log_backward=true, or call probe.log("loss", loss).' },
  norm: { name: "gradient norm", logFrom: 3, absent: "No gradients were captured. Add the grads probe." },
};

function curveLines(key, curves, whose, restyle = () => ({})) {
  return curves.filter((curve) => !isUnclipped(curve, curves)).map((curve, i) => {
    const { name = curve.curve, ...look } = key === "norm" ? NORMS[curve.curve] : { colour: COLOUR.lines[i] };
    return { ...curve, ...look, ...restyle(i), digits: 6, name: name + (curve.caveat && `, ${curve.caveat}`) + (whose && ` (${whose})`) };
  });
}

function drawCurves(key) {
  const { name, logFrom, absent } = CURVES[key];
  const lines = [
    ...data.earlier.flatMap((own) => curveLines(key, own.curves[key], `attempt ${own.attempt}`, () => ({ colour: COLOUR.earlier, width: 2 }))),
    ...curveLines(key, data.curves[key], ""),
    ...curveLines(key, data.against?.curves[key] ?? [], data.against?.name, (i) => ({ colour: [COLOUR.other, COLOUR.zero][i % 2], dash: "dot", width: 1.5 })),
  ];
  if (!lines.length) return showInstead(byId(key), absent);
  // At steps that are not clipped the two norms coincide, so the wide line goes underneath.
  lines.sort((a, b) => (b.width ?? 1.5) - (a.width ?? 1.5));
  const broken = lines.flatMap((line) => [...line.steps].filter((_, i) => !Number.isFinite(line.values[i])));
  return drawLines(byId(key), name, lines, { broken, step: findings[view.finding]?.step ?? null, logFrom });
}
