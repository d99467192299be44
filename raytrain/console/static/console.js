// The server renders and escapes every page. This script keeps a page up to date, draws its charts and sends actions.
"use strict";

const REFRESH_MILLISECONDS = 2000;
const chosen = new Set(); // The runs that are ticked for a comparison, including those that a filter now hides.
let latestRefresh = 0;

// Keeping the page up to date

async function refresh() {
  const number = ++latestRefresh;
  try {
    const answer = await fetch(location.href);
    if (answer.redirected) return location.assign(answer.url); // The token has changed.
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (number !== latestRefresh) return;
    if (!answer.ok) throw new Error(fresh.querySelector("#reason")?.textContent ?? `It answered ${answer.status}.`);
    for (const part of ["header", "main"]) update(document.querySelector(part), fresh.querySelector(part));
    tell("#offline", "");
    decorate();
  } catch (error) {
    const reason = error instanceof TypeError ? "The console does not answer." : error.message;
    tell("#offline", `This page is out of date. ${reason}`);
  }
}

// Make `old` the same as `fresh` by changing only what differs, so that scrolling, focus and selections stay.
function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key || isChart(old) !== isChart(fresh)) {
    return old.replaceWith(fresh);
  }
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (isChart(old)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "disabled") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((child, index) => (before[index] ? update(before[index], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

function isChart(node) {
  return Boolean(node.classList?.contains("chart"));
}

function decorate() {
  for (const chart of document.querySelectorAll(".chart")) {
    const figure = chart.nextElementSibling.textContent;
    if (chart.drawn === figure) continue;
    chart.drawn = figure;
    const {data, layout} = JSON.parse(figure);
    Plotly.react(chart, data, {...layout, uirevision: "kept"}, {responsive: true, displayModeBar: false});
  }
  for (const box of document.querySelectorAll("#runs input")) box.checked = chosen.has(box.value);
  const compare = document.querySelector("#compare");
  if (compare) compare.disabled = chosen.size < 2;
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MILLISECONDS);
}

function tell(selector, text) {
  const notice = document.querySelector(selector);
  notice.textContent = text;
  notice.hidden = !text;
}

// Actions

async function post(address, body) {
  const headers = typeof body === "string" ? {"Content-Type": "application/json"} : {};
  const answer = await fetch(address, {method: "POST", body, headers});
  const found = await answer.json().catch(() => ({error: `The console answered ${answer.status}.`}));
  if (!answer.ok) throw new Error(found.error);
  return found;
}

async function act(button, address, body) {
  button.disabled = true;
  try {
    await post(address, body);
    tell("#refused", "");
  } catch (error) {
    tell("#refused", error.message);
  }
  await refresh();
  button.disabled = false;
}

function filter(form) {
  const address = new URL(location.href);
  address.searchParams.delete("page");
  for (const [name, value] of new FormData(form)) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(null, "", address);
  refresh();
}

function say(tone, text) {
  const notice = Object.assign(document.createElement("p"), {className: `notice ${tone}`, textContent: text});
  document.querySelector("#findings").replaceChildren(notice);
}

async function submit(form, button) {
  const fields = new FormData(form, button);
  for (const file of [...form.querySelector("#files").files, ...form.querySelector("#folder").files]) {
    fields.append("files", file, file.webkitRelativePath || file.name);
  }
  localStorage.setItem("owner", fields.get("owner"));
  const buttons = form.querySelectorAll("button");
  buttons.forEach((each) => (each.disabled = true));
  say("stopped", "Reading the model and the data…");
  try {
    document.querySelector("#findings").innerHTML = (await post("/api/submit", fields)).html;
  } catch (error) {
    say("failed", error.message);
  }
  buttons.forEach((each) => (each.disabled = false));
}

async function loadJobFile(input) {
  const [file] = input.files;
  if (!file) return;
  const {job, name} = input.form.elements;
  try {
    job.value = new TextDecoder("utf-8", {fatal: true}).decode(await file.arrayBuffer());
  } catch {
    job.value = "";
    return say("failed", `${file.name} is not UTF-8. Save it with the UTF-8 encoding.`);
  }
  if (!/^name\s*:/m.test(job.value)) name.value = file.name.replace(/\.ya?ml$/i, "");
}

document.addEventListener("click", ({target}) => {
  if (target.matches("button[data-post]") && (!target.dataset.confirm || confirm(target.dataset.confirm))) {
    act(target, target.dataset.post);
  } else if (target.id === "compare") {
    location.assign(`/compare?${new URLSearchParams([...chosen].map((name) => ["run", name]))}`);
  }
});

document.addEventListener("input", ({target}) => {
  if (target.closest("#filter")) filter(target.form);
  else if (target.id === "job-file") loadJobFile(target);
  else if (target.closest("#runs")) {
    if (target.checked) chosen.add(target.value);
    else chosen.delete(target.value);
    decorate();
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method === "post") return; // Logging in needs no script.
  event.preventDefault();
  if (form.id === "submit") submit(form, event.submitter);
  else if (form.id === "priority") {
    act(event.submitter, form.dataset.post, JSON.stringify({priority: form.elements.priority.valueAsNumber}));
  }
});

const owner = document.querySelector("#submit [name=owner]");
if (owner) owner.value = localStorage.getItem("owner") ?? "";
decorate();
if ("live" in document.body.dataset) setTimeout(keepRefreshing, REFRESH_MILLISECONDS);
