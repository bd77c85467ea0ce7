// Resize and cancel, each behind a dialog that shows the coordinator's refusal.
import { call, jobPath } from "../api.js";
import { html } from "../dom.js";
import { note } from "../widgets.js";
import { hasEnded } from "./health.js";

/** @param {{title: string, body: import("../dom.js").Child, confirm: HTMLButtonElement, act: () => Promise<void>}} parts */
function dialog({ title, body, confirm, act }) {
  const problem = html("p", { class: "problem", role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act();
      element.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    confirm.disabled = false;
  }
  const back = html("button", { type: "button", onclick: () => element.close() }, "Go back");
  const element = html(
    "dialog",
    { "aria-label": title, onclose: () => (problem.textContent = "") },
    html(
      "form",
      { onsubmit },
      html("h2", {}, title),
      body,
      problem,
      html("div", { class: "actions" }, back, confirm),
    ),
  );
  return element;
}

/** @param {string} name @param {() => void} onDone */
export function jobActions(name, onDone) {
  let workers = 0;
  const size = html("input", { id: "size", type: "number", min: 1, required: true });
  const resizing = dialog({
    title: `Resize ${name}`,
    body: [
      note("Growing frees ranks for new workers. Shrinking stops the highest ranks."),
      html("div", { class: "field" }, html("label", { for: "size" }, "Workers"), size),
    ],
    confirm: html("button", { class: "primary" }, "Resize"),
    act: () => call("PATCH", jobPath(name), { workers: size.valueAsNumber }).then(onDone),
  });
  const cancelling = dialog({
    title: `Cancel ${name}?`,
    body: note("Its workers stop, and it cannot go on. Its record and output folder stay."),
    confirm: html("button", { class: "danger" }, "Cancel the job"),
    act: () => call("POST", `${jobPath(name)}:cancel`).then(onDone),
  });
  function askSize() {
    size.value = workers;
    resizing.showModal();
    size.select();
  }
  const buttons = html(
    "div",
    { class: "actions", hidden: true },
    html("button", { onclick: askSize }, "Resize…"),
    html("button", { onclick: () => cancelling.showModal() }, "Cancel…"),
  );

  /** @param {import("../types.js").Job} job */
  function show(job) {
    workers = job.spec.workers;
    buttons.hidden = hasEnded(job);
  }
  return { element: html("div", { class: "actions" }, buttons, resizing, cancelling), show };
}
