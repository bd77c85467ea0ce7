// What is known of one job. Each refresh asks only for what is new and what the link shows.
import { get, jobPath } from "../api.js";
import { MOST_RING_NODES } from "../graph/layout.js";
import { parameter, wholeParameter } from "../link.js";
import { assess, byConcern } from "./health.js";

export const KEPT_EVENTS = 1000;
const KEPT_EPOCHS = 1000;
const KEPT_LOGS = 2000;
// Past this, the points are fetched anew, since the coordinator has merged the old ones.
const MOST_POINTS = 4000;

const linkedView = () => ["epoch", "rank", "tab", "process"].map(parameter).join();

/** Crashes first, the latest of them first; then by rank, the latest process first. */
const byInterest = (a, b) =>
  b.failed - a.failed || (!a.failed && (a.rank ?? 0) - (b.rank ?? 0)) || b.revision - a.revision;

export class JobFeed {
  /** @type {import("../types.js").Job} */ job;
  /** @type {import("../types.js").Topology | undefined} */ topology;
  /** @type {import("../types.js").Plan | undefined} */ plan;
  /** @type {import("./health.js").Seat[]} By rank. */ seats = [];
  /** @type {import("./health.js").Seat[]} The most worrying first. */ ranked = [];
  /** @type {import("../types.js").Point[]} */ points = [];
  /** @type {import("../types.js").Epoch[]} */ epochs = [];
  /** @type {import("../types.js").JobEvent[]} Newest first. */ events = [];
  /** @type {import("../types.js").Log[]} Without their texts. */ logs = [];
  /** @type {import("../types.js").Log | undefined} The one that is shown. */ log;
  #path;
  #logRevision = 0;
  #fetchedView;
  #plannedSpec;

  /** @param {string} name */
  constructor(name) {
    this.#path = jobPath(name);
  }

  /** @returns {Promise<boolean>} False when the name now belongs to another job. */
  async refresh() {
    const after = this.points.length > MOST_POINTS ? 0 : (this.points.at(-1)?.time ?? 0);
    const [job, { workers }, metrics, { events }] = await Promise.all([
      get(this.#path),
      get(`${this.#path}/workers`),
      get(`${this.#path}/metrics`, { after }),
      get(`${this.#path}/events`, { after: this.events[0]?.id ?? 0, newestFirst: true }),
    ]);
    if (this.job && this.job.createTime !== job.createTime) return false;
    this.job = job;
    this.seats = assess(job, workers, this.seats);
    this.ranked = [...this.seats].sort(byConcern);
    this.points = [...(after ? this.points : []), ...metrics.points];
    const newest = this.epochs.at(-1)?.number ?? 0;
    this.epochs = [...this.epochs, ...metrics.epochs.filter(({ number }) => number > newest)].slice(
      -KEPT_EPOCHS,
    );
    this.events = [...events, ...this.events].slice(0, KEPT_EVENTS);
    this.#fetchedView = linkedView();
    await Promise.all([this.#fetchTopology(), this.#fetchPlan(), this.#fetchLogs()]);
    return true;
  }

  isBehindLink() {
    return this.#fetchedView !== linkedView();
  }

  /** @returns {import("../graph/panel.js").GraphInput} */
  graph() {
    const { topology, epochs, seats } = this;
    const opened = epochs.find(({ number }) => number === topology.epoch)?.time;
    return {
      topology,
      epochs,
      seats: topology.epoch === this.#liveEpoch() ? seats : undefined,
      focusRank: this.#focusRank(),
      seconds: (this.points.at(-1)?.time ?? 0) - opened,
    };
  }

  // The epochs that end a job, to take the mean and save it, have no graph worth a look.
  #liveEpoch() {
    return this.epochs.findLast(({ purpose }) => purpose === "train")?.number ?? 0;
  }

  #focusRank() {
    const isMixing = ({ status }) => ["slow", "active", "finished"].includes(status);
    return wholeParameter("rank") ?? this.ranked.find(isMixing)?.rank ?? 0;
  }

  async #fetchTopology() {
    const linked = this.epochs.find(({ number }) => number === wholeParameter("epoch"));
    const epoch = linked?.number ?? this.#liveEpoch();
    const fetchWith = (query) => get(`${this.#path}/topology`, { epoch, ...query });
    // A large graph is drawn one node's edges at a time, and a node's number depends on the epoch.
    const isKnown = epoch > 0 && this.topology?.epoch === epoch;
    const outline = isKnown ? this.topology : await fetchWith({ node: 0 });
    if (outline.members.length + outline.absent.length <= MOST_RING_NODES) {
      this.topology = await fetchWith({});
      return;
    }
    const rank = this.#focusRank();
    const node = Math.max(
      outline.members.findIndex(({ ranks }) => ranks.includes(rank)),
      0,
    );
    this.topology = isKnown || node > 0 ? await fetchWith({ node }) : outline;
  }

  async #fetchLogs() {
    if (parameter("tab") !== "logs") return;
    const known = new Map(this.logs.map((log) => [log.processId, log]));
    let page;
    do {
      page = await get(`${this.#path}/logs`, { after: this.#logRevision, brief: true });
      page.logs.forEach((log) => known.set(log.processId, log));
      this.logs = [...known.values()].sort(byInterest).slice(0, KEPT_LOGS);
      this.#logRevision = page.logs.at(-1)?.revision ?? this.#logRevision;
    } while (page.nextPageToken);
    const wanted =
      known.get(parameter("process")) ??
      this.logs.find(({ rank }) => rank === wholeParameter("rank")) ??
      this.logs[0];
    if (wanted && wanted.revision !== this.log?.revision) {
      [this.log] = (await get(`${this.#path}/logs`, { processId: wanted.processId })).logs;
    }
  }

  async #fetchPlan() {
    const spec = parameter("tab") === "plan" && JSON.stringify(this.job.spec);
    if (spec && spec !== this.#plannedSpec) {
      this.plan = await get(`${this.#path}/plan`);
      this.#plannedSpec = spec;
    }
  }
}
