// Charts by time or by step, with a line where each epoch opened.
/* global Chart */
import { html } from "../dom.js";
import { clock, count, figure, finePercent, percent } from "../format.js";
import { parameter } from "../link.js";

/** @typedef {import("../types.js").Point} Point */
/** @typedef {import("../types.js").Epoch} Epoch */

const SERIES = [
  { title: "Loss", field: "loss", format: figure },
  { title: "Steps a second", field: "stepsPerSecond", format: figure },
  { title: "Time spent waiting", field: "waitShare", format: percent },
  { title: "Disagreement", field: "disagreement", format: finePercent },
];
const EPOCH_LABEL_PIXELS = 52;
const MOST_DOTS = 12;

export const isByStep = () => parameter("axis") === "step";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** @param {() => {number: number, at: number}[]} epochs */
const epochMarks = (epochs) => ({
  id: "epochs",
  beforeDatasetsDraw({ ctx, chartArea: { left, right, top, bottom }, scales }) {
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("muted");
    ctx.font = "10px system-ui, sans-serif";
    ctx.textAlign = "center";
    ctx.setLineDash([2, 3]);
    let labelled = Infinity;
    for (const { number, at } of [...epochs()].reverse()) {
      const x = Math.round(scales.x.getPixelForValue(at)) + 0.5;
      if (x < left || x > right) continue;
      ctx.stroke(new Path2D(`M${x} ${top}V${bottom}`));
      if (labelled - x < EPOCH_LABEL_PIXELS) continue;
      ctx.fillText(`epoch ${number}`, Math.min(x, right - EPOCH_LABEL_PIXELS / 3), top - 5);
      labelled = x;
    }
    ctx.restore();
  },
});

function options(format, beginAtZero) {
  const place = (value) => (isByStep() ? `step ${count(Math.round(value))}` : clock(value));
  const ticks = { color: () => colour("muted"), font: { size: 11 }, maxRotation: 0 };
  const title = ([{ raw }]) =>
    `${clock(raw.point.time)} · step ${raw.point.step} · epoch ${raw.point.epoch}`;
  return {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    layout: { padding: { top: 16 } },
    interaction: { mode: "index", intersect: false },
    elements: { point: { radius: 0 }, line: { borderWidth: 1.75 } },
    plugins: {
      legend: { display: false },
      tooltip: { displayColors: false, callbacks: { title, label: ({ raw }) => format(raw.y) } },
    },
    scales: {
      x: {
        type: "linear",
        bounds: "data",
        grid: { display: false, drawBorder: false },
        afterBuildTicks: (axis) => (axis.ticks = [{ value: axis.min }, { value: axis.max }]),
        ticks: { ...ticks, align: "inner", callback: place },
      },
      y: {
        beginAtZero,
        grid: { color: () => colour("line"), drawBorder: false, tickLength: 0 },
        ticks: { ...ticks, padding: 6, maxTicksLimit: 5, callback: (value) => format(value) },
      },
    },
  };
}

/** Of steps that were taken again, as after a rewind, the last time counts. */
function withRisingSteps(samples) {
  const kept = [];
  for (const sample of samples) {
    while (kept.length && kept.at(-1).point.step >= sample.point.step) kept.pop();
    kept.push(sample);
  }
  return kept;
}

/** @param {Point[]} points @param {Epoch[]} epochs */
function placeEpochs(points, epochs) {
  let after = 0;
  return epochs.map(({ number, time }) => {
    while (after < points.length && points[after].time <= time) after++;
    return { number, at: isByStep() ? (points[after - 1]?.step ?? -1) : time };
  });
}

/** @param {string} title @param {(value: number) => string} format */
export function seriesChart(title, format, { fromZero = true } = {}) {
  const canvas = html("canvas", { role: "img" });
  const latest = html("strong");
  const blank = html("p", { class: "note" }, "No figures yet");
  const element = html(
    "figure",
    { class: "card chart" },
    html("figcaption", {}, html("span", {}, title), latest),
    html("div", { class: "plot" }, canvas, blank),
  );
  let chart;
  let marked = [];
  let drawn;

  /** @type {(samples: {y: number, point: Point}[], points: Point[], epochs: Epoch[]) => void} */
  function show(samples, points, epochs) {
    const axis = isByStep() ? "step" : "time";
    const look = [axis, points.length, points.at(-1)?.time, epochs.length, colour("accent")].join();
    if (look === drawn) return;
    drawn = look;
    const data = (isByStep() ? withRisingSteps(samples) : samples).map((sample) => ({
      ...sample,
      x: sample.point[axis],
    }));
    canvas.setAttribute("aria-label", `${title} ${isByStep() ? "by step" : "over time"}`);
    latest.textContent = data.length ? format(data.at(-1).y) : "";
    blank.hidden = data.length > 0;
    if (data.length === 0) return close();
    marked = placeEpochs(points, epochs);
    chart ??= new Chart(canvas, {
      type: "line",
      data: { datasets: [{ fill: fromZero, clip: 4 }] },
      options: options(format, fromZero),
      plugins: [epochMarks(() => marked)],
    });
    // All charts span the whole job, however rarely a value is logged.
    const span = points.map((point) => point[axis]);
    const min = Math.min(...span);
    Object.assign(chart.options.scales.x, { min, max: Math.max(...span, min + 1) });
    Object.assign(chart.data.datasets[0], {
      data,
      pointRadius: data.length <= MOST_DOTS ? 2.5 : 0,
      pointBackgroundColor: colour("accent"),
      borderColor: colour("accent"),
      backgroundColor: colour("wash"),
    });
    chart.update();
  }

  function close() {
    chart?.destroy();
    chart = undefined;
  }
  return { element, show, close };
}

export function jobCharts() {
  const charts = SERIES.map(({ title, format }) => seriesChart(title, format));
  const samplesOf = (points, { field }) =>
    points.filter((point) => field in point).map((point) => ({ y: point[field], point }));
  const element = html(
    "div",
    { class: "charts" },
    charts.map((chart) => chart.element),
  );
  return {
    element,
    /** @type {(points: Point[], epochs: Epoch[]) => void} */
    show: (points, epochs) =>
      element.hidden ||
      charts.forEach((chart, i) => chart.show(samplesOf(points, SERIES[i]), points, epochs)),
    close: () => charts.forEach((chart) => chart.close()),
  };
}
