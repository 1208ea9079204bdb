// Leads from each finding to its pictures.

// By their numbers on the page, each with the pictures of the attempt that it is in.
const findings = [];
for (const own of attempts) {
  for (const [number, finding] of Object.entries(own.findings)) findings[number] = { ...finding, own };
}

// The finding that the view marks, if it is in the attempt that is shown.
const markedFinding = () => (findings[view.finding]?.own === shown() ? findings[view.finding] : null);

// A finding may name a module where the rows are of its parameters.
function tensorsOf({ kind, name, slot, first_rank, own: { tensors } }) {
  const named = tensors.filter((t) => t.kind === kind && t.name === name);
  const exact = named.filter((t) => t.slot === slot && t.first_rank === first_rank);
  const below = tensors.filter((t) => t.kind === kind && t.name.startsWith(`${name}.`));
  return [exact, named, below].find((found) => found.length) ?? [];
}

// A rank that stopped is seen only in a kind of which the other ranks wrote later rows.
const furthestKind = (grids) => [...grids].sort((a, b) => b.last.at(-1) - a.last.at(-1))[0]?.kind;

// Operators are captured on few steps and ranks, so the heatmaps show the modules' results in their place.
const mappedKind = ({ kind, slot }) => (kind !== "operator" ? kind : slot.startsWith("grad.") ? "activation_grad" : "activation");

// What each picture's controls must be to show a finding.
const SETTINGS = {
  layers: (finding) => ({
    "layer-kind": mappedKind(finding), "layer-statistic": finding.statistic, "layer-search": "", "layer-relative": finding.relative ? "1" : "",
  }),
  ranks: (finding) => ({ "rank-kind": (finding.rule === "missing_rank" ? furthestKind(finding.own.rank_grids) : mappedKind(finding)) ?? "" }),
  samples: (finding) => ({ "sample-loss": oddestLoss(finding) }),
  tensor: (finding) => ({ tensor: tensorsOf(finding)[0].key, step: finding.step ?? "" }),
};

function turnTo(number, pictures) {
  const finding = findings[number];
  const steps = finding.step === null || inRange(finding.step) ? {} : EVERY_STEP;
  return Object.assign({ finding: String(number), attempt: String(finding.own.attempt ?? ""), ...steps }, ...pictures.map((picture) => SETTINGS[picture]?.(finding)));
}

function setUpFindings() {
  for (const link of document.querySelectorAll("[data-finding]")) {
    const { finding: number, picture } = link.dataset;
    // A tensor opens over the findings. The other pictures have sections of their own.
    lead(link, () => turnTo(number, [picture]), picture === "tensor" ? "findings" : picture);
  }
  // The heatmaps open on the root cause.
  const [cause] = findings;
  if (!cause) return;
  const suits = { layers: cause.kind && cause.kind !== "logged", ranks: cause.ranks.length, samples: cause.pictures.includes("samples") };
  Object.assign(opening, turnTo(0, Object.keys(suits).filter((picture) => suits[picture])));
}
