// Reading a heatmap's cells: the tip that describes one, and the keys that move among them.

function showTip(lines, event) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  tip.hidden = false;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

const hideTip = () => (byId("tip").hidden = true);

// Where each heatmap's cursor is. It holds a step, since a zoom changes the columns.
const cursors = new Map();

// Lets the keyboard work a heatmap of `nRows` rows by the columns of `grid`. The cursor starts on
// the row and step of `start`. `describe` and `open` take a row and a column.
function followKeys(node, { grid, nRows, start, describe, open }) {
  const nColumns = grid.first.length;
  const position = () => {
    const { row, step } = cursors.get(node) ?? start;
    return [clamp(row, 0, nRows - 1), Math.max(0, grid.first.findLastIndex((first) => first <= step))];
  };
  const frame = element("div", { className: "cursor" });
  const show = () => {
    if (!node.matches(":focus-visible")) return;
    const [row, column] = position();
    const [outer, plot] = [node, node.querySelector(".nsewdrag")].map((each) => each.getBoundingClientRect());
    const [width, height] = [plot.width / nColumns, plot.height / nRows];
    const box = { left: plot.left - outer.left + column * width, top: plot.top - outer.top + row * height, width, height };
    for (const [side, pixels] of Object.entries(box)) frame.style[side] = `${pixels}px`;
    node.append(frame);
    frame.scrollIntoView({ block: "nearest" });
    const { right, bottom } = frame.getBoundingClientRect();
    showTip(describe(row, column), { clientX: right, clientY: bottom });
  };
  const move = (row, column) => {
    cursors.set(node, { row: clamp(row, 0, nRows - 1), step: grid.first[clamp(column, 0, nColumns - 1)] });
    show();
  };
  const zoom = (steps) => {
    move(...position());
    go(steps, { section: sectionOf(node), gesture: "keys" });
  };
  node.onkeydown = (event) => {
    const [row, column] = position();
    const span = grid.last.at(-1) - grid.first[0] + 1;
    const around = (reach) => rangeOf(grid.first[column] - reach, grid.last[column] + reach);
    const closer = () => zoom(around(Math.floor(span / 4)));
    const [from, to] = stepRange();
    const action = {
      ArrowLeft: () => move(row, column - 1), ArrowRight: () => move(row, column + 1),
      ArrowUp: () => move(row - 1, column), ArrowDown: () => move(row + 1, column),
      Home: () => move(row, 0), End: () => move(row, nColumns - 1),
      Enter: () => open(row, column), Escape: hideTip,
      "+": closer, "=": closer, 0: () => zoom(EVERY_STEP),
      "-": () => zoom(rangeOf(from - Math.ceil(span / 2), to + Math.ceil(span / 2))),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  node.tabIndex = 0;
  node.onfocus = show;
  node.onblur = () => {
    frame.remove();
    hideTip();
  };
  return show;
}
