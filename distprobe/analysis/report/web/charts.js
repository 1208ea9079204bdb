// The look and the gestures that all charts share.

// The lines are from Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOUR = {
  lines: ["#0072b2", "#e69f00", "#56b4e9", "#cc79a7"], other: "#3d4451", earlier: "#c2b59b",
  nan: "#d55e00", later: "#fde0b8", inf: "#e8c000", differs: "#8f2045", zero: "#8b929c",
  ink: "#1c2330", faint: "#5d6675", grid: "#e8ebf0",
};

// Plotly reads tags and entities in any text that it is given.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// In milliseconds. A click waits this long, in case it is the first half of a double click.
const DOUBLE_CLICK = 350;

// `name` is for the file that the chart's download button saves.
function draw(node, name, traces, layout) {
  const axis = { gridcolor: COLOUR.grid, zeroline: false, exponentformat: "e", automargin: true };
  const filename = `${data.name} ${name}`.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^[-.]+|[-.]+$/g, "");
  node.replaceChildren();
  return Plotly.newPlot(
    node,
    traces,
    {
      height: 260,
      margin: { l: 44, r: 14, t: 26, b: 40 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: COLOUR.faint },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hoverlabel: { namelength: -1 },
      ...layout,
      xaxis: { ...axis, title: { text: "step", standoff: 6 }, ...layout.xaxis },
      yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
    },
    {
      // The buttons are listed so that none appears which leads to another site.
      displaylogo: false, modeBarButtons: [["toImage"]], toImageButtonOptions: { filename },
      showTips: false, doubleClick: false, doubleClickDelay: DOUBLE_CLICK, showAxisDragHandles: false,
    },
  );
}

// A drag sets the range of every chart, and a double click clears it. `stepsBetween` turns two places
// on the x axis into steps, and `choose` gets the point that was clicked.
function listen(node, stepsBetween, choose) {
  let pending;
  // Plotly is still at work on the chart when it reports a gesture, so the redraw waits.
  const later = (action, delay = 0) => {
    clearTimeout(pending);
    pending = setTimeout(action, delay);
  };
  const zoom = (steps) => later(() => {
    // Plotly has moved the axis even if the range of steps is the same.
    for (const painter of painters) painter.painted = null;
    go(steps, { section: sectionOf(node) });
  });
  node.on("plotly_relayout", ({ "xaxis.range[0]": left, "xaxis.range[1]": right }) => {
    if (left !== undefined) zoom(rangeOf(...stepsBetween(left, right)));
  });
  node.on("plotly_doubleclick", () => zoom(EVERY_STEP));
  node.on("plotly_click", ({ points, event }) => event.detail < 2 && later(() => choose?.(points[0]), DOUBLE_CLICK));
  node.onpointerdown = () => clearTimeout(pending);
}

function showInstead(node, message) {
  Plotly.purge(node);
  node.removeAttribute("tabindex");
  node.replaceChildren(element("p", { className: "empty" }, message));
}

const NOTHING_IN_RANGE = "Nothing was captured in this range of steps.";

// A name in `most` letters. What comes before its layer's number goes first, and then its middle.
function shortened(name, most) {
  const cut = name.length > most ? Math.min(name.length - most + 1, name.search(/\.\d+\./) + 1) : 0;
  const text = cut ? `…${name.slice(cut)}` : name;
  return text.length > most ? `${text.slice(0, (most - 1) >> 1)}…${text.slice(-(most >> 1))}` : text;
}
