// The left pane: the ways into the desk, and the list of sessions.

import { link, linkTo } from "../core/address.js";
import { hasToken } from "../core/api.js";
import { byId, h, render } from "../core/dom.js";
import { age, joined, status, titleOf } from "../core/format.js";
import { may, mayBrowse } from "../core/grant.js";
import { refusal } from "../core/notices.js";
import { drawFilters, listQuery } from "./filters.js";
import { inboxBadge } from "./inbox.js";
import { Listing } from "./listing.js";
import { tenantSpend } from "./tenant.js";

const PAGE_SESSIONS = 30;

const listing = new Listing("sessions", PAGE_SESSIONS);
let drawnQuestion;

/** `open` is the state of the open session, which is fresher than the list's. */
export function drawSessions({ view, open, grantError }) {
  byId("filters").hidden = byId("views").hidden = !mayBrowse();
  byId("token-controls").hidden = !hasToken();
  for (const control of document.querySelectorAll("[data-action=new]")) control.hidden = !may("create");
  byId("home").href = linkTo({});
  if (mayBrowse()) return drawList(view, open);
  render(byId("sessions"), grantError?.isFinal ? h("li", refusal(grantError)) : open && row(open, true));
  render(byId("list-spend"));
  render(byId("list-pager"));
}

function drawList(view, open) {
  const query = listQuery();
  const { sessions, hasMore, error } = listing.read(query);
  const list = byId("sessions");
  list.ariaBusy = String(!sessions && !error);
  if (sessions) {
    const rows = sessions.map((one) => (one.sessionId === open?.sessionId ? row({ ...one, ...open }, true) : row(one)));
    render(list, rows.length ? rows : h("li.empty", hasMore ? "No match so far." : "No sessions."));
    if (drawnQuestion !== listing.question) list.scrollTop = 0;
    drawnQuestion = listing.question;
  } else if (error) {
    render(list, h("li", refusal(error)));
  }
  render(byId("list-pager"), listing.pager());
  render(byId("list-spend"), query.tenant && tenantSpend(query.tenant));
  drawViews(view);
  drawFilters();
}

function drawViews(current) {
  const entry = (view, ...label) =>
    h("a", { href: linkTo({ view }), "aria-current": view === current && "page" }, label);
  render(byId("views"), entry("inbox", "Inbox", inboxBadge()), entry("failed", "Failed"));
}

function row(session, isOpen) {
  const { sessionId, name, key, agent, tenant, parent, spawnedBy, archived, unreadable, updatedAt } = session;
  const kinship = (parent && "fork") || (spawnedBy && "sub-agent");
  const traits = joined(unreadable, name && key, tenant, agent, kinship, archived && "archived");
  return h(
    "li",
    { "data-key": sessionId },
    h(
      "a",
      { href: link(sessionId), "aria-current": isOpen && "page" },
      h("b.preview", titleOf(session)),
      !unreadable && updatedAt && age(updatedAt),
      h("span.traits", status(session), h("span.preview", { title: traits }, traits)),
    ),
  );
}
