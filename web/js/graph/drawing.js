// Draws nodes and edges as SVG. Status shows in shape and words as well as in colour.
import { svg } from "../dom.js";
import { bytes, duration, figure, percent } from "../format.js";
import { healedShare } from "../job/heals.js";
import { CENTRE, WIDTH, curve, towards } from "./layout.js";
import { donationsOf } from "./model.js";

/** @typedef {import("./model.js").GraphNode} GraphNode */
/** @typedef {import("./model.js").GraphEdge} GraphEdge */
/** @typedef {import("./layout.js").Layout} Layout */

const MOST_LABELLED_EDGES = 8;
const SHORTEST_LABELLED_EDGE = 170;
const MOST_CAPTIONED_NODES = 16;
const MOST_CALLOUTS = 12;
const MOST_DONATIONS = 64;
// An edge is at its hottest once its receiver has waited this share of the epoch.
const HOT_WAIT_SHARE = 0.1;

const isTroubled = ({ status }) => ["lost", "slow", "joining", "healing"].includes(status);

/** @param {GraphNode} node */
function caption({ status, seat }) {
  if (status === "slow" && Number.isFinite(seat.slowdown))
    return `slow, ${seat.slowdown.toFixed(1)}×`;
  if (status === "healing") return `healing, ${percent(healedShare(seat.worker.heal))}`;
  if (status === "active") return seat?.pace.wait >= 0.01 ? `waits ${percent(seat.pace.wait)}` : "";
  return status;
}

/** @param {GraphNode} node */
function describe({ number, ranks, status, isPassive, seat }) {
  const name = ranks.length > 1 ? `Node ${number} of ${ranks.length} ranks` : `Rank ${ranks[0]}`;
  return `${name}: ${status}${isPassive ? ", passive" : ""}${seat?.worker ? `, on ${seat.worker.host}` : ""}`;
}

/** The shapes of a node around (0, 0). @param {Partial<GraphNode>} node @param {number} r */
export function glyph({ status, isPassive, ranks }, r) {
  const shape = (shift) =>
    svg("rect", {
      class: "body",
      x: shift - r,
      y: -shift - r,
      width: 2 * r,
      height: 2 * r,
      rx: isPassive ? r / 4 : r,
    });
  const arm = r / 2.8;
  return [
    ranks?.length > 1 && shape(r / 4),
    shape(0),
    status === "lost" &&
      svg("path", {
        class: "cross",
        d: `M${-arm} ${-arm}L${arm} ${arm}M${arm} ${-arm}L${-arm} ${arm}`,
      }),
  ];
}

/** @param {GraphNode} node @param {Layout} layout @param {boolean} isSelected */
function drawNode(node, { spot, radius, columns }, isSelected) {
  const { x, y } = spot(node.number);
  const attributes = {
    class: node.mixes ? "node" : "node idle",
    transform: `translate(${x.toFixed(1)} ${y.toFixed(1)})`,
    "data-state": node.status,
    "data-rank": node.seat?.rank ?? node.ranks[0],
  };
  return svg(
    "g",
    attributes,
    svg("title", {}, describe(node)),
    isSelected && svg("circle", { class: "halo", r: 1.15 * radius + 3 }),
    glyph(node, radius),
    !columns &&
      node.status !== "lost" &&
      svg("text", { "font-size": Math.max(9, 0.72 * radius) }, node.number),
  );
}

/** @param {GraphNode[]} nodes @param {Layout} layout */
function ringCaptions(nodes, { spot, radius }) {
  return nodes
    .filter((node) => nodes.length <= MOST_CAPTIONED_NODES || isTroubled(node))
    .map((node) => {
      const own = spot(node.number);
      const { x, y } =
        nodes.length > 1
          ? towards(own, CENTRE, -radius - 12)
          : { x: own.x, y: own.y + radius + 14 };
      const anchor = Math.abs(x - CENTRE.x) < 20 ? "middle" : x < CENTRE.x ? "end" : "start";
      const text = node.status === "lost" ? `${node.number} lost` : caption(node);
      return svg(
        "text",
        { class: "caption", "data-state": node.status, x, y, "text-anchor": anchor },
        text,
      );
    });
}

