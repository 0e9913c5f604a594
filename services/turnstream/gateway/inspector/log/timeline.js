// The whole log as one list, of events or of runs. Only the rows in sight exist, and only they are read.

import { linkWith } from "../core/address.js";
import { byId, h, render } from "../core/dom.js";
import { redraw } from "../core/frame.js";
import { allEvents, allRuns, matchingEvents } from "./rows.js";

const ROW_PX = 26; // As in log.css.
const MAX_HEIGHT_PX = 8_000_000; // Browsers lay out nothing much taller. A longer list scrolls faster.
const TYPED_NUMBER = /^(run *|#)?(\d+)$/;

const box = byId("timeline");
const finder = byId("event-filter");
const mode = byId("timeline-mode").elements.mode;

let list = { length: 0 };
let drawnLog;
let selected;
let mustReveal = false;
let isFollowing = true;
/** A number that was typed, until the list has been read as far as that. */
let sought;

/** With no seq, the live head. */
function select(seq) {
  location.replace(linkWith({ seq, ...(seq && mode.value === "runs" && { tab: "run" }) }));
  selected = seq;
  mustReveal = true;
}

export function drawTimeline(log, seq) {
  mustReveal ||= seq !== selected || log !== drawnLog;
  isFollowing ||= !seq && mustReveal;
  [selected, drawnLog] = [seq, log];
  const typed = finder.value.trim().toLowerCase();
  const text = typed.match(TYPED_NUMBER)?.[1] ? "" : typed;
  list = mode.value === "runs" ? allRuns(log, text) : text ? matchingEvents(log, text) : allEvents(log);
  if (sought && list.seqOf?.(sought)) {
    select(list.seqOf(sought));
    sought = undefined;
  }
  byId("event-count").textContent = list.summary;
  drawRows();
}

/** Of the first row at or past the selected point. */
function position() {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (list.seqAt(middle) < selected) low = middle + 1;
    else high = middle;
  }
  return selected ? low : list.length;
}

function drawRows() {
  const rows = byId("rows");
  const [fullPx, sightPx] = [list.length * ROW_PX, box.clientHeight];
  const heightPx = Math.min(fullPx, MAX_HEIGHT_PX);
  const speed = fullPx > heightPx ? (fullPx - sightPx) / (heightPx - sightPx) : 1;
  rows.style.height = `${heightPx}px`;

  const at = position();
  if (isFollowing && !selected) box.scrollTop = heightPx;
  if (mustReveal && at < list.length && sightPx) {
    const [lowest, highest] = [Math.ceil(((at + 1) * ROW_PX - sightPx) / speed), Math.floor((at * ROW_PX) / speed)];
    box.scrollTop = Math.min(highest, Math.max(box.scrollTop, lowest));
  }
  mustReveal &&= Boolean(selected) && (at === list.length || !sightPx);

  const topPx = Math.min(box.scrollTop * speed, Math.max(0, fullPx - sightPx));
  const first = Math.floor(topPx / ROW_PX);
  const length = Math.min(list.length - first, Math.ceil(sightPx / ROW_PX) + 1);
  byId("rows-in-sight").style.top = `${topPx / speed - (topPx % ROW_PX)}px`;
  render(
    byId("rows-in-sight"),
    Array.from({ length }, (_, offset) => row(first + offset)),
  );
  box.setAttribute("aria-activedescendant", byId(`event-${selected}`) ? `event-${selected}` : "");
}

function row(at) {
  const { seq, mark, label, family, gist, figure, title } = list.rowAt(at);
  const attributes = {
    id: `event-${seq}`,
    role: "option",
    title,
    "aria-selected": String(seq === selected),
    "aria-posinset": at + 1,
    "aria-setsize": list.length,
    "data-key": seq,
    "data-family": family,
  };
  return h(
    "div",
    attributes,
    h("span.seq", mark),
    h("code", label),
    h("span.preview", gist),
    figure && h("span.figure", figure),
  );
}

let lastTop = 0;
box.onscroll = () => {
  const { scrollTop, clientHeight, scrollHeight } = box;
  if (scrollHeight - scrollTop - clientHeight < ROW_PX) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  redraw();
};

box.onclick = ({ target }) => {
  const clicked = target.closest("[role=option]");
  if (clicked) select(Number(clicked.dataset.key));
};

box.onkeydown = (event) => {
  if (event.key === "Escape") return select();
  const page = Math.floor(box.clientHeight / ROW_PX);
  const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[event.key];
  if (!step || !list.length) return;
  event.preventDefault();
  const at = position();
  const isBetweenRows = at < list.length && list.seqAt(at) !== selected;
  select(list.seqAt(Math.max(0, Math.min(at + step - (isBetweenRows && step > 0 ? 1 : 0), list.length - 1))));
};

finder.onkeydown = ({ key }) => {
  const [, kind, digits] = finder.value.trim().toLowerCase().match(TYPED_NUMBER) ?? [];
  if (key !== "Enter" || !digits) return;
  if (kind) mode.value = kind === "#" ? "events" : "runs";
  sought = Number(digits);
  finder.value = "";
  box.focus();
  redraw();
};

finder.oninput = byId("timeline-mode").onchange = () => {
  [mustReveal, sought] = [true, undefined];
  redraw();
};

new ResizeObserver(redraw).observe(box);
