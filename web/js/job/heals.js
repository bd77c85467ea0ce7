// The workers that are receiving the state: how far they are, from whom, and for how long yet.
import { html } from "../dom.js";
import { bytes, duration, percent } from "../format.js";
import { meter, rankLink, rankLinks, table } from "../widgets.js";

/** @typedef {import("../types.js").Heal} Heal */

const MOST_HEALS = 8;

/** Rounded down, so that 100% means all. @param {Heal} heal */
export const healedShare = ({ doneBytes, totalBytes }) =>
  totalBytes > 0 ? Math.floor((100 * doneBytes) / totalBytes) / 100 : 0;

/** @param {Heal} heal */
function progress(heal) {
  const share = healedShare(heal);
  const attributes = {
    role: "progressbar",
    "aria-label": "Healed",
    "aria-valuenow": Math.round(100 * share),
  };
  return [html("span", attributes, meter(share)), percent(share)];
}

/** @param {Heal} heal */
const copied = ({ doneBytes, totalBytes }) =>
  totalBytes > 0 ? `${bytes(doneBytes)} of ${bytes(totalBytes)}` : "–";

/** @param {import("./feed.js").JobFeed} feed */
export function healList({ ranked }) {
  const workers = ranked.filter(({ status }) => status === "healing").map(({ worker }) => worker);
  const columns = [
    { title: "Healing", cell: ({ rank, host }) => ["Rank ", rankLink(rank), ` on ${host}`] },
    { title: "Progress", cell: ({ heal }) => progress(heal) },
    { title: "Copied", cell: ({ heal }) => copied(heal) },
    { title: "Time left", cell: ({ heal }) => duration(heal.secondsLeft) },
    { title: "From ranks", cell: ({ heal }) => rankLinks(heal.donors, 8) },
  ];
  return workers.length > 0 && table(columns, workers, MOST_HEALS);
}
