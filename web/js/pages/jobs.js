// The list of jobs, with those that need attention first.
import { get } from "../api.js";
import { html, render } from "../dom.js";
import { clock, count, figure, percent } from "../format.js";
import { hasEnded } from "../job/health.js";
import { linkToJob } from "../link.js";
import { badge, emptyState, filterBox, matches, note, steps, table } from "../widgets.js";

/** @typedef {import("../types.js").Job} Job */

/** @param {Job} job */
const isShort = (job) => job.state === "running" && job.progress.live < job.spec.workers;

/** @param {Job} job */
const urgency = (job) => (job.state === "paused" || isShort(job) ? 2 : hasEnded(job) ? 0 : 1);

/** @param {Job} job */
function workers(job) {
  if (hasEnded(job)) return count(job.spec.workers);
  const text = `${count(job.progress.live)} of ${count(job.spec.workers)}`;
  return html("span", { class: isShort(job) && "problem" }, text);
}

/** @type {(cell: (job: Job) => string) => (job: Job) => string} */
const whileRunning = (cell) => (job) => (job.state === "running" ? cell(job) : "–");

const COLUMNS = [
  {
    title: "Job",
    cell: (job) => html("a", { href: linkToJob(job.name), class: "strong" }, job.name),
  },
  {
    title: "State",
    cell: (job) => [badge(job.state), job.reason && note(job.reason)],
    kind: "prose",
  },
  { title: "Workers", cell: workers, kind: "number" },
  { title: "Step", cell: steps },
  { title: "Loss", cell: (job) => figure(job.progress.loss), kind: "number" },
  {
    title: "Steps/s",
    cell: whileRunning((job) => figure(job.progress.stepsPerSecond)),
    kind: "number",
  },
  {
    title: "Waiting",
    cell: whileRunning((job) => percent(job.progress.waitShare)),
    kind: "number",
  },
  { title: "Created", cell: (job) => clock(job.createTime), kind: "number" },
];

async function fetchJobs() {
  const jobs = [];
  let pageToken = "";
  do {
    const page = await get("jobs", { pageToken });
    jobs.push(...page.jobs);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return jobs.sort((a, b) => urgency(b) - urgency(a) || b.createTime - a.createTime);
}

/** @returns {import("../types.js").Page} */
export function jobsPage() {
  /** @type {Job[] | undefined} */
  let jobs;
  const filter = filterBox("Filter jobs", show);
  const list = html("section", { class: "card" }, note("Loading…"));

  function show() {
    if (!jobs) return;
    const found = jobs.filter((job) => matches(filter.value, [job.name, job.state]));
    filter.hidden = jobs.length === 0;
    if (jobs.length === 0) {
      render(
        list,
        emptyState(
          "No jobs yet",
          html("a", { href: "#/new" }, "Create one here"),
          ", or run ",
          html("code", {}, `rumor submit job.yaml --coordinator ${location.origin}`),
        ),
      );
    } else {
      render(list, found.length ? table(COLUMNS, found) : note("No job matches."));
    }
  }

  async function refresh() {
    jobs = await fetchJobs();
    show();
  }

  const element = html(
    "div",
    { class: "page" },
    html(
      "header",
      { class: "heading" },
      html("h1", {}, "Jobs"),
      html(
        "div",
        { class: "actions" },
        filter,
        html("a", { class: "button primary", href: "#/new" }, "New job"),
      ),
    ),
    list,
  );
  return { title: "Jobs", element, refresh, show };
}
