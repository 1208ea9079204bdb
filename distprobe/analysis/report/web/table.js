// The table of tensors, to search and sort.

const PAGE = 25;

function trouble(tensor) {
  const found = [["NaN", tensor.nan_step], ["Inf", tensor.inf_step], ["replicas differ", tensor.odd_step]];
  const [first] = found.filter(([, step]) => !Number.isNaN(step)).sort((a, b) => a[1] - b[1]);
  return first ? { text: `${first[0]} at step ${first[1]}`, step: first[1] } : { text: "", step: Infinity };
}

const shapeText = (tensor) => (tensor.shape ? tensor.shape.join(" × ") || "scalar" : "varies");

function tableRow(tensor) {
  const cell = (className, ...children) => element("td", { className }, ...children);
  const level = (value) => (Number.isNaN(value) && !Number.isNaN(tensor.nan_step) ? "NaN" : figure(value));
  // A tensor that is not captured on every step may look sound only because its rows end early.
  const when = tensor.last_step < data.steps.last ? [element("div", { className: "note" }, `step ${tensor.last_step}`)] : [];
  return element(
    "tr",
    { onclick: () => go({ tensor: tensor.key, step: "" }, { section: "tensors" }) },
    cell("name", element("button", { className: "link" }, tensor.label)),
    cell("", tensor.kind), cell("minor", shapeText(tensor)), cell("minor", tensor.dtype ?? ""),
    cell("number", level(tensor.first)), cell("number", level(tensor.last), ...when), cell("number", figure(tensor.abs_max)),
    cell("bad", trouble(tensor).text),
  );
}

// Marks the column that the view sorts by, and returns its key and sign. A leading "-" is descending.
function showSort() {
  const buttons = [...document.querySelectorAll("[data-sort]")];
  const keyOf = (sort) => sort?.replace(/^-/, "");
  const sort = buttons.some((button) => keyOf(button.dataset.sort) === keyOf(view.sort)) ? view.sort : "id";
  const [key, sign] = [keyOf(sort), sort.startsWith("-") ? -1 : 1];
  for (const button of buttons) {
    const isSorted = keyOf(button.dataset.sort) === key;
    button.parentElement.setAttribute("aria-sort", isSorted ? (sign < 0 ? "descending" : "ascending") : "none");
    button.onclick = () => go({ sort: isSorted ? (sign < 0 ? key : `-${key}`) : button.dataset.sort }, { section: "tensors" });
  }
  return [key, sign];
}

function drawTable() {
  const matches = matcher(view["tensor-search"] ?? "");
  const kind = chosen("tensor-kind", ["every kind", ...kindsOf(shown().layers)]);
  const [key, sign] = showSort();
  const most = Number(view.rows) > 0 ? Number(view.rows) : PAGE;
  const found = shown().tensors
    .filter((tensor) => [tensor.kind, "every kind"].includes(kind) && matches(`${tensor.label} ${tensor.kind}`))
    .map((tensor) => [sign * (key === "trouble" ? trouble(tensor).step : tensor[key]), tensor])
    .sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || (a > b) - (a < b));
  byId("tensor-rows").replaceChildren(...found.slice(0, most).map(([, tensor]) => tableRow(tensor)));
  byId("tensor-count").textContent = `${whole(Math.min(most, found.length))} of ${counted(found.length, "tensor")}`;
  byId("tensor-more").hidden = found.length <= most;
  byId("tensor-more").onclick = () => go({ rows: 4 * most }, { section: "tensors" });
}
