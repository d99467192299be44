// Marking spans in a text. Offsets count code points, as Python does, and not the UTF-16 units of a JavaScript string.
"use strict";

class SpanEditor {
  // `spans` is a list of [start, end, label]. `hueOf` gives a label its colour.
  constructor(element, text, spans, hueOf) {
    Object.assign(this, {element, text, spans, hueOf});
    this.characters = Array.from(text);
    this.granularity = "word";
    this.selection = null; // [start, end]
    this.anchor = null; // The unit at which a selection by keys began, and the one that it has reached.
    this.reached = null;
    this.draw();
  }

  // The words or the characters as a reader sees them, so that no emoji or accented letter is ever cut.
  units(granularity = this.granularity) {
    const units = [];
    let start = 0;
    for (const {segment} of new Intl.Segmenter(undefined, {granularity}).segment(this.text)) {
      const end = start + Array.from(segment).length;
      if (segment.trim()) units.push([start, end]);
      start = end;
    }
    return units;
  }

  switchGranularity() {
    this.granularity = this.granularity === "word" ? "grapheme" : "word";
    if (this.selection) this.select(...this.selection, "grapheme");
  }

  // Move to the next unit on that side of the screen. In a text that runs from the right, that is the other way.
  move(towardsRight, extend) {
    const units = this.units();
    if (!units.length) return;
    const step = towardsRight === (getComputedStyle(this.element).direction === "ltr") ? 1 : -1;
    const next = this.reached === null ? (step > 0 ? 0 : units.length - 1) : this.reached + step;
    this.reached = Math.min(Math.max(next, 0), units.length - 1);
    if (!extend || this.anchor === null) this.anchor = this.reached;
    this.selection = [units[Math.min(this.anchor, this.reached)][0], units[Math.max(this.anchor, this.reached)][1]];
    this.draw();
    this.element.querySelector(".cursor")?.scrollIntoView({block: "nearest"});
  }

  // Select the whole units that these offsets touch.
  select(start, end, granularity = this.granularity) {
    const touches = ([from, to]) => from < end && start < to;
    const touched = this.units(granularity).filter(touches);
    const units = this.units();
    this.selection = touched.length ? [touched[0][0], touched.at(-1)[1]] : null;
    this.anchor = touched.length ? units.findIndex(touches) : null;
    this.reached = touched.length ? units.findLastIndex(touches) : null;
    this.draw();
  }

  // Take over what the mouse has selected. A click selects the span or the unit under it.
  takeMouseSelection() {
    const chosen = getSelection();
    if (!chosen.rangeCount || !chosen.containsNode(this.element, true)) return;
    const range = chosen.getRangeAt(0);
    const start = this.offsetOf(range.startContainer, range.startOffset);
    const end = this.offsetOf(range.endContainer, range.endOffset);
    chosen.removeAllRanges();
    const clicked = start === end && this.spans.find(([from, to]) => from <= start && start < to);
    if (clicked) this.select(clicked[0], clicked[1], "grapheme");
    else this.select(start, Math.max(end, start + 1));
  }

  offsetOf(node, offset) {
    const before = new Range();
    before.selectNodeContents(this.element);
    const side = before.comparePoint(node, offset);
    if (side) return side < 0 ? 0 : this.characters.length;
    before.setEnd(node, offset);
    return Array.from(before.toString()).length;
  }

  // Give the selection a label. `keeps` says which of the spans that are there may stay beside it.
  mark(label, keeps) {
    if (!this.selection) return;
    const [start, end] = this.selection;
    const others = this.spans.filter(([from, to]) => (from !== start || to !== end) && keeps(from < end && start < to));
    this.spans = [...others, [start, end, label]];
    this.draw();
  }

  // Remove the span that is exactly the selection or, if there is none, all that it touches.
  clear() {
    if (!this.selection) return;
    const [start, end] = this.selection;
    const isExact = ([from, to]) => from === start && to === end;
    const goes = this.spans.some(isExact) ? isExact : ([from, to]) => from < end && start < to;
    this.spans = this.spans.filter((span) => !goes(span));
    this.draw();
  }

  // The text is cut only at the edges of spans, and labels are drawn by CSS, so the element holds the text alone.
  draw() {
    const edges = [0, this.characters.length, ...(this.selection ?? []), ...this.spans.flatMap(([a, b]) => [a, b])];
    const cuts = [...new Set(edges)].sort((a, b) => a - b);
    const parts = cuts.slice(1).map((end, index) => {
      const start = cuts[index];
      const part = document.createElement("span");
      part.textContent = this.characters.slice(start, end).join("");
      const covering = this.spans.filter(([a, b]) => a <= start && end <= b).sort((a, b) => a[1] - a[0] - b[1] + b[0]);
      const ending = covering.filter((span) => span[1] === end);
      if (covering.length) part.style.setProperty("--hue", this.hueOf(covering[0][2]));
      if (ending.length) part.dataset.labels = ending.map((span) => span[2]).join(" ");
      part.classList.toggle("marked", covering.length > 0);
      part.classList.toggle("nested", covering.length > 1);
      part.classList.toggle("cursor", Boolean(this.selection) && this.selection[0] <= start && end <= this.selection[1]);
      return part;
    });
    this.element.replaceChildren(...parts);
  }
}
