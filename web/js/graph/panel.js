// The peer graph with its controls: rounds, epochs, picking a node, and the keys for them.
import { html, render, svg } from "../dom.js";
import { clock, count, counted, figure } from "../format.js";
import { adjust, linkWith, wholeParameter } from "../link.js";
import { drawGraph, glyph } from "./drawing.js";
import { HEIGHT, WIDTH, layOut } from "./layout.js";
import { edgesOf, nodesOf } from "./model.js";

/**
 * `seats` is given for the live epoch only. `focusRank` says whose edges to draw when there are
 * too many for all, and `seconds` how long the epoch has run.
 * @typedef {{topology: import("../types.js").Topology, epochs?: import("../types.js").Epoch[],
 *   seats?: import("../job/health.js").Seat[], focusRank?: number, seconds?: number}} GraphInput
 */

const MOST_EDGES = 400;
const ROUND_MS = 900;
const KEYS_HELP =
  "Left and right step through the rounds, space plays them, up and down pick a node.";

/** @param {import("./model.js").GraphNode[]} nodes @param {boolean} hasTraffic */
function legend(nodes, hasTraffic) {
  const icon = (...shapes) =>
    svg("svg", { viewBox: "-10 -10 20 20", width: 18, height: 18 }, shapes);
  const key = (label, node) =>
    html(
      "li",
      {},
      icon(svg("g", { class: "node", "data-state": node.status }, glyph(node, 6.5))),
      label,
    );
  const arrow = (label, kind) =>
    html("li", {}, icon(svg("path", { class: kind, d: "M-9 0H9M4 -4L9 0 4 4" })), label);
  const size = nodes[0].ranks.length;
  return [
    [...new Set(nodes.map(({ status }) => status))].sort().map((status) => key(status, { status })),
    nodes.some(({ isPassive }) => isPassive) &&
      key("passive", { status: "active", isPassive: true }),
    size > 1 && key(`group of ${count(size)} ranks`, { status: "active", ranks: nodes[0].ranks }),
    hasTraffic && arrow("receiver waits", "hot"),
    nodes.some(({ status }) => status === "healing") && arrow("donates the state", "donates"),
  ];
}

/** @param {import("../types.js").Traits} traits */
const together = ({ overlaps }) => (overlaps ? "average in the background" : "all-reduce together");

/** @param {GraphInput} input */
function outline({ topology: { graph, nodes, period, contraction, traits } }) {
  if (!traits.usesGraph) return `${counted(nodes, "node")} that ${together(traits)}`;
  const mixing =
    contraction < 1e-6
      ? "gives the exact mean"
      : `leaves ${figure(contraction)} of the disagreement`;
  return `${graph} on ${counted(nodes, "node")}${nodes > 1 ? `; a period of ${counted(period, "round")} ${mixing}` : ""}`;
}

/** @param {import("../types.js").Epoch[]} epochs */
function epochOptions(epochs) {
  const option = ({ number, time, nodes, purpose }) =>
    html(
      "option",
      { value: number },
      `Epoch ${number} · ${clock(time)} · ${purpose === "train" ? counted(nodes, "node") : purpose}`,
    );
  return [html("option", { value: "" }, "Latest epoch"), epochs.map(option).reverse()];
}

