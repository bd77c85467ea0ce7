// What the planner made of the job: its costs, and its chains stage by stage.
import { html } from "../dom.js";
import { bytes, count, figure } from "../format.js";
import { facts, note, rankLinks } from "../widgets.js";

/** @typedef {import("../types.js").Plan} Plan */

const MOST_CHAINS = 300;
const MOST_OPERATORS = 8;

/** @param {Plan} plan */
function costs({ parameters, nodeBytes, allreduceBytes, bytesPerParameter, ranks }) {
  if (!parameters) {
    return facts([
      ["A node sends", `${figure(bytesPerParameter.betweenNodes)} B a parameter and step`],
      ["All-reduce would send", `${figure(bytesPerParameter.allreduce)} B`],
    ]);
  }
  return facts([
    ["Parameters", count(parameters)],
    ["A node sends", `${bytes(nodeBytes)} a step`],
    ["All-reduce would send", `${bytes(allreduceBytes)} a step`],
    [
      "Largest rank holds",
      bytes(ranks.reduce((most, { memory }) => Math.max(most, memory.total), 0)),
    ],
  ]);
}

/** @param {import("../types.js").Chain} chain @param {Plan["connections"]} connections */
function chainCard({ id, kind, parallel, operators, ranks }, connections) {
  const more = operators.length - MOST_OPERATORS;
  const input = ({ src, kind: how, combine, distribute }) =>
    note(`← ${src}: ${combine ? `${combine}, ${distribute}` : how}`);
  return html(
    "li",
    { class: "chain", "data-kind": kind },
    html("strong", {}, `${id} ${kind}`),
    html(
      "p",
      {},
      operators.slice(0, MOST_OPERATORS).join(", "),
      more > 0 && ` and ${count(more)} more`,
    ),
    note(
      parallel && `${parallel}-parallel, `,
      ranks.length > 1 ? "ranks " : "rank ",
      rankLinks(ranks, 4),
    ),
    connections
      .filter(({ dst }) => dst === id)
      .slice(0, MOST_OPERATORS)
      .map(input),
  );
}

/** @param {import("./feed.js").JobFeed} feed */
export function planView({ plan }) {
  if (!plan) return note("Loading…");
  const stages = [];
  for (const chain of plan.chains.slice(0, MOST_CHAINS)) {
    (stages[chain.stage] ??= []).push(chainCard(chain, plan.connections));
  }
  return html(
    "div",
    { class: "page" },
    plan.warnings.map((warning) =>
      html("p", { class: "notice", "data-state": "warning" }, warning),
    ),
    costs(plan),
    stages.map((cards, stage) => [
      html("h3", {}, `Stage ${stage}`),
      html("ol", { class: "chains" }, cards),
    ]),
    plan.ranks.length === 0 &&
      note("This job declares no model, so it has no chains: its workers run your own loop."),
    plan.chains.length > MOST_CHAINS &&
      note(`The first ${MOST_CHAINS} of ${count(plan.chains.length)} chains.`),
  );
}
