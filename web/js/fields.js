// Form fields for parts of a job: reads them as a spec, and puts each refusal beside its field.
import { html } from "./dom.js";

/**
 * An empty field is left out, so the coordinator supplies the defaults and does all the checking.
 * @typedef {{path: string, label: string, hint?: string, isNumber?: boolean, isLong?: boolean,
 *   choices?: string[]}} Field
 * @typedef {Field & {input: HTMLInputElement, problem: HTMLElement}} Entry
 */

/** @type {Field[]} The coordinator offers the empty choices. */
export const SYNC_FIELDS = [
  { path: "sync.algorithm", label: "Algorithm", choices: [] },
  { path: "sync.wire", label: "Wire format", choices: [] },
  { path: "sync.every", label: "Steps a round", hint: "default", isNumber: true },
  { path: "sync.staleness", label: "Staleness", hint: "default", isNumber: true },
  { path: "sync.fragments", label: "Fragments of gossip", hint: "default", isNumber: true },
  { path: "sync.outer.kind", label: "Outer step", choices: ["slowmo", "nesterov", "local"] },
];

const LEADING_PATH = /^([\w.[\]]+): /;
const NUMBER = /^\d*\.?\d+(e-?\d+)?$/;

export const isObject = (value) => value?.constructor === Object;

/** The field that a refusal names. @param {Error} error */
export const pathOf = ({ message }) => message.match(LEADING_PATH)?.[1];

/** @param {string[]} choices */
const options = (choices, unset = "default") => [
  html("option", { value: "" }, unset),
  ...choices.map((choice) => html("option", {}, choice)),
];

/** @param {Field} field */
function control({ path, hint, choices, isNumber, isLong }) {
  const common = {
    id: path,
    name: path,
    "aria-describedby": `${path}-problem`,
    spellcheck: "false",
  };
  if (isLong) return html("textarea", { ...common, rows: 5, placeholder: hint });
  if (choices) return html("select", common, options(choices, hint));
  return html("input", {
    ...common,
    placeholder: hint,
    inputmode: isNumber && "decimal",
    autocomplete: "off",
  });
}

function setPath(spec, path, value) {
  const keys = path.split(".");
  const last = keys.pop();
  const parent = keys.reduce((at, key) => (at[key] = isObject(at[key]) ? at[key] : {}), spec);
  parent[last] = value;
}

/** @param {Field[]} fields */
export function fieldSet(fields) {
  /** @type {Entry[]} */
  const entries = fields.map((field) => ({
    ...field,
    input: control(field),
    problem: html("p", { class: "problem", id: `${field.path}-problem`, "aria-live": "polite" }),
  }));

  /** The entry of that path, or the first below it. @param {string | undefined} path */
  const find = (path) =>
    entries.find((entry) => entry.path === path || entry.path.startsWith(`${path}.`));

  /** @param {import("./types.js").Choices} choices Only the first offer counts. */
  function offer({ algorithms, wires }) {
    const names = algorithms.map(({ algorithm }) => algorithm);
    const offers = {
      "sync.algorithm": options(names, `default (${names[0]})`),
      "sync.wire": options(wires),
    };
    for (const { path, input } of entries) {
      if (offers[path] && input.length === 1) input.replaceChildren(...offers[path]);
    }
  }

  /** Puts what is filled in into `spec`, and returns that. */
  function readInto(spec) {
    for (const { path, input, isNumber, isLong } of entries) {
      const text = input.value.trim();
      if (text && !isLong) setPath(spec, path, isNumber && NUMBER.test(text) ? Number(text) : text);
    }
    return spec;
  }

  function fillFrom(spec) {
    for (const { path, input } of entries) {
      input.value = path.split(".").reduce((at, key) => at?.[key], spec) ?? "";
    }
  }

  /** @param {Entry} [faulty] Without one, all are cleared of blame. @param {Error} [error] */
  function blame(faulty, error) {
    for (const entry of entries) {
      entry.input.setAttribute("aria-invalid", entry === faulty);
      entry.problem.textContent = "";
    }
    if (faulty) {
      // A field's label stands in for the path that the message starts with.
      faulty.problem.textContent = error.message.replace(faulty.isLong ? "" : LEADING_PATH, "");
    }
  }

  const element = html(
    "div",
    { class: "fields" },
    entries.map(({ path, label, input, problem, isLong }) =>
      html(
        "div",
        { class: isLong ? "field long" : "field" },
        html("label", { for: path }, label),
        input,
        problem,
      ),
    ),
  );
  return { element, find, offer, readInto, fillFrom, blame };
}
