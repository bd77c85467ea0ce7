// One worker: its figures, its node's edges and what has happened to its rank.
import { html } from "../dom.js";
import {
  bitRate,
  bytes,
  clock,
  count,
  duration,
  figure,
  finePercent,
  percent,
  rate,
  routeName,
} from "../format.js";
import { edgesOf, nodesOf } from "../graph/model.js";
import { linkWith } from "../link.js";
import { badge, facts, note, rankLinks, table } from "../widgets.js";
import { coordinates, ownSeconds } from "./health.js";
import { linkToLog } from "./logs.js";

const MOST_EDGES = 24;
const MOST_EVENTS = 4;

/** @param {import("./health.js").Seat} seat */
function figures({ worker, pace }) {
  const own = pace && ownSeconds(pace);
  const whileActive = pace
    ? [
        ["Steps a second", figure(worker.stepsPerSecond)],
        ["Own time a step", duration(pace.rate > 0 ? own : undefined)],
        ["Waiting", percent(worker.waitShare)],
        ["Sending", rate(worker.sentBytesPerSecond)],
        ["Disagreement", finePercent(worker.disagreement)],
      ]
    : [];
  return facts([
    ["Host", worker.host],
    ["Process", worker.pid],
    ["Step", count(worker.step)],
    ["Round", count(worker.round)],
    ...whileActive,
    ...worker.values.map(({ name, value }) => [name, figure(value)]),
  ]);
}

/** @param {import("../types.js").Topology} topology @param {number} rank */
function edges(topology, rank) {
  const nodes = nodesOf(topology);
  const own = nodes.find(({ ranks }) => ranks.includes(rank));
  if (!own?.mixes) return note("Its node does not mix in this epoch.");
  const isOut = (edge) => edge.src === own.number;
  const rows = edgesOf(topology, null)
    .filter((edge) => isOut(edge) || edge.dst === own.number)
    .sort((a, b) => (b.waitSeconds ?? 0) - (a.waitSeconds ?? 0));
  const peer = (edge) => [
    isOut(edge) ? "to rank " : "from rank ",
    rankLinks(nodes[isOut(edge) ? edge.dst : edge.src].ranks, 2),
  ];
  return [
    own.ranks.length > 1 && note(`Node ${own.number} is ranks `, rankLinks(own.ranks, 16), "."),
    rows.length > 0 &&
      table(
        [
          { title: `Edges in epoch ${topology.epoch}`, cell: peer },
          { title: "Route", cell: (edge) => routeName(edge.route) },
          { title: "Weight", cell: (edge) => figure(edge.weight), kind: "number" },
          { title: "Sent", cell: (edge) => bytes(edge.bytes), kind: "number" },
          { title: "Receiver waited", cell: (edge) => duration(edge.waitSeconds), kind: "number" },
          { title: "Rate", cell: (edge) => bitRate(edge.bytesPerSecond), kind: "number" },
          { title: "Round trip", cell: (edge) => duration(edge.roundTripSeconds), kind: "number" },
        ],
        rows,
        MOST_EDGES,
      ),
  ];
}

/** @param {import("./feed.js").JobFeed} feed @param {import("./health.js").Seat} seat */
export function inspector({ job, topology, events }, seat) {
  const { rank, worker, status } = seat;
  const { grid } = job.spec;
  const place = coordinates(grid, rank)
    .map((index, axis) => `${grid.axes[axis]} ${index}`)
    .join(" · ");
  const history = events
    .filter(({ ranks, kind }) => kind !== "epoch" && ranks.includes(rank))
    .slice(0, MOST_EVENTS);
  return [
    html(
      "header",
      { class: "heading" },
      html("h2", {}, `Rank ${rank}`),
      badge(status),
      grid.axes.length > 1 && note(place),
      html(
        "div",
        { class: "actions" },
        html("a", { class: "button to-log", href: linkToLog(null) }, "Log"),
        html("a", { class: "button", href: linkWith({ rank: null }) }, "Close"),
      ),
    ),
    worker?.detail && html("p", { class: "notice", "data-state": status }, worker.detail),
    worker ? figures(seat) : note("No worker has taken this rank."),
    history.length > 0 &&
      html(
        "div",
        {},
        history.map(({ time, message }) => note(`${clock(time)} ${message}`)),
      ),
    job.traits.usesGraph && edges(topology, rank),
  ];
}
