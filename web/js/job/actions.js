// Resize, change the sync and cancel, each behind a dialog that shows the coordinator's refusal.
import { call, get, jobPath } from "../api.js";
import { html } from "../dom.js";
import { SYNC_FIELDS, fieldSet } from "../fields.js";
import { note } from "../widgets.js";
import { hasEnded } from "./health.js";

const OUTER_FIELDS = [
  { path: "sync.outer.every", label: "Rounds an outer step", hint: "default", isNumber: true },
  { path: "sync.outer.lr", label: "Outer rate", hint: "default", isNumber: true },
  { path: "sync.outer.momentum", label: "Outer momentum", hint: "default", isNumber: true },
];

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
function syncDialog(name, onDone) {
  const fields = fieldSet([...SYNC_FIELDS, ...OUTER_FIELDS]);
  const algorithm = fields.find("sync.algorithm").input;
  // One algorithm's settings may be refused by the next.
  algorithm.onchange = () => fields.fillFrom({ sync: { algorithm: algorithm.value } });
  const element = dialog({
    title: `Change how ${name} averages`,
    body: [note("The workers keep their state, and go on in a new epoch."), fields.element],
    confirm: html("button", { class: "primary" }, "Change"),
    act: () => call("PATCH", jobPath(name), fields.readInto({ sync: {} })).then(onDone),
  });

  /** @param {import("../types.js").Spec} spec */
  async function open(spec) {
    try {
      fields.offer(await get("choices"));
    } catch {
      // The next refresh says that the coordinator is away, or asks for the token.
      return onDone();
    }
    fields.fillFrom(spec);
    element.showModal();
  }
  return { element, open };
}

/** @param {string} name @param {() => void} onDone */
export function jobActions(name, onDone) {
  /** @type {import("../types.js").Spec} */
  let spec;
  const syncing = syncDialog(name, onDone);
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
    size.value = spec.workers;
    resizing.showModal();
    size.select();
  }
  const buttons = html(
    "div",
    { class: "actions", hidden: true },
    html("button", { onclick: () => syncing.open(spec) }, "Sync…"),
    html("button", { onclick: askSize }, "Resize…"),
    html("button", { onclick: () => cancelling.showModal() }, "Cancel…"),
  );

  /** @param {import("../types.js").Job} job */
  function show(job) {
    spec = job.spec;
    buttons.hidden = hasEnded(job);
  }
  const dialogs = [syncing.element, resizing, cancelling];
  return { element: html("div", { class: "actions" }, buttons, dialogs), show };
}
