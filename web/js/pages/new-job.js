// Creates a job, with a preview of its peer graph that follows the typing.
import { call, get } from "../api.js";
import { html } from "../dom.js";
import { graphPanel } from "../graph/panel.js";
import { jobForm } from "../job-form.js";
import { linkToJob } from "../link.js";
import { note } from "../widgets.js";

const TYPING_PAUSE_MS = 200;

/** @returns {import("../types.js").Page} */
export function newJobPage() {
  const form = jobForm();
  const defaults = note(
    "auto measures the links and the steps, and chooses how to average. ",
    "With a peer graph or another field of sync, the default is gossip.",
  );
  const problem = html("p", { class: "problem", role: "alert" });
  const create = html("button", { class: "primary" }, "Create job");
  const panel = graphPanel("Preview");
  /** @type {import("../graph/panel.js").GraphInput | undefined} */
  let graph;
  let timer;
  let edits = 0;
  let previewed = -1;

  const send = async (path) => call("POST", path, form.read());

  function showError(error) {
    const field = form.blame(error);
    problem.textContent = error && !field ? error.message : "";
    return field;
  }

  function show() {
    if (graph) panel.show(graph);
  }

  async function preview() {
    const edit = (previewed = edits);
    const answer = await send("topologies").catch((error) => error);
    if (edit !== edits) return;
    const failed = answer instanceof Error;
    if (answer.code === "unreachable") previewed = -1;
    showError(failed ? answer : undefined);
    panel.element.classList.toggle("stale", failed);
    if (!failed) graph = { topology: answer };
    show();
  }

  function oninput() {
    edits++;
    clearTimeout(timer);
    timer = setTimeout(preview, TYPING_PAUSE_MS);
  }

  async function onsubmit(event) {
    event.preventDefault();
    clearTimeout(timer);
    previewed = ++edits;
    create.disabled = true;
    try {
      location.hash = linkToJob((await send("jobs")).name);
    } catch (error) {
      showError(error)?.focus();
    }
    create.disabled = false;
  }

  // The choices are asked for each time, so that being signed out or disconnected shows here too.
  async function refresh() {
    form.offer(await get("choices"));
    if (previewed < 0) await preview();
  }

  function close() {
    clearTimeout(timer);
    panel.close();
  }

  const element = html(
    "div",
    { class: "page" },
    html("header", { class: "heading" }, html("h1", {}, "New job")),
    html(
      "div",
      { class: "columns" },
      html("form", { class: "card", oninput, onsubmit }, form.element, defaults, problem, create),
      panel.element,
    ),
  );
  return { title: "New job", element, refresh, show, close };
}
