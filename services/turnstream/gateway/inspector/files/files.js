// A session's files at a point: all of them, or the one that the address names.

import { address, link, linkWith } from "../core/address.js";
import { button, h } from "../core/dom.js";
import { count, dateAndTime, joined, size } from "../core/format.js";
import { may } from "../core/grant.js";
import { changes, preview } from "./content.js";

const MAX_FILES = 200;
const MAX_CHANGES = 20;

const exists = ({ type }) => type === "file_written";

export function fileLink(path, seq, ...label) {
  return h("a", { href: linkWith({ tab: "files", file: path, ...(seq && { seq }) }), "data-show": "log" }, label);
}

/** The address's `file` is a file's path, or a folder's with a slash at its end. */
export function files({ log, seq, isMemory }) {
  const events = log.fileEvents(seq ?? log.head);
  if (!events) return h("p.faint", "Loading…");
  const { file: path = "/" } = address();
  const isFolder = path.endsWith("/");
  const own = events.filter((event) => (isFolder ? event.path.startsWith(path) : event.path === path));
  if (!events.length) return h("p.faint", "There are no files at this point.");
  return h(
    "div.files",
    { "data-key": path },
    path !== "/" && crumbs(path),
    isFolder ? folder(path, own) : file(log.sessionId, own),
    own.length && [h("h3", isFolder ? "Latest changes" : "Versions"), history(own, isFolder, isMemory)],
  );
}

function crumbs(path) {
  const names = path.match(/[^/]*\/|[^/]+/g);
  const crumb = (name, at) => fileLink(names.slice(0, at + 1).join(""), undefined, at ? name : "Files/");
  return h("p.crumbs", names.slice(0, -1).map(crumb), h("b", names.at(-1)));
}

/** With too many files to list, each folder within it is one row. */
function folder(path, events) {
  const all = [...new Map(events.map((event) => [event.path, event])).values()].filter(exists);
  const nameOf = (event) => event.path.slice(path.length).match(all.length > MAX_FILES ? /[^/]*\/?/ : /.*/s)[0];
  const entries = [...Map.groupBy(all, nameOf)].sort(([one], [other]) => (one < other ? -1 : 1));
  const row = ([name, inside]) =>
    h(
      "li",
      fileLink(path + name, undefined, name),
      h("span.faint.figure", name.endsWith("/") ? count(inside.length, "file") : size(inside[0].size)),
    );
  return [
    entries.length ? h("ul.listed", entries.slice(0, MAX_FILES).map(row)) : h("p.faint", "It is empty at this point."),
    entries.length > MAX_FILES && h("p.faint", `And ${count(entries.length - MAX_FILES, "more file")}.`),
  ];
}

function file(sessionId, versions) {
  const [latest, earlier] = [versions.at(-1), versions.at(-2)];
  if (!latest) return h("p.faint", "There is no such file at this point.");
  const { path, seq, mimeType } = latest;
  const canRead = exists(latest) && may("read_file");
  return [
    h(
      "div.actions",
      h("span.faint.preview", exists(latest) ? joined(mimeType, size(latest.size)) : `Deleted at #${seq}`),
      canRead && button("button", "download", "Download", { value: path, "data-seq": seq }),
      may("redact") && button("button.danger", "redact", "Redact this file…", { "data-path": path }),
    ),
    canRead && [preview(sessionId, latest), earlier && exists(earlier) && changes(sessionId, earlier, latest)],
  ];
}

function history(events, namesFiles, isMemory) {
  const row = (event) => {
    const { path, seq, time, actor, toolCallId } = event;
    // In a memory, the actor of a change is the session that made it.
    const author = isMemory && actor ? h("a", { href: link(actor) }, actor) : (actor ?? (toolCallId && "a tool"));
    return h(
      "li",
      { title: dateAndTime(time) },
      fileLink(path, seq, `#${seq}`),
      h("span.preview", namesFiles && `${path} `, exists(event) ? "written" : "deleted", author && [" by ", author]),
    );
  };
  return h("ul.changes", events.slice(-MAX_CHANGES).reverse().map(row));
}
