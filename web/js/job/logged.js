// The learning rate and all that the workers log, the choice of axis, and the table to take away.
import { getFile, jobPath } from "../api.js";
import { html, render } from "../dom.js";
import { figure } from "../format.js";
import { linkWith } from "../link.js";
import { isByStep, seriesChart } from "./charts.js";

const KEPT_FILE_MS = 60_000;

/** @param {import("../types.js").Point[]} points @returns {Map<string, object[]>} By name. */
function samplesByName(points) {
  const samples = new Map();
  for (const point of points) {
    for (const { name, value } of point.values) {
      if (!samples.has(name)) samples.set(name, []);
      samples.get(name).push({ y: value, point });
    }
  }
  return samples;
}

// A plain link would come without the token.
async function download(name) {
  const href = URL.createObjectURL(await getFile(`${jobPath(name)}/metrics?format=csv`));
  html("a", { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_FILE_MS);
}

/** @param {string} jobName */
export function loggedCharts(jobName) {
  const rate = seriesChart("Learning rate", figure);
  const charts = new Map();
  const grid = html("div", { class: "logged" }, rate.element);
  const axes = html("nav", { class: "tabs", "aria-label": "Axis" });
  const problem = html("span", { class: "problem", role: "alert" });

  function onclick() {
    problem.textContent = "";
    download(jobName).catch((error) => (problem.textContent = error.message));
  }

  function follow(names) {
    const gone = [...charts.keys()].filter((name) => !names.includes(name));
    const added = names.filter((name) => !charts.has(name));
    for (const name of gone) {
      charts.get(name).close();
      charts.delete(name);
    }
    added.forEach((name) => charts.set(name, seriesChart(name, figure, { fromZero: false })));
    if (gone.length || added.length) {
      grid.replaceChildren(rate.element, ...names.map((name) => charts.get(name).element));
    }
  }

  /** @param {import("./feed.js").JobFeed} feed */
  function show({ points, epochs }) {
    const axisLink = (title, axis, isCurrent) =>
      html("a", { href: linkWith({ axis }), "aria-current": isCurrent && "true" }, title);
    render(axes, axisLink("By time", null, !isByStep()), axisLink("By step", "step", isByStep()));
    const samples = samplesByName(points);
    follow([...samples.keys()].sort());
    rate.show(
      points.map((point) => ({ y: point.lr, point })),
      points,
      epochs,
    );
    charts.forEach((chart, name) => chart.show(samples.get(name), points, epochs));
  }

  const element = html(
    "section",
    { class: "page", "aria-label": "Logged values" },
    html(
      "header",
      { class: "heading" },
      axes,
      html("div", { class: "actions" }, problem, html("button", { onclick }, "Download CSV")),
    ),
    grid,
  );
  return { element, show, close: () => [rate, ...charts.values()].forEach((each) => each.close()) };
}
