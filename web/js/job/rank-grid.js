// The ranks as the job's grid places them: a box for each replica, a row in it for each stage.
import { html } from "../dom.js";
import { count } from "../format.js";
import { linkWith } from "../link.js";
import { note } from "../widgets.js";
import { coordinates } from "./health.js";

const MOST_RANKS = 4096;

/** @param {import("./feed.js").JobFeed} feed */
export function rankGrid({
  job: {
    spec: { grid },
  },
  seats,
}) {
  const dataAxis = grid.axes.indexOf("data");
  const shardDims = grid.dims.filter((_, axis) => axis !== dataAxis);
  const replicas = [];
  for (const { rank, status } of seats.slice(0, MOST_RANKS)) {
    const indices = coordinates(grid, rank);
    const place = indices.map((index, axis) => `${grid.axes[axis]} ${index}`).join(", ");
    const cell = html(
      "a",
      { href: linkWith({ rank }), "data-state": status, title: `${place}: ${status}` },
      rank,
    );
    (replicas[shardDims.length ? (indices[dataAxis] ?? 0) : 0] ??= []).push(cell);
  }
  const box = (cells, replica) =>
    html(
      "div",
      { class: "replica" },
      note(`replica ${replica}`),
      html("div", { class: "cells", style: { "--columns": shardDims.at(-1) } }, cells),
    );
  const shardAxes = grid.axes.filter((axis) => axis !== "data");
  return [
    note(
      grid.axes.map((axis, i) => `${axis} ${count(grid.dims[i])}`).join(" × "),
      shardAxes.length > 0 && `. Within a replica, ${shardAxes.at(-1)} runs across.`,
      seats.length > MOST_RANKS && ` These are the first ${count(MOST_RANKS)} ranks.`,
    ),
    html("div", { class: "rank-grid" }, shardDims.length ? replicas.map(box) : replicas[0]),
  ];
}
