// The view is every choice that shapes the pictures. It lives in the address, as
// #section?key=value&key=value, and each picture is drawn from it alone.

// Values are strings. A control's key is its id, and a ticked box is "1".
let view = {};
// The view that the page opens with. The address holds only what differs from it.
const opening = {};
// The section that the address leads to.
let place = "";
const painters = [];
const controls = document.querySelectorAll(".controls :is(input, select)");

// Has `paint` called whenever the value of one of `keys`, or the window's width, has changed.
const paintOn = (keys, paint) => painters.push({ keys, paint, painted: null });

async function render() {
  delete document.body.dataset.ready;
  for (const control of controls) {
    const value = view[control.id] ?? "";
    if (control.type === "checkbox") control.checked = value === "1";
    else if (control.type === "number") control.value = stepIn(value) ?? "";
    else if (control.tagName === "INPUT" && control.value !== value) control.value = value;
  }
  await Promise.all(painters.map((painter) => {
    const state = JSON.stringify([innerWidth, ...painter.keys.map((key) => view[key] ?? "")]);
    if (state === painter.painted) return null;
    painter.painted = state;
    return painter.paint();
  }));
  for (const [link, [changes, section]] of links) link.href = addressOf(changes(), section);
  document.body.dataset.ready = "true";
}

function addressOf(changes, section) {
  const changed = Object.entries({ ...view, ...changes }).filter(([key, value]) => String(value) !== (opening[key] ?? ""));
  return `#${section}${changed.length ? `?${new URLSearchParams(changed)}` : ""}`;
}

function readAddress() {
  const [, section, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  place = byId(section)?.matches("section") ? section : "";
  view = { ...opening, ...Object.fromEntries(new URLSearchParams(query)) };
}

// Changes the view. Changes in a row that name the same `gesture`, such as typing, are one step Back.
function go(changes, { section = place, gesture = null } = {}) {
  const address = addressOf(changes, section);
  if (address !== (location.hash || "#")) {
    history[gesture && gesture === history.state?.gesture ? "replaceState" : "pushState"]({ gesture }, "", address);
  }
  readAddress();
  return render();
}

const sectionOf = (node) => node.closest("section")?.id ?? place;

function land() {
  byId(place)?.scrollIntoView();
  if (!byId("tensor").open) byId(place)?.focus({ preventScroll: true });
}

// Each link, with a function for what it changes in the view, and the section that it leads to.
const links = new Map();

function lead(link, changes, section) {
  links.set(link, [changes, section]);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes(), { section });
    if (!view.tensor) land();
  };
}

// Fills a select, and returns the view's value for it, or the first of `liked` that is offered.
function chosen(id, values, liked = []) {
  const value = [view[id], ...liked, values[0]].find((each) => values.includes(each));
  const select = byId(id);
  if (String([...select.options].map((option) => option.value)) !== String(values)) {
    select.replaceChildren(...values.map((each) => new Option(each, each)));
  }
  select.value = value;
  return value;
}

// The pictures of the attempt that the view names.
const shown = () => data.earlier.find((own) => String(own.attempt) === view.attempt) ?? data;

const stepIn = (text) => (/^-?\d+$/.test(text) ? Number(text) : null);

// The first and last step that every chart shows.
function stepRange() {
  const [from, to] = [stepIn(view.from), stepIn(view.to)];
  return from !== null && to !== null && from > to ? [to, from] : [from ?? -Infinity, to ?? Infinity];
}

const inRange = (step) => stepRange()[0] <= step && step <= stepRange()[1];
const isZoomed = () => stepRange().some(Number.isFinite);
const EVERY_STEP = { from: "", to: "" };
const rangeOf = (from, to) => ({ from: from > data.steps.first ? from : "", to: to < data.steps.last ? to : "" });

async function followAddress() {
  readAddress();
  // An entry that has no state was typed or pasted. For any other, the browser restores the scroll.
  const isNew = !history.state;
  if (isNew) history.replaceState({}, "");
  await render();
  return isNew;
}

async function setUpView() {
  for (const control of controls) {
    control.addEventListener(control.type === "number" ? "change" : "input", () => {
      const value = control.type === "checkbox" ? (control.checked ? "1" : "") : control.value;
      const isTyped = ["search", "number"].includes(control.type);
      go({ [control.id]: value }, { section: sectionOf(control), gesture: isTyped ? control.id : null });
    });
  }
  byId("every-step").onclick = () => go(EVERY_STEP);
  for (const link of document.querySelectorAll("a[href^='#']")) {
    if (!links.has(link)) lead(link, () => ({}), link.hash.slice(1));
  }
  for (const section of document.querySelectorAll("section")) section.tabIndex = -1;
  // Whatever is scrolled to, or takes the focus, must clear the header.
  const header = document.querySelector("header");
  const measure = () => document.documentElement.style.setProperty("--header", `${header.offsetHeight}px`);
  new ResizeObserver(measure).observe(header);
  let resizing;
  addEventListener("resize", () => {
    clearTimeout(resizing);
    resizing = setTimeout(render, 150);
  });
  addEventListener("popstate", async () => (await followAddress()) && land());
  await followAddress();
  measure();
  // The charts have moved the sections since the browser scrolled.
  land();
}
