// Draws the page, and leads from each finding to its pictures.

// A finding may name a module where the rows are of its parameters.
function tensorsOf({ kind, name, slot, first_rank }) {
  const named = tensors.filter((t) => t.kind === kind && t.name === name);
  const exact = named.filter((t) => t.slot === slot && t.first_rank === first_rank);
  const below = tensors.filter((t) => t.kind === kind && t.name.startsWith(`${name}.`));
  return ([exact, named, below].find((found) => found.length) ?? []).map((t) => t.id);
}

function choose(id, value) {
  if ([...byId(id).options].some((option) => option.value === value)) byId(id).value = value;
}

const PICTURES = {
  curves: (finding) => drawCurves(finding.step),
  layers: (finding) => {
    choose("layer-kind", finding.kind);
    choose("layer-statistic", finding.statistic);
    byId("layer-search").value = "";
    byId("layer-relative").checked = finding.relative;
    return drawLayers({ keys: tensorsOf(finding), step: finding.step });
  },
  ranks: (finding) => {
    choose("rank-kind", finding.kind);
    return drawRanks({ keys: finding.ranks, step: finding.step });
  },
  tensor: (finding) => tensorsOf(finding).slice(0, 1).forEach((id) => openTensor(id, finding.step)),
};

for (const link of document.querySelectorAll("[data-finding]")) {
  link.addEventListener("click", (event) => {
    // The dialog opens over the findings. Other links go on to scroll to their section.
    if (link.dataset.picture === "tensor") event.preventDefault();
    PICTURES[link.dataset.picture]?.(data.findings[link.dataset.finding]);
  });
}

setUpMaps();
setUpTable();
// The heatmaps start on the root cause.
const [cause] = data.findings;
await Promise.all([
  drawCurves(cause?.step),
  cause?.kind && cause.kind !== "logged" ? PICTURES.layers(cause) : drawLayers(),
  cause?.ranks.length ? PICTURES.ranks(cause) : drawRanks(),
  data.against?.grids && setUpParting(),
]);
document.body.dataset.ready = "true";