/** @param {string} title */
export function graphPanel(title) {
  /** @type {GraphInput} */
  let input;
  /** @type {import("./model.js").GraphNode[]} */
  let nodes = [];
  let playing;

  const rounds = () => (input.topology.traits.usesGraph ? input.topology.rounds.length : 0);
  const nodeOf = (rank) => nodes.find(({ ranks }) => ranks.includes(rank));
  function linkedRound() {
    const round = wholeParameter("round");
    return round !== null && round < rounds() ? round : null;
  }

  function step(by) {
    if (rounds() > 1)
      adjust({ round: ((linkedRound() ?? (by > 0 ? -1 : 0)) + by + rounds()) % rounds() });
  }

  function setPlaying(isOn) {
    clearInterval(playing);
    playing = isOn ? setInterval(() => step(1), ROUND_MS) : undefined;
    play.textContent = isOn ? "Pause" : "Play";
    if (isOn) step(1);
  }

  function pick(by) {
    const from = nodeOf(wholeParameter("rank"))?.number ?? (by > 0 ? -1 : 0);
    const node = nodes.at((from + by) % nodes.length);
    adjust({ rank: node.seat?.rank ?? node.ranks[0] });
  }

  function onkeydown(event) {
    const action = {
      ArrowLeft: () => step(-1),
      ArrowRight: () => step(1),
      " ": () => setPlaying(!playing),
      ArrowUp: () => pick(-1),
      ArrowDown: () => pick(1),
    }[event.key];
    if (!action || !input || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  function onclick(event) {
    location.hash = linkWith({ rank: event.target.closest("[data-rank]")?.dataset.rank ?? null });
  }

  const stopThen = (action) => () => (setPlaying(false), action());
  const all = html("button", { onclick: stopThen(() => adjust({ round: null })) }, "All rounds");
  const play = html("button", { class: "play", onclick: () => setPlaying(!playing) }, "Play");
  const position = html("output", { "aria-live": "off" });
  const stepper = html(
    "div",
    { class: "stepper", hidden: true },
    all,
    html("button", { "aria-label": "Previous round", onclick: stopThen(() => step(-1)) }, "‹"),
    position,
    html("button", { "aria-label": "Next round", onclick: stopThen(() => step(1)) }, "›"),
    play,
  );
  const epoch = html("select", {
    "aria-label": "Epoch",
    hidden: true,
    onchange: () => (location.hash = linkWith({ epoch: epoch.value || null, round: null })),
  });
  const picture = svg("svg", {
    class: "graph",
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    tabindex: 0,
    role: "application",
    "aria-label": `${title}. ${KEYS_HELP}`,
    onclick,
    onkeydown,
  });
  const keys = html("ul", { class: "legend" });
  const about = html("p", { class: "note" });

  function showControls(round) {
    stepper.hidden = rounds() < 2;
    all.setAttribute("aria-pressed", round === null);
    position.textContent = round === null ? counted(rounds(), "round") : `round ${round}`;
    epoch.hidden = !input.epochs?.length;
    render(epoch, epochOptions(input.epochs ?? []));
    const value =
      wholeParameter("epoch") === input.topology.epoch ? String(input.topology.epoch) : "";
    if (epoch.value !== value && document.activeElement !== epoch) epoch.value = value;
  }

  /** @param {GraphInput} fresh */
  function show(fresh) {
    input = fresh;
    nodes = nodesOf(input.topology, input.seats);
    const round = linkedRound();
    const layout = layOut(nodes.length);
    const selected = nodeOf(wholeParameter("rank"))?.number;
    const focus = selected ?? nodeOf(input.focusRank)?.number ?? 0;
    const every = rounds() ? edgesOf(input.topology, round) : [];
    const isCrowded = rounds() > 0 && (layout.columns || every.length > MOST_EDGES);
    const own = isCrowded ? every.filter(({ src, dst }) => src === focus || dst === focus) : every;
    const edges = own.slice(0, MOST_EDGES);
    showControls(round);
    render(
      picture,
      drawGraph({
        nodes,
        edges,
        layout,
        seconds: input.seconds,
        selected: isCrowded ? focus : selected,
      }),
    );
    render(
      keys,
      legend(
        nodes,
        edges.some(({ waitSeconds }) => waitSeconds > 0),
      ),
    );
    render(
      about,
      outline(input),
      ".",
      isCrowded &&
        ` Showing ${own.length > edges.length ? `${MOST_EDGES} of ` : ""}the edges of node ${focus}; pick another for its own.`,
    );
  }

  const element = html(
    "section",
    { class: "card panel", "aria-label": title },
    html(
      "header",
      { class: "heading" },
      html("h2", {}, title),
      html("div", { class: "actions" }, stepper, epoch),
    ),
    picture,
    html("footer", {}, keys, about),
  );
  return { element, show, close: () => setPlaying(false) };
}
