// What a job's processes printed last, and how they ended.
import { html } from "../dom.js";
import { clock, counted } from "../format.js";
import { linkWith } from "../link.js";
import { badge, matches, note, rankLink, table } from "../widgets.js";

/** @typedef {import("../types.js").Log} Log */

const MOST_EVENT_LINES = 6;

/** @param {string | null} processId null is the latest of the rank that is shown. */
export const linkToLog = (processId) => linkWith({ tab: "logs", process: processId });

/** The last lines of a crash, below its event. @param {import("../types.js").JobEvent} event */
export function crashDetail({ detail, processId }) {
  const lines = detail.trimEnd().split("\n").slice(-MOST_EVENT_LINES).join("\n");
  return (
    detail && [
      html("pre", { class: "output" }, lines),
      html("a", { href: linkToLog(processId) }, "Show its log"),
    ]
  );
}

/** @param {Log} log */
const stateOf = ({ failed, exited }) => (failed ? "crashed" : exited ? "ended" : "started");

/** @param {string} label @param {string} text */
const scrolledToEnd = (label, text) =>
  html(
    "div",
    { class: "output long", role: "group", "aria-label": label, tabindex: 0 },
    html("pre", {}, text),
  );

/** @param {Log} log */
function logView({ rank, host, pid, output, earlierLines, traceback, cause }) {
  const who = rank === undefined ? "A worker" : `Rank ${rank}`;
  const earlier = Number(earlierLines);
  return html(
    "section",
    { class: "log", "aria-label": "Log" },
    html("h3", {}, `${who} on ${host}, process ${pid}`),
    earlier > 0 && note(`Not kept: ${counted(earlier, "earlier line")}.`),
    output && scrolledToEnd("Output", output),
    // Where a launcher has the output, the traceback is usually in it.
    traceback && !output.includes(cause) && scrolledToEnd("Traceback", traceback),
    !output && !traceback && note("No output is kept."),
  );
}

/** @param {import("./feed.js").JobFeed} feed @param {string} filter */
export function logList({ logs, log }, filter) {
  if (logs.length === 0) {
    return note(
      "No output is kept. It comes from workers that ",
      html("code", {}, "rumor join"),
      " has started.",
    );
  }
  const found = logs.filter((each) =>
    matches(filter, [each.rank ?? "", each.host, each.pid, each.cause, stateOf(each)]),
  );
  const processLink = ({ processId, pid }) =>
    html(
      "a",
      { href: linkToLog(processId), "aria-current": processId === log?.processId && "true" },
      pid,
    );
  const columns = [
    { title: "Process", cell: processLink },
    { title: "Rank", cell: ({ rank }) => rank !== undefined && rankLink(rank) },
    { title: "Host", cell: ({ host }) => host },
    { title: "Status", cell: (each) => badge(stateOf(each)) },
    { title: "Last heard", cell: ({ time }) => clock(time) },
    { title: "Why it ended", cell: ({ cause }) => cause, kind: "prose" },
  ];
  return [
    html("div", {}, log && logView(log)),
    found.length ? table(columns, found, 100) : note("No process matches."),
  ];
}