/** @param {GraphNode[]} nodes @param {Layout} layout */
function rowCaptions(nodes, { spot, radius, columns }) {
  const stride = columns * Math.ceil(10 / radius);
  const starts = nodes
    .filter(({ number }) => number % stride === 0)
    .map(({ number }) =>
      svg(
        "text",
        { class: "caption", x: spot(0).x - radius - 8, y: spot(number).y, "text-anchor": "end" },
        number,
      ),
    );
  const placed = [];
  const callouts = nodes.filter(isTroubled).map((node) => {
    const own = spot(node.number);
    const [x, y] = [Math.min(own.x, WIDTH - 44), own.y - radius - 10];
    const isCrowded = placed.some(
      (other) => Math.abs(other.x - x) < 90 && Math.abs(other.y - y) < 16,
    );
    if (isCrowded || placed.length === MOST_CALLOUTS) return null;
    placed.push({ x, y });
    const attributes = {
      class: "caption callout",
      "data-state": node.status,
      x,
      y,
      "text-anchor": "middle",
    };
    return svg("text", attributes, `${node.number} ${caption(node)}`);
  });
  return [starts, callouts];
}

/** @param {GraphEdge} edge */
function edgeFigures({ weight, bytes: sent, waitSeconds, route }) {
  const traffic = sent === undefined ? [] : [bytes(sent), duration(waitSeconds)];
  return [figure(weight), ...traffic, ...(route ? [route.toUpperCase()] : [])].join(" · ");
}

/** @param {GraphEdge[]} edges @param {Layout} layout @param {number | undefined} selected @param {number} seconds */
function drawEdges(edges, layout, selected, seconds) {
  const notable = HOT_WAIT_SHARE * (seconds > 1 ? seconds : 1);
  const hottest = edges.reduce((most, edge) => Math.max(most, edge.waitSeconds ?? 0), notable);
  const isProminent = ({ src, dst }) =>
    selected === undefined || src === selected || dst === selected;
  const isLabelled = !layout.columns && edges.filter(isProminent).length <= MOST_LABELLED_EDGES;
  const labels = [];
  const lines = edges.map((edge) => {
    const { line, head, beside, length } = curve(layout, edge);
    const heat = ((edge.waitSeconds ?? 0) / hottest) ** 2;
    if (isLabelled && isProminent(edge) && length >= SHORTEST_LABELLED_EDGE) {
      labels.push(svg("text", { class: "edge-label", transform: beside }, edgeFigures(edge)));
    }
    const style = {
      "--heat": percent(heat),
      "--width": (0.7 + 1.2 * edge.weight + 1.4 * heat).toFixed(1),
    };
    return svg(
      "g",
      {
        class: isProminent(edge) ? "edge" : "edge faint",
        style,
        "data-edge": `${edge.src}>${edge.dst}`,
      },
      svg("title", {}, `${edge.src} → ${edge.dst}: ${edgeFigures(edge)}`),
      svg("path", { class: "line", d: line }),
      svg("path", { class: "head", d: head }),
    );
  });
  return [lines, labels];
}

/** @param {{src: number, dst: number}} donation @param {Layout} layout */
function drawDonation(donation, layout) {
  const { line, head } = curve(layout, donation);
  return svg(
    "g",
    { class: "donation", "data-donation": `${donation.src}>${donation.dst}` },
    svg("path", { class: "line", d: line }),
    svg("path", { class: "head", d: head }),
  );
}

/**
 * @param {{nodes: GraphNode[], edges: GraphEdge[], layout: Layout, selected?: number, seconds?: number}} scene
 *   `seconds` is how long the edges' totals have been counted.
 */
export function drawGraph({ nodes, edges, layout, selected, seconds }) {
  const drawn = nodes.map((node) => drawNode(node, layout, node.number === selected));
  const donations = donationsOf(nodes)
    .slice(0, MOST_DONATIONS)
    .map((donation) => drawDonation(donation, layout));
  return [
    svg("g", { class: layout.columns && "rows" }, drawn),
    svg("g", { class: layout.columns && "over" }, drawEdges(edges, layout, selected, seconds)),
    svg("g", {}, donations),
    svg("g", {}, (layout.columns ? rowCaptions : ringCaptions)(nodes, layout)),
  ];
}
