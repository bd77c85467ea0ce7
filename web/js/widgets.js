// Small pieces that several pages share.
import { html } from "./dom.js";
import { count, percent } from "./format.js";
import { linkWith } from "./link.js";

/** @typedef {import("./dom.js").Child} Child */

/** @param {string} state A job's state, a worker's status or an event's kind. */
export const badge = (state) => html("span", { class: "badge", "data-state": state }, state);

/** @param {number} share */
export const meter = (share) =>
  html("span", { class: "meter", style: { "--share": percent(Math.min(share, 1)) } });

/** @param {import("./types.js").Job} job */
export function steps({ progress: { step, totalSteps } }) {
  if (!totalSteps) return count(step);
  return [meter(step / totalSteps), `${count(step)} of ${count(totalSteps)}`];
}

/** @param {number} rank */
export const rankLink = (rank) => html("a", { href: linkWith({ rank }) }, rank);

/** "1, 5 and 12 more", as links. @param {number[]} ranks */
export function rankLinks(ranks, most = 6) {
  const links = ranks.slice(0, most).map((rank, i) => [i > 0 && ", ", rankLink(rank)]);
  return [links, ranks.length > most && ` and ${count(ranks.length - most)} more`];
}

/** @type {(title: string, ...body: Child[]) => HTMLElement} */
export const emptyState = (title, ...body) =>
  html("div", { class: "empty" }, html("h2", {}, title), html("p", {}, body));

/** @param {Child[]} text */
export const note = (...text) => html("p", { class: "note" }, text);

/** @param {[string, Child][]} pairs */
export const facts = (pairs) =>
  html(
    "dl",
    { class: "facts" },
    pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );

/**
 * @template Row
 * @param {{title: Child, cell: (row: Row) => Child, kind?: "number" | "prose"}[]} columns
 * @param {Row[]} rows
 * @param {number} most How many are drawn, which keeps a refresh quick.
 */
export function table(columns, rows, most = 200) {
  const head = columns.map(({ title, kind }) => html("th", { scope: "col", class: kind }, title));
  const line = (row) =>
    html(
      "tr",
      {},
      columns.map(({ cell, kind }) => html("td", { class: kind }, cell(row))),
    );
  return html(
    "div",
    { class: "scrolls" },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, head)),
      html("tbody", {}, rows.slice(0, most).map(line)),
    ),
    rows.length > most && note(`The first ${most} of ${count(rows.length)}.`),
  );
}

/** @param {string} label @param {() => void} oninput @returns {HTMLInputElement} */
export const filterBox = (label, oninput) =>
  html("input", { type: "search", placeholder: label, "aria-label": label, oninput });

/** Whether every word of the filter is in one of the texts; a number must be one of them.
 * @param {string} filter @param {(string | number)[]} texts */
export function matches(filter, texts) {
  const all = texts.map((text) => String(text).toLowerCase());
  const isFound = (word) =>
    /^\d+$/.test(word) ? all.includes(word) : all.some((text) => text.includes(word));
  return filter.toLowerCase().split(/\s+/).every(isFound);
}
