// The fields of a new job: reads them as a spec, and puts each refusal beside its field.
import { html } from "./dom.js";

const GRAPHS = [
  "exponential",
  "exact",
  "ring",
  "complete",
  "linear",
  "two-way-exponential",
  "bipartite-exponential",
  "bipartite-linear",
];

// An empty field is left out, so the coordinator supplies the defaults and does all the checking.
const FIELDS = [
  { path: "name", label: "Name", hint: "my-job" },
  { path: "workers", label: "Workers", hint: "8", isNumber: true },
  { path: "topology.graph", label: "Peer graph", choices: GRAPHS },
  { path: "topology.peers", label: "Peers a round", hint: "1", isNumber: true },
  { path: "sync.algorithm", label: "Algorithm", choices: [] },
  { path: "sync.every", label: "Steps a round", hint: "1", isNumber: true },
  { path: "sync.staleness", label: "Staleness", hint: "1", isNumber: true },
  { path: "sync.wire", label: "Wire format", choices: [] },
  { path: "sync.group.size", label: "Replicas a group", hint: "1", isNumber: true },
  { path: "minWorkers", label: "Pause below", hint: "1", isNumber: true },
  { path: "output", label: "Output folder", hint: "none" },
  { path: "checkpoint.every", label: "Steps a checkpoint", hint: "none", isNumber: true },
];
const REST = { path: "rest", label: "Other fields, or a whole job, as JSON" };
const STARTING_VALUES = { name: "my-job", workers: 8 };
const LEADING_PATH = /^([\w.[\]]+): /;

const isObject = (value) => value?.constructor === Object;

/** @param {string[]} choices The first is the default. There are none until they are offered. */
const options = (choices) => [
  html("option", { value: "" }, choices.length > 0 ? `default (${choices[0]})` : "default"),
  ...choices.map((choice) => html("option", {}, choice)),
];

function control({ path, hint, choices, isNumber }) {
  const common = {
    id: path,
    name: path,
    "aria-describedby": `${path}-problem`,
    spellcheck: "false",
  };
  if (path === REST.path) {
    const placeholder = '{"grid": {"axes": ["data", "pipe"], "dims": [4, 2]}}';
    return html("textarea", { ...common, rows: 5, placeholder });
  }
  if (choices) return html("select", common, options(choices));
  return html("input", {
    ...common,
    placeholder: hint,
    inputmode: isNumber && "numeric",
    autocomplete: "off",
  });
}

/** @param {string} text */
function parseRest(text) {
  let spec;
  try {
    spec = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw new SyntaxError(`This is not JSON (${error.message}). For YAML, use rumor submit.`);
  }
  if (!isObject(spec)) throw new SyntaxError("This must be a JSON object.");
  return spec;
}

function setPath(spec, path, value) {
  const keys = path.split(".");
  const last = keys.pop();
  const parent = keys.reduce((at, key) => (at[key] = isObject(at[key]) ? at[key] : {}), spec);
  parent[last] = value;
}

export function jobForm() {
  const entries = [...FIELDS, REST].map((field) => ({
    ...field,
    input: control(field),
    problem: html("p", { class: "problem", id: `${field.path}-problem`, "aria-live": "polite" }),
  }));
  const rest = entries.at(-1);

  /** @param {import("./types.js").Choices} choices Only the first offer counts. */
  function offer({ algorithms, wires }) {
    const offers = {
      "sync.algorithm": algorithms.map(({ algorithm }) => algorithm),
      "sync.wire": wires,
    };
    for (const { path, input } of entries) {
      if (offers[path] && input.length === 1) input.replaceChildren(...options(offers[path]));
    }
  }

  /** The fields win over the JSON. @throws {SyntaxError} */
  function read() {
    const spec = { ...STARTING_VALUES, ...parseRest(rest.input.value) };
    for (const { path, input, isNumber } of entries.slice(0, -1)) {
      const text = input.value.trim();
      if (text) setPath(spec, path, isNumber && /^\d+$/.test(text) ? Number(text) : text);
    }
    return spec;
  }

  function entryAtFault({ code, message }) {
    const path = code === "already_exists" ? "name" : message.match(LEADING_PATH)?.[1];
    const entry = entries.find((each) => each.path === path || each.path.startsWith(`${path}.`));
    if (!entry) return code === undefined || path ? rest : undefined;
    return entry.input.value || !rest.input.value.trim() ? entry : rest;
  }

  /**
   * @param {Error & {code?: string}} [error] Without one, all fields are cleared of blame.
   * @returns {HTMLElement | undefined} The field at fault, if the error is about one.
   */
  function blame(error) {
    const faulty = error && entryAtFault(error);
    for (const entry of entries) {
      entry.input.setAttribute("aria-invalid", entry === faulty);
      entry.problem.textContent = "";
    }
    if (faulty) {
      // A field's label stands in for the path that the message starts with.
      faulty.problem.textContent = error.message.replace(faulty === rest ? "" : LEADING_PATH, "");
    }
    return faulty?.input;
  }

  const element = html(
    "div",
    { class: "fields" },
    entries.map(({ path, label, input, problem }) =>
      html("div", { class: "field" }, html("label", { for: path }, label), input, problem),
    ),
  );
  return { element, offer, read, blame };
}
