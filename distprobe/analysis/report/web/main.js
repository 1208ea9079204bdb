// Says which keys of the view each part of the page is drawn from, and draws the page.

function drawHeader() {
  byId("every-step").disabled = !isZoomed();
  if (data.earlier.length) byId("attempt").value = shown().attempt ?? "";
}

const STEPS = ["from", "to"];
const keysIn = (section) => [...controls].filter((control) => byId(section).contains(control)).map((control) => control.id);

paintOn([...STEPS, "attempt"], drawHeader);
for (const key of Object.keys(CURVES)) paintOn([...STEPS, "finding"], () => drawCurves(key));
if (data.against?.grids) paintOn([...STEPS, ...keysIn("parting")], drawParting);
paintOn([...STEPS, "attempt", "finding", ...keysIn("layers")], drawLayers);
paintOn([...STEPS, "attempt", ...keysIn("updates")], drawUpdates);
paintOn([...STEPS, "attempt", "finding", ...keysIn("ranks")], drawRanks);
if (byId("kept")) paintOn([...STEPS, "attempt", "finding"], drawKept);
if (byId("samples")) paintOn([...STEPS, "attempt", "finding", ...keysIn("samples")], drawSamples);
if (byId("operators")) paintOn([...STEPS, "attempt"], drawOperators);
if (byId("timing")) {
  paintOn([...STEPS, "attempt", "finding", ...keysIn("timing")], drawTimes);
  paintOn([...STEPS, "attempt"], drawPhases);
}
for (const memory of ["host", "device"]) {
  if (byId(`${memory}-memory`)) paintOn([...STEPS, "attempt", "finding"], () => drawMemory(memory));
}
paintOn(["attempt", "sort", "rows", ...keysIn("tensors")], drawTable);
paintOn([...STEPS, "attempt", "tensor", "step"], drawTensor);

setUpFindings();
setUpTensor();
await setUpView();
