// The labelling page. It moves on only when the server has said that an answer is stored.
"use strict";

const project = JSON.parse(document.querySelector("#project").textContent);
const API = `/api/label/${encodeURIComponent(project.name)}`;
const IS_PAIR = project.task === "question_answering";
const HAS_SPANS = IS_PAIR || project.task === "ner" || project.task === "spans";
const DIGITS = "123456789";
const PROGRESS_MILLISECONDS = 3000;
const ORIGINS = {
  model: "The model's suggestion is filled in.",
  head: "A suggestion that was learnt from the answers so far is filled in.",
  file: IS_PAIR ? "Does the marked text answer the question?" : "The file's own answer is filled in.",
  you: "Your answer was taken back, and is filled in.",
  test: "This text was drawn at random for the test set, so it has no suggestion.",
};

const part = (id) => document.getElementById(id);
let annotator = localStorage.getItem("annotator");
let card = null;
let picked = new Set(); // The labels that are chosen for a whole text.
let editor = null;
let isBusy = false;
let drawnFigure = "";

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.append(text, ...children);
  return made;
}

// Talking to the server

async function send(action, fields = {}) {
  if (isBusy) return; // A key that is pressed meanwhile was meant for a text that is not there yet.
  isBusy = true;
  try {
    show(await post(`${API}/${action}`, JSON.stringify({annotator, ...fields})));
    tell("#refused", "");
    showProgress();
  } catch (error) {
    const reason = error instanceof TypeError ? "The server does not answer. Try again once it is back." : error.message;
    tell("#refused", action === "next" ? reason : `That was not saved. ${reason}`);
    if (!card) signIn();
  }
  isBusy = false;
}

function save() {
  if (card.item === null) return;
  const value = HAS_SPANS ? editor.spans : project.task === "multi_label" ? [...picked] : [...picked][0];
  if (value === undefined) return tell("#refused", "Choose a label first, or skip this text.");
  send("answer", {item: card.item, value});
}

const actions = {
  save,
  reject: () => IS_PAIR && card.item !== null && send("answer", {item: card.item, value: []}),
  skip: () => card.item !== null && send("skip", {item: card.item}),
  undo: () => card.last !== null && send("undo", {item: card.last}),
  who: signIn,
};

// Showing a text

function signIn() {
  card = null;
  part("desk").hidden = true;
  part("sign-in").hidden = false;
  part("sign-in").elements.annotator.focus();
}

function show(next) {
  card = next;
  const isDone = card.item === null;
  part("sign-in").hidden = true;
  part("desk").hidden = false;
  part("who").textContent = annotator;
  part("done").hidden = !isDone;
  part("item").hidden = isDone;
  part("item").dataset.item = card.item;
  for (const id of ["save", "reject", "skip"]) if (part(id)) part(id).disabled = isDone;
  part("undo").disabled = card.last === null;
  part("origin").textContent = ORIGINS[card.origin] ?? "";
  part("search").value = "";
  part("search").hidden = project.labels.length <= DIGITS.length;
  tell("#question", IS_PAIR ? card.text : "");
  tell("#second", IS_PAIR ? "" : (card.pair ?? ""));
  if (HAS_SPANS) editor = new SpanEditor(part("text"), (IS_PAIR ? card.pair : card.text) ?? "", card.value ?? [], hueOf);
  else part("text").textContent = card.text;
  picked = new Set(HAS_SPANS ? [] : [card.value ?? []].flat());
  showOther();
  showChoices();
  part("text").scrollTop = 0;
  part("text").querySelector(".marked")?.scrollIntoView({block: "nearest"});
  part("work").focus({preventScroll: true});
}

// Where the file's answer is filled in, say what the model would answer.
function showOther() {
  const {other} = card;
  part("other").hidden = other === null || (IS_PAIR && other.length > 0);
  if (other === null) return;
  if (IS_PAIR) return part("other").replaceChildren("Pairs like this one have mostly been rejected.");
  const inWords = (span) => `${editor.characters.slice(span[0], span[1]).join("")} (${span[2]})`;
  const answers = HAS_SPANS ? other.map(inWords) : [other].flat();
  const listed = answers.flatMap((answer, index) => [index ? ", " : "", element("bdi", answer)]);
  const ending = [". Press ", element("kbd", "m"), " to fill that in."];
  part("other").replaceChildren("The model says: ", ...(listed.length ? listed : ["nothing"]), ...ending);
}

function takeOther() {
  if (card.other === null || IS_PAIR) return;
  if (HAS_SPANS) editor = new SpanEditor(part("text"), card.text, card.other, hueOf);
  else picked = new Set([card.other].flat());
  showChoices();
}

function hueOf(label) {
  return (48 + project.labels.indexOf(label) * 137.5) % 360;
}

