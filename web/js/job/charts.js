// Loss, throughput, waiting and disagreement over time, with a line where each epoch opened.
/* global Chart */
import { html } from "../dom.js";
import { clock, figure, finePercent, percent } from "../format.js";

const SERIES = [
  { title: "Loss", field: "loss", format: figure },
  { title: "Steps a second", field: "stepsPerSecond", format: figure },
  { title: "Time spent waiting", field: "waitShare", format: percent },
  { title: "Disagreement", field: "disagreement", format: finePercent },
];
const EPOCH_LABEL_PIXELS = 52;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** @param {() => import("../types.js").Epoch[]} epochs */
const epochMarks = (epochs) => ({
  id: "epochs",
  beforeDatasetsDraw({ ctx, chartArea: { left, right, top, bottom }, scales }) {
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("muted");
    ctx.font = "10px system-ui, sans-serif";
    ctx.textAlign = "center";
    ctx.setLineDash([2, 3]);
    let labelled = Infinity;
    for (const { number, time } of [...epochs()].reverse()) {
      const x = Math.round(scales.x.getPixelForValue(time)) + 0.5;
      if (x < left || x > right) continue;
      ctx.stroke(new Path2D(`M${x} ${top}V${bottom}`));
      if (labelled - x < EPOCH_LABEL_PIXELS) continue;
      ctx.fillText(`epoch ${number}`, Math.min(x, right - EPOCH_LABEL_PIXELS / 3), top - 5);
      labelled = x;
    }
    ctx.restore();
  },
});

function options(format) {
  const ticks = { color: () => colour("muted"), font: { size: 11 }, maxRotation: 0 };
  const title = ([{ raw }]) =>
    `${clock(raw.x)} · step ${raw.point.step} · epoch ${raw.point.epoch}`;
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
        ticks: { ...ticks, align: "inner", callback: clock },
      },
      y: {
        beginAtZero: true,
        grid: { color: () => colour("line"), drawBorder: false, tickLength: 0 },
        ticks: { ...ticks, padding: 6, maxTicksLimit: 5, callback: (value) => format(value) },
      },
    },
  };
}

function seriesChart({ title, field, format }) {
  const canvas = html("canvas", { role: "img", "aria-label": `${title} over time` });
  const latest = html("strong");
  const blank = html("p", { class: "note" }, "No figures yet");
  const element = html(
    "figure",
    { class: "card chart" },
    html("figcaption", {}, title, latest),
    html("div", { class: "plot" }, canvas, blank),
  );
  let chart;
  let marked = [];

  function show(points, epochs) {
    const data = points
      .filter((point) => field in point)
      .map((point) => ({ x: point.time, y: point[field], point }));
    latest.textContent = data.length ? format(data.at(-1).y) : "";
    blank.hidden = data.length > 1;
    if (data.length < 2) return close();
    marked = epochs;
    chart ??= new Chart(canvas, {
      type: "line",
      data: { datasets: [{ fill: true }] },
      options: options(format),
      plugins: [epochMarks(() => marked)],
    });
    Object.assign(chart.data.datasets[0], {
      data,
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
  const charts = SERIES.map(seriesChart);
  const element = html(
    "div",
    { class: "charts" },
    charts.map((chart) => chart.element),
  );
  return {
    element,
    /** @type {(points: import("../types.js").Point[], epochs: import("../types.js").Epoch[]) => void} */
    show: (points, epochs) =>
      element.hidden || charts.forEach((chart) => chart.show(points, epochs)),
    close: () => charts.forEach((chart) => chart.close()),
  };
}
