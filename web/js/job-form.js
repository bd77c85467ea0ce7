// The fields of a new job, with a box for all the others as JSON.
import { SYNC_FIELDS, fieldSet, isObject, pathOf } from "./fields.js";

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

/** @type {import("./fields.js").Field[]} */
const FIELDS = [
  { path: "name", label: "Name", hint: "my-job" },
  { path: "workers", label: "Workers", hint: "8", isNumber: true },
  ...SYNC_FIELDS,
  { path: "topology.graph", label: "Peer graph", hint: "default (exponential)", choices: GRAPHS },
  { path: "topology.peers", label: "Peers a round", hint: "1", isNumber: true },
  { path: "sync.group.size", label: "Replicas a group", hint: "default", isNumber: true },
  { path: "minWorkers", label: "Pause below", hint: "1", isNumber: true },
  { path: "output", label: "Output folder", hint: "none" },
  { path: "checkpoint.every", label: "Steps a checkpoint", hint: "none", isNumber: true },
  {
    path: "rest",
    label: "Other fields, or a whole job, as JSON",
    hint: '{"grid": {"axes": ["data", "pipe"], "dims": [4, 2]}}',
    isLong: true,
  },
];
const STARTING_VALUES = { name: "my-job", workers: 8 };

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

export function jobForm() {
  const fields = fieldSet(FIELDS);
  const rest = fields.find("rest");

  /** The fields win over the JSON. @throws {SyntaxError} */
  const read = () => fields.readInto({ ...STARTING_VALUES, ...parseRest(rest.input.value) });

  function entryAtFault(error) {
    const path = error.code === "already_exists" ? "name" : pathOf(error);
    const entry = fields.find(path);
    if (!entry) return error.code === undefined || path ? rest : undefined;
    return entry.input.value || !rest.input.value.trim() ? entry : rest;
  }

  /**
   * @param {Error & {code?: string}} [error] Without one, all fields are cleared of blame.
   * @returns {HTMLElement | undefined} The field at fault, if the error is about one.
   */
  function blame(error) {
    const faulty = error && entryAtFault(error);
    fields.blame(faulty, error);
    return faulty?.input;
  }

  return { element: fields.element, offer: fields.offer, read, blame };
}
