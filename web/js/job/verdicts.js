// The three answers that someone on call wants first: who died, who is slow, do replicas agree.
import { html } from "../dom.js";
import { bitRate, clock, count, figure, finePercent, percent } from "../format.js";
import { rankLink, rankLinks } from "../widgets.js";
import { coordinates, hasEnded, quantile } from "./health.js";

/** @typedef {import("./feed.js").JobFeed} JobFeed */
/** @typedef {import("../dom.js").Child} Child */
/** @typedef {{tone: "good" | "warning" | "bad" | "neutral", headline: Child, detail: Child}} Verdict */

const HEAVY_WAIT = 0.3;
const CLOSE_AGREEMENT = 0.05;
const WIDE_DISAGREEMENT = 0.25;

const withStatus = (feed, ...statuses) =>
  feed.ranked.filter(({ status }) => statuses.includes(status));

/** "Rank 3 is", "Ranks 3, 5 are". */
function subject(seats, one, several) {
  const links = rankLinks(
    seats.map(({ rank }) => rank),
    4,
  );
  return seats.length === 1 ? ["Rank ", links, ` ${one}`] : ["Ranks ", links, ` ${several}`];
}

/** @param {JobFeed} feed @returns {Verdict} */
function membership(feed) {
  const { job, seats, events } = feed;
  const lost = withStatus(feed, "lost");
  const awaited = withStatus(feed, "missing", "joining");
  const present = withStatus(feed, "active", "slow", "finished").length;
  const tally = `${count(present)} of ${count(seats.length)} ${hasEnded(job) ? "finished" : "live"}`;
  if (lost.length) {
    const { rank, worker } = lost[0];
    const detail = `${tally}. Rank ${rank} on ${worker.host}: ${worker.detail}.`;
    return { tone: "bad", headline: subject(lost, "is lost", "are lost"), detail };
  }
  if (hasEnded(job)) {
    const tone = present === seats.length ? "good" : "warning";
    return { tone: present ? tone : "neutral", headline: tally, detail: `Job ${job.state}.` };
  }
  const healing = withStatus(feed, "healing");
  if (healing.length && !withStatus(feed, "missing").length) {
    const detail = subject(healing, "is healing.", "are healing.");
    return { tone: "warning", headline: tally, detail };
  }
  if (awaited.length) {
    const tone = job.state === "pending" ? "neutral" : "warning";
    return {
      tone,
      headline: tally,
      detail: subject(awaited, "is not training yet.", "are not training yet."),
    };
  }
  const loss = events.find(({ kind }) => kind === "lost");
  const detail = loss
    ? ["The last loss was rank ", rankLinks(loss.ranks), `, at ${clock(loss.time)}.`]
    : "No recent losses.";
  return { tone: "good", headline: tally, detail };
}

/** @param {JobFeed} feed @returns {Verdict} */
function pace(feed) {
  const slow = withStatus(feed, "slow");
  const others = withStatus(feed, "active");
  if (!slow.length && !others.some((seat) => seat.pace.rate > 0 || seat.pace.wait > 0)) {
    return { tone: "neutral", headline: "Not training", detail: "No worker reports any steps." };
  }
  const wait = quantile(
    others.map((seat) => seat.pace.wait),
    0.5,
  );
  if (slow.length) {
    const { rank, slowdown, worker } = slow[0];
    const how = Number.isFinite(slowdown)
      ? `needs ${slowdown.toFixed(1)}× as long for a step`
      : "holds the job up";
    const detail = `Rank ${rank} on ${worker.host} ${how}. The others wait ${percent(wait)} of their time.`;
    return { tone: "warning", headline: subject(slow, "is slow", "are slow"), detail };
  }
  const detail = `${figure(feed.job.progress.stepsPerSecond)} steps/s. Workers wait ${percent(wait)} of their time`;
  const slowLinks = feed.job.sync.links.filter((link) => link.slow);
  if (slowLinks.length) {
    const [{ host, bytesPerSecond }] = slowLinks;
    const others = slowLinks.length - 1;
    return {
      tone: "warning",
      headline: others
        ? `The links of ${host} and ${count(others)} more are slow`
        : `The link of ${host} is slow`,
      detail: `${host} has ${bitRate(bytesPerSecond)}. ${detail}.`,
    };
  }
  if (wait >= HEAVY_WAIT) {
    return {
      tone: "warning",
      headline: "Everyone waits",
      detail: `${detail}, and none stands out. Look at the links.`,
    };
  }
  return { tone: "good", headline: "Nobody is slow", detail: `${detail}.` };
}

/** Whether the ranks that train, or have trained to the end, hold one copy of the model. */
function isAlone(feed) {
  const { grid } = feed.job.spec;
  const replicas = withStatus(feed, "active", "slow", "finished").map(
    ({ rank }) => coordinates(grid, rank)[grid.axes.indexOf("data")],
  );
  return new Set(replicas).size === 1;
}

/** @param {JobFeed} feed @returns {Verdict} */
function agreement(feed) {
  const { job } = feed;
  const training = withStatus(feed, "active", "slow");
  const isBroken = ({ worker }) =>
    worker.values.some(({ name, value }) => name === "loss" && !Number.isFinite(value));
  const broken = training.filter(isBroken);
  if (broken.length) {
    return {
      tone: "bad",
      headline: subject(broken, "has diverged", "have diverged"),
      detail: "The loss is not finite.",
    };
  }
  if (isAlone(feed)) {
    return { tone: "neutral", headline: "One replica", detail: "It has no other to agree with." };
  }
  if (job.state === "succeeded") {
    const detail = `They were ${finePercent(job.result?.disagreement ?? 0)} apart before the final mean.`;
    return { tone: "good", headline: "Replicas were averaged", detail };
  }
  if (training.length && job.traits.lockStep) {
    return { tone: "good", headline: "Replicas agree", detail: "All-reduce keeps them identical." };
  }
  if (!training.some(({ worker }) => worker.disagreement > 0)) {
    return {
      tone: "neutral",
      headline: "Nothing to compare",
      detail: "No worker reports a distance to its peers.",
    };
  }
  const { worker } = training.reduce((a, b) =>
    b.worker.disagreement > a.worker.disagreement ? b : a,
  );
  const detail = [
    "The furthest, rank ",
    rankLink(worker.rank),
    `, is ${finePercent(worker.disagreement)} of its norm away from its peers.`,
  ];
  if (worker.disagreement >= WIDE_DISAGREEMENT)
    return { tone: "bad", headline: "Replicas disagree", detail };
  if (worker.disagreement >= CLOSE_AGREEMENT)
    return { tone: "warning", headline: "Replicas are drifting", detail };
  return { tone: "good", headline: "Replicas agree", detail };
}

/** @param {JobFeed} feed */
export function verdicts(feed) {
  return Object.entries({ Workers: membership, Pace: pace, Agreement: agreement }).map(
    ([topic, judge]) => {
      const { tone, headline, detail } = judge(feed);
      return html(
        "section",
        { class: "card verdict", "data-tone": tone, "aria-label": topic },
        html("span", { class: "topic" }, topic),
        html("h2", {}, headline),
        html("p", { class: "note" }, detail),
      );
    },
  );
}
