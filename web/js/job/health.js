// Works out each rank's status, and above all who is slow.
//
// Steps a second cannot tell: workers that wait for a straggler all run at its pace. What sets it
// apart is its own time a step, the part that it does not spend blocked on peers.

/** @typedef {import("../types.js").Job} Job */
/** @typedef {import("../types.js").Worker} Worker */
/** @typedef {{rate: number, wait: number, timeMs: number}} Pace */
/**
 * A rank and whoever holds it. `slowdown` is its own time a step over that of a typical peer.
 * @typedef {{rank: number, status: string, worker?: Worker, pace?: Pace, slowdown?: number}} Seat
 */

/** Most worrying first. */
const STATUSES = ["lost", "slow", "missing", "healing", "joining", "stopped", "active", "finished"];
const SLOW_FACTOR = 1.5;
const NOTABLE_WAIT = 0.15;
// Older figures fade over this time, so that one hiccup accuses nobody.
const MEMORY_MS = 2000;

/** @param {Job} job */
export const hasEnded = (job) => ["succeeded", "failed", "cancelled"].includes(job.state);

/** @type {(a: Seat, b: Seat) => number} */
export const byConcern = (a, b) =>
  STATUSES.indexOf(a.status) - STATUSES.indexOf(b.status) ||
  (a.status === "slow" && b.slowdown - a.slowdown) ||
  a.rank - b.rank;

/** @param {number[]} values @param {number} share */
export const quantile = (values, share) =>
  Float64Array.from(values).sort()[Math.floor(share * (values.length - 1))];

/** @param {import("../types.js").Grid} grid @param {number} rank */
export function coordinates({ dims }, rank) {
  const indices = [];
  for (let axis = dims.length - 1, rest = rank; axis >= 0; axis--) {
    indices[axis] = rest % dims[axis];
    rest = Math.floor(rest / dims[axis]);
  }
  return indices;
}

/** One that takes no steps is either stuck itself or blocked by another. @param {Pace} pace */
export const ownSeconds = ({ rate, wait }) =>
  rate > 0 ? (1 - wait) / rate : wait < 0.5 ? Infinity : 0;

/** @param {Seat[]} peers Active ranks that do the same work. */
function markSlow(peers) {
  // The quicker quarter sets the standard, so that half a job on a bad host still shows.
  const usualSeconds = quantile(
    peers.map((seat) => ownSeconds(seat.pace)),
    0.25,
  );
  const usualRate = -quantile(
    peers.map((seat) => -seat.pace.rate),
    0.25,
  );
  const usualWait = -quantile(
    peers.map((seat) => -seat.pace.wait),
    0.25,
  );
  const leastWait = quantile(
    peers.map((seat) => seat.pace.wait),
    0,
  );
  for (const seat of peers) {
    const { rate, wait } = seat.pace;
    // One that waits a good deal itself only passes on the delay of another.
    const isWaitedFor = usualWait - wait >= NOTABLE_WAIT && wait - leastWait < NOTABLE_WAIT;
    const fallsBehind = rate > 0 && rate * SLOW_FACTOR <= usualRate;
    const slowdown = ownSeconds(seat.pace) / usualSeconds;
    if (slowdown >= SLOW_FACTOR && (isWaitedFor || fallsBehind)) {
      Object.assign(seat, { status: "slow", slowdown });
    }
  }
}

/** @param {Worker} worker @param {Seat} [before] @returns {Pace} */
function paceOf({ stepsPerSecond: rate, waitShare: wait }, before) {
  const timeMs = performance.now();
  if (!before?.pace?.rate || rate === 0) return { rate, wait, timeMs };
  const kept = Math.exp((before.pace.timeMs - timeMs) / MEMORY_MS);
  const blend = (old, fresh) => fresh + kept * (old - fresh);
  return { rate: blend(before.pace.rate, rate), wait: blend(before.pace.wait, wait), timeMs };
}

/** @param {Job} job @param {Worker} worker */
function statusOf(job, { state, detail, heal }) {
  if (hasEnded(job)) return detail.startsWith("the job ended") ? "stopped" : state;
  return heal && state !== "lost" ? "healing" : state;
}

/**
 * @param {Job} job
 * @param {Worker[]} workers
 * @param {Seat[]} before The last result.
 * @returns {Seat[]} By rank.
 */
export function assess(job, workers, before) {
  const { grid } = job.spec;
  const seats = Array.from({ length: job.spec.workers }, (_, rank) => ({
    rank,
    status: "missing",
  }));
  const stages = new Map();
  for (const worker of workers.filter(({ rank }) => rank < seats.length)) {
    const seat = Object.assign(seats[worker.rank], { worker, status: statusOf(job, worker) });
    if (seat.status === "active") {
      seat.pace = paceOf(worker, before[worker.rank]);
      const stage = coordinates(grid, worker.rank)[grid.axes.indexOf("pipe")];
      (stages.get(stage) ?? stages.set(stage, []).get(stage)).push(seat);
    }
  }
  stages.forEach(markSlow);
  return seats;
}
