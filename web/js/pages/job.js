// One job: verdicts, heals and the sync, the graph beside the charts or a worker, and tabs.
import { html, render } from "../dom.js";
import { duration, figure } from "../format.js";
import { graphPanel } from "../graph/panel.js";
import { jobActions } from "../job/actions.js";
import { jobCharts } from "../job/charts.js";
import { JobFeed } from "../job/feed.js";
import { healList } from "../job/heals.js";
import { hasEnded } from "../job/health.js";
import { inspector } from "../job/inspector.js";
import { loggedCharts } from "../job/logged.js";
import { resultNotice } from "../job/result.js";
import { syncSummary } from "../job/sync.js";
import { jobTabs } from "../job/tabs.js";
import { verdicts } from "../job/verdicts.js";
import { adjust, wholeParameter } from "../link.js";
import { badge, note, steps } from "../widgets.js";

/** @param {import("../types.js").Job} job */
function summary(job) {
  const { step, totalSteps, stepsPerSecond } = job.progress;
  const isAdvancing = job.state === "running" && stepsPerSecond > 0 && totalSteps > step;
  const { accuracy, loss } = (job.state === "succeeded" && job.spec.model && job.result) || {};
  const parts = [
    job.progress.totalSteps ? steps(job) : ["step ", steps(job)],
    isAdvancing && `${duration((totalSteps - step) / stepsPerSecond)} left`,
    loss !== undefined && `final loss ${figure(loss)}`,
    accuracy > 0 && `accuracy ${figure(100 * accuracy)}%`,
    loss !== undefined && (job.result.scoredOn === "test" ? "on test data" : "on training data"),
    [job.sync.inForce.algorithm, job.backend && ` on ${job.backend}`],
  ];
  return [badge(job.state), parts.map((part) => part && html("span", { class: "note" }, part))];
}

/** @param {import("../types.js").Job} job */
function reason(job) {
  return [
    job.reason && html("p", { class: "notice", "data-state": job.state }, job.reason),
    hasEnded(job) && resultNotice(job),
    job.state === "pending" &&
      !job.spec.launch &&
      note(
        html("code", {}, `rumor invite ${job.name}`),
        " prints the line that starts a machine's workers.",
      ),
  ];
}

/**
 * @param {string} name
 * @param {() => void} refreshNow
 * @returns {import("../types.js").Page}
 */
export function jobPage(name, refreshNow) {
  let feed = new JobFeed(name);
  let isClosed = false;
  const status = html("div", { class: "summary" }, note("Loading…"));
  const notices = html("div", { class: "notices" });
  const verdictRow = html("div", { class: "verdicts" });
  const heals = html("section", { class: "card heals", "aria-label": "Heals" });
  const sync = html("section", { class: "card sync", "aria-label": "Sync" });
  const worker = html("section", { class: "card inspector", "aria-label": "Worker" });
  const actions = jobActions(name, refreshNow);
  const panel = graphPanel("Peer graph");
  const charts = jobCharts();
  const logged = loggedCharts(name);
  const tabs = jobTabs();
  const body = html(
    "div",
    { class: "page", hidden: true },
    notices,
    verdictRow,
    heals,
    sync,
    html("div", { class: "columns" }, panel.element, worker, charts.element),
    logged.element,
    tabs.element,
  );

  function draw() {
    if (!feed.topology || isClosed) return;
    const rank = wholeParameter("rank");
    const selected = rank === null ? undefined : feed.seats[rank];
    body.hidden = false;
    worker.hidden = !selected;
    charts.element.hidden = Boolean(selected);
    render(status, summary(feed.job));
    render(notices, reason(feed.job));
    render(verdictRow, verdicts(feed));
    render(heals, healList(feed));
    render(sync, syncSummary(feed));
    render(worker, selected && inspector(feed, selected));
    actions.show(feed.job);
    panel.show(feed.graph());
    tabs.show(feed);
    charts.show(feed.points, feed.epochs);
    logged.show(feed);
  }

  async function refresh() {
    if (!(await feed.refresh())) {
      feed = new JobFeed(name);
      await feed.refresh();
    }
    draw();
  }

  function show() {
    draw();
    if (feed.isBehindLink()) refreshNow();
  }

  function onKey(event) {
    const isForUs = !event.target.closest("dialog, input");
    if (event.key === "Escape" && isForUs) adjust({ rank: null });
  }

  function close() {
    isClosed = true;
    removeEventListener("keydown", onKey);
    panel.close();
    charts.close();
    logged.close();
  }

  addEventListener("keydown", onKey);
  worker.addEventListener("click", ({ target }) => {
    if (target.closest(".to-log")) tabs.element.scrollIntoView();
  });
  const element = html(
    "div",
    { class: "page" },
    html("header", { class: "heading" }, html("h1", {}, name), status, actions.element),
    body,
  );
  return { title: name, element, refresh, show, close };
}
