// The detail below the graph: events, logs, workers, links, the rank grid, the plan and the spec.
import { html, render } from "../dom.js";
import { bytes, clock, count, figure, finePercent, percent } from "../format.js";
import { linkWith, parameter } from "../link.js";
import { badge, filterBox, matches, meter, note, rankLink, rankLinks, table } from "../widgets.js";
import { KEPT_EVENTS } from "./feed.js";
import { crashDetail, logList } from "./logs.js";
import { planView } from "./plan.js";
import { rankGrid } from "./rank-grid.js";
import { linkList } from "./sync.js";

/** @typedef {import("./feed.js").JobFeed} JobFeed */

const MOST_SPEC_CHARACTERS = 100_000;

/** @param {JobFeed} feed @param {string} filter */
function eventLog({ events }, filter) {
  const found = events.filter(
    ({ kind, message, ranks }) => !filter || matches(filter, [kind, message, ...ranks]),
  );
  if (!found.length) return note(events.length ? "No event matches." : "Nothing has happened yet.");
  const epochLink = ({ epoch }) =>
    epoch > 0 && html("a", { href: linkWith({ epoch, round: null }) }, epoch);
  return [
    table(
      [
        { title: "Time", cell: (event) => clock(event.time) },
        { title: "Event", cell: (event) => badge(event.kind) },
        { title: "Epoch", cell: epochLink },
        { title: "Ranks", cell: (event) => rankLinks(event.ranks, 3) },
        {
          title: "What happened",
          cell: (event) => [event.message, crashDetail(event)],
          kind: "prose",
        },
      ],
      found,
      100,
    ),
    events.at(-1).id > 1 &&
      note(`The filter searches the newest ${count(KEPT_EVENTS)} events. The API has the rest.`),
  ];
}

/** @param {JobFeed} feed @param {string} filter */
function workerList({ ranked }, filter) {
  const found = ranked.filter(({ rank, status, worker }) =>
    matches(filter, [rank, status, worker?.host ?? ""]),
  );
  const ifActive = (cell) => (seat) => (seat.pace ? cell(seat.worker) : "–");
  return found.length === 0
    ? note("No worker matches.")
    : table(
        [
          { title: "Rank", cell: (seat) => rankLink(seat.rank) },
          { title: "Status", cell: (seat) => badge(seat.status) },
          { title: "Host", cell: (seat) => seat.worker?.host },
          { title: "Step", cell: ({ worker }) => worker && count(worker.step), kind: "number" },
          {
            title: "Steps/s",
            cell: ifActive((worker) => figure(worker.stepsPerSecond)),
            kind: "number",
          },
          {
            title: "Waiting",
            cell: ifActive(({ waitShare }) => [meter(waitShare), percent(waitShare)]),
          },
          {
            title: "Sending",
            cell: ifActive((worker) => `${bytes(worker.sentBytesPerSecond)}/s`),
            kind: "number",
          },
          {
            title: "Disagreement",
            cell: ifActive((worker) => finePercent(worker.disagreement)),
            kind: "number",
          },
          { title: "Detail", cell: (seat) => seat.worker?.detail, kind: "prose" },
        ],
        found,
        100,
      );
}

/** @param {JobFeed} feed */
function specView({ job }) {
  const text = JSON.stringify(job.spec, null, 2);
  return [
    html("pre", {}, text.slice(0, MOST_SPEC_CHARACTERS)),
    text.length > MOST_SPEC_CHARACTERS && note("This is only the start. The API has the rest."),
  ];
}

const TABS = [
  { id: "events", title: "Events", view: eventLog, isFiltered: true },
  { id: "logs", title: "Logs", view: logList, isFiltered: true },
  { id: "workers", title: "Workers", view: workerList, isFiltered: true },
  { id: "links", title: "Links", view: linkList, isFiltered: true },
  { id: "grid", title: "Rank grid", view: rankGrid },
  { id: "plan", title: "Plan", view: planView },
  { id: "spec", title: "Spec", view: specView },
];

export function jobTabs() {
  let shownFeed;
  const links = html("nav", { class: "tabs", "aria-label": "Details" });
  const filter = filterBox("Filter", () => show(shownFeed));
  const content = html("div");

  /** @param {JobFeed} feed */
  function show(feed) {
    shownFeed = feed;
    const open = TABS.find(({ id }) => id === parameter("tab")) ?? TABS[0];
    filter.hidden = !open.isFiltered;
    render(
      links,
      TABS.map(({ id, title }) =>
        html("a", { href: linkWith({ tab: id }), "aria-current": id === open.id && "true" }, title),
      ),
    );
    render(content, open.view(feed, filter.value));
  }
  const element = html(
    "section",
    { class: "card details", "aria-label": "Details" },
    html("header", { class: "heading" }, links, html("div", { class: "actions" }, filter)),
    content,
  );
  return { element, show };
}
