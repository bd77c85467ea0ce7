// What a job has really done, beside what was planned. A figure that is not known is left out.
import { html } from "../dom.js";
import { count, counted } from "../format.js";

/** @typedef {import("../types.js").Job} Job */

/** @param {Job} job */
function work({ result }) {
  const [done, planned, unit] =
    result.samples === undefined
      ? [result.replicaSteps, result.plannedReplicaSteps, "batches"]
      : [result.samples, result.plannedSamples, "samples"];
  if (done === undefined) return "";
  if (!planned) return `Trained on ${count(done)} ${unit}.`;
  const share = Math.floor((100 * done) / planned);
  return `Trained on ${count(done)} of ${count(planned)} planned ${unit} (${share}%).`;
}

/** @param {Job} job */
function workers({ result, spec }) {
  const parts = [
    result.workersFinished && `${count(result.workersFinished)} of ${count(spec.workers)} finished`,
    `${count(result.workersLost)} lost`,
    result.ranksNeverJoined && `${count(result.ranksNeverJoined)} never joined`,
    result.ranksNotReplaced && `${count(result.ranksNotReplaced)} not replaced`,
  ];
  return result.workersLost === undefined ? "" : `Workers: ${parts.filter(Boolean).join(", ")}.`;
}

/** @param {Job} job */
function model({ result, spec, state }) {
  const folder = spec.output.replace(/\/?$/, "/");
  if (spec.output && result.model.startsWith(folder)) return `The model is ${result.model}.`;
  if (result.model) {
    const remark = spec.output ? `NOT under the job's output, ${spec.output}` : "as there is no output";
    return `The model is ${result.model} on ${result.modelHost}, ${remark}.`;
  }
  const isMissing = state === "succeeded" && spec.output && result.workersLost !== undefined;
  return isMissing ? `The model was NOT written to ${spec.output}; the events say why.` : "";
}

/** @param {Job} job One that has ended. */
export function resultNotice(job) {
  const { result } = job;
  const sentences = [
    work(job),
    result.resumedStep !== undefined && `Resumed from step ${count(result.resumedStep)}.`,
    result.rewinds && `Went back to a checkpoint ${counted(result.rewinds, "time")}.`,
    workers(job),
    model(job),
  ];
  const text = sentences.filter(Boolean).join(" ");
  return job.epoch > 0 && text && html("p", { class: "notice result" }, text);
}