// If each label can have a number, it keeps that from text to text. Otherwise the likeliest ones get the numbers.
function listedLabels() {
  const plain = (text) => text.toLowerCase().replace(/[_-]/g, " ");
  const words = plain(part("search").value).split(" ");
  const first = project.labels.length > DIGITS.length && !HAS_SPANS ? [...card.likeliest, ...[card.value ?? [], card.other ?? []].flat()] : [];
  const found = [...new Set([...first, ...project.labels])].filter((label) => words.every((word) => plain(label).includes(word)));
  const isExact = (label) => plain(label) === words.join(" ");
  return [...found.filter(isExact), ...found.filter((label) => !isExact(label))];
}

function showChoices() {
  const buttons = listedLabels().map((label, index) => {
    const button = element("button", index < DIGITS.length ? element("kbd", DIGITS[index]) : "", element("bdi", label));
    button.dataset.label = label;
    if (HAS_SPANS) button.style.setProperty("--hue", hueOf(label));
    else button.setAttribute("aria-pressed", picked.has(label));
    return button;
  });
  part("choices").replaceChildren(...buttons);
}

function choose(label) {
  if (label === undefined || card.item === null || isBusy) return;
  if (HAS_SPANS) editor.mark(label, (overlaps) => !IS_PAIR && (!overlaps || project.task === "spans"));
  else if (project.task === "classification") picked = new Set([label]);
  else if (!picked.delete(label)) picked.add(label);
  part("search").value = "";
  showChoices();
  part("work").focus({preventScroll: true});
  if (project.task === "classification") save();
}

// Showing progress

async function showProgress() {
  const found = await fetch(`${API}/progress`).then((answer) => answer.ok && answer.json()).catch(() => null);
  if (!found) return;
  const counts = [["Labelled", `${found.train} of ${found.items - found.test_size}`]];
  if (found.test_size) counts.push(["Test set", `${found.test} of ${found.test_size}`]);
  counts.push(["Skipped", found.skipped]);
  part("counts").replaceChildren(...counts.map(([name, n]) => element("div", element("dt", name), element("dd", n))));
  part("advice").textContent = found.advice;
  fillTable(part("annotators"), ["Annotator", "Answers"], Object.entries(found.annotators));
  fillTable(part("agreement"), ["Agreement of", "Texts", ""], found.agreement);
  part("curve").hidden = !found.figure;
  if (found.figure && JSON.stringify(found.figure) !== drawnFigure) {
    drawnFigure = JSON.stringify(found.figure);
    Plotly.react(part("curve"), found.figure.data, found.figure.layout, {responsive: true, displayModeBar: false});
  }
}

function fillTable(table, headings, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  table.replaceChildren(...(rows.length ? [row("th", headings), ...rows.map((cells) => row("td", cells))] : []));
}

// Keys and clicks

function keyInSearch(event) {
  if (event.key === "Enter" && !event.isComposing) choose(listedLabels()[0]);
  else if (event.key === "Escape") part("work").focus();
  else if (DIGITS.includes(event.key) && !listedLabels().some((label) => /\d/.test(label))) {
    choose(listedLabels()[DIGITS.indexOf(event.key)]);
  } else return;
  event.preventDefault();
}

function commandFor(event) {
  // On a keyboard for another script, a letter's place counts.
  const key = /^[ -~]$/.test(event.key) || event.key.length > 1 ? event.key : event.code.replace(/^(Key|Digit)/, "");
  const name = key.toLowerCase();
  if (DIGITS.includes(name) && name.length === 1) return () => choose(listedLabels()[DIGITS.indexOf(name)]);
  const commands = {
    enter: save,
    n: actions.reject,
    s: actions.skip,
    u: actions.undo,
    m: takeOther,
    g: () => part("guidelines")?.toggleAttribute("open"),
    "/": () => part("search").focus(),
  };
  const onSpans = {
    arrowleft: () => editor.move(false, event.shiftKey),
    arrowright: () => editor.move(true, event.shiftKey),
    c: () => editor.switchGranularity(),
    backspace: () => IS_PAIR || editor.clear(),
    delete: () => IS_PAIR || editor.clear(),
  };
  return commands[name] ?? (HAS_SPANS ? onSpans[name] : undefined);
}

document.addEventListener("keydown", (event) => {
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === part("search")) return keyInSearch(event);
  if (event.key === "Enter" && event.target.matches("button, a, summary")) return;
  const command = commandFor(event);
  if (!command) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) command(); // A key that is held must not answer many texts.
});

part("desk").addEventListener("click", ({target}) => {
  const button = target.closest("button");
  if (button?.dataset.label !== undefined) choose(button.dataset.label);
  else if (button) actions[button.id]?.();
});

document.addEventListener("mouseup", ({target}) => {
  if (card && HAS_SPANS && !target.closest("button, input")) editor.takeMouseSelection();
});

part("search").addEventListener("input", showChoices);

part("sign-in").addEventListener("submit", ({target}) => {
  annotator = target.elements.annotator.value.trim();
  localStorage.setItem("annotator", annotator);
  send("next");
});

setInterval(() => card && !document.hidden && showProgress(), PROGRESS_MILLISECONDS);
if (annotator) send("next");
else signIn();
