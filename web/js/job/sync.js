// How the job averages now, why `auto` chose that, and what each host's link can do.
import { html } from "../dom.js";
import { bitRate, count, counted, duration, routeName } from "../format.js";
import { linkWith } from "../link.js";
import { badge, matches, meter, note, rankLinks, table } from "../widgets.js";

/** @typedef {import("./feed.js").JobFeed} JobFeed */

/** @param {import("../types.js").Job} job */
function inWords({ sync: { inForce }, traits }) {
  const { algorithm, wire, every, fragments, staleness, group, outer } = inForce;
  const parts = [
    `${algorithm} in ${wire}`,
    every > 1 && `every ${count(every)} steps`,
    fragments > 1 && counted(fragments, "fragment"),
    traits.overlaps && `staleness ${staleness}`,
    group?.size > 1 && !traits.lockStep && `groups of ${count(group.size)}`,
    outer?.kind && `${outer.kind} outer step`,
  ];
  return parts.filter(Boolean).join(", ");
}

/** @param {import("../types.js").HostLink[]} links The slowest first. */
function linkRange(links) {
  const rates = links.map(({ bytesPerSecond }) => bytesPerSecond).filter(Boolean);
  const ends = new Set([rates[0], rates.at(-1)].map(bitRate));
  const text = `Links of ${[...ends].join(" to ")}`;
  return rates.length > 0 && html("a", { href: linkWith({ tab: "links" }) }, text);
}

/** @param {JobFeed} feed */
export function syncSummary({ job, topology }) {
  const routes = [...new Set(topology.traffic.map(({ route }) => route).filter(Boolean))].sort();
  const { automatic, reason, expectedStepSeconds, links } = job.sync;
  return [
    html(
      "header",
      { class: "heading" },
      html("span", { class: "topic" }, "Sync"),
      html("h2", {}, inWords(job)),
      automatic && badge("auto"),
      expectedStepSeconds > 0 && note(`expects ${duration(expectedStepSeconds)} a step`),
      routes.length > 0 && note(`over ${routes.map(routeName).join(" and ")}`),
      html("div", { class: "actions note" }, linkRange(links)),
    ),
    reason && note(`Because ${reason}.`),
  ];
}

/** @param {JobFeed} feed @param {string} filter */
export function linkList({ job: { sync } }, filter) {
  const found = sync.links.filter(({ host, ranks }) => matches(filter, [host, ...ranks]));
  if (found.length === 0) {
    return note(sync.links.length ? "No link matches." : "No link has been measured yet.");
  }
  const fastest = Math.max(...sync.links.map(({ bytesPerSecond }) => bytesPerSecond));
  const rate = ({ bytesPerSecond }) =>
    bytesPerSecond > 0 ? [meter(bytesPerSecond / fastest), bitRate(bytesPerSecond)] : "–";
  return table(
    [
      { title: "Host", cell: ({ host, slow }) => [host, slow && [" ", badge("slow")]] },
      { title: "Ranks", cell: ({ ranks }) => rankLinks(ranks, 8) },
      { title: "Rate", cell: rate },
      {
        title: "Round trip",
        cell: ({ roundTripSeconds }) => duration(roundTripSeconds || undefined),
        kind: "number",
      },
    ],
    found,
  );
}
