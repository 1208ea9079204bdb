// Which steps have which kinds of row, in a run that keeps only its pulse on most of them.

function keptRows(grid, nRanks) {
  const n = grid.first.length;
  return grid.kinds.map((kind, row) => {
    const cells = range(n, row * n).map((at) => {
      const cell = Object.fromEntries(Object.entries(grid.cells).map(([key, all]) => [key, all[at]]));
      return cell.n_steps ? { ...cell, kind, level: cell.fewest / nRanks } : null;
    });
    return { key: kind, label: kind, cells, nSteps: total(cells.map((cell) => cell?.n_steps ?? 0)) };
  }).sort((a, b) => b.nSteps - a.nSteps);
}

function drawKept() {
  const [section, { kept: grid, ranks }] = [byId("kept"), shown()];
  if (!grid) return showNoHeatmap(section, "This attempt has no pulse.");
  const between = (low, high) => (low === high ? low : `${low}–${high}`);
  return drawHeatmap(section, {
    name: "steps kept", grid, rows: keptRows(grid, ranks.length), title: "of the ranks",
    scale: { ...SHARE_SCALE, colours: colourScale(SCALE.slice(1, -1)) }, pooling: "whatever was written at any", notes: [attemptNote()],
    mark: markedFinding() && { step: markedFinding().step },
    describe: (cell, column) => [
      cell.kind,
      stepsOf(grid, column),
      grid.first[column] !== grid.last[column] && `kept at ${counted(cell.n_steps, "step")}: ${between(cell.first_kept, cell.last_kept)}`,
      `on ${between(cell.fewest, cell.most)} of ${counted(ranks.length, "rank")}`,
    ],
    target: () => null,
  });
}
