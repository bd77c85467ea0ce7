// Where nodes stand and how edges bend: a ring while numbers fit in the nodes, then rows.

export const WIDTH = 640;
export const HEIGHT = 440;
export const MOST_RING_NODES = 64;
const RING_RADIUS = 176;
const ROWS_MARGIN = { left: 44, right: 12, top: 24, bottom: 8 };

/** @typedef {{x: number, y: number}} Spot */
/** @typedef {{radius: number, columns?: number, spot: (number: number) => Spot}} Layout */

export const CENTRE = { x: WIDTH / 2, y: HEIGHT / 2 };

/** @param {number} nodes @returns {Layout} */
function ring(nodes) {
  const reach = nodes === 1 ? 0 : nodes > 24 ? RING_RADIUS + 16 : RING_RADIUS;
  // Few nodes spread out to the corners, which leaves room for their edges' labels.
  const [wide, tall] = nodes === 4 ? [1.7, 1.25] : nodes <= 8 ? [1.25, 1] : [1, 1];
  const start =
    nodes === 2 ? -Math.PI : -Math.PI / 2 - (nodes <= 8 && nodes % 2 === 0 ? Math.PI / nodes : 0);
  return {
    radius: Math.min(22, Math.max(8, (0.46 * Math.PI * RING_RADIUS) / nodes)),
    spot(number) {
      const angle = start + (2 * Math.PI * number) / nodes;
      return {
        x: CENTRE.x + wide * reach * Math.cos(angle),
        y: CENTRE.y + tall * reach * Math.sin(angle),
      };
    },
  };
}

/** Rows are a multiple of eight long, so that a host's ranks stay together. @returns {Layout} */
function rows(nodes) {
  const width = WIDTH - ROWS_MARGIN.left - ROWS_MARGIN.right;
  const height = HEIGHT - ROWS_MARGIN.top - ROWS_MARGIN.bottom;
  const columns = 8 * Math.ceil(Math.sqrt((nodes * width) / height) / 8);
  const pitch = width / columns;
  const top = ROWS_MARGIN.top + (height - pitch * Math.ceil(nodes / columns)) / 2;
  return {
    radius: 0.4 * pitch,
    columns,
    spot: (number) => ({
      x: ROWS_MARGIN.left + pitch * ((number % columns) + 0.5),
      y: top + pitch * (Math.floor(number / columns) + 0.5),
    }),
  };
}

/** @param {number} nodes */
export const layOut = (nodes) => (nodes <= MOST_RING_NODES ? ring(nodes) : rows(nodes));

/** The spot that lies `distance` from `from`, on the way to `to`. @returns {Spot} */
export function towards(from, to, distance) {
  const share = distance / (Math.hypot(to.x - from.x, to.y - from.y) || 1);
  return { x: from.x + share * (to.x - from.x), y: from.y + share * (to.y - from.y) };
}

/**
 * An edge bends to its own side, so that it never covers the one that runs the other way.
 * @param {Layout} layout
 * @param {{src: number, dst: number}} edge
 * @returns {{line: string, head: string, beside: string, length: number}} Two SVG paths, and the
 *   transform that lays text along the first.
 */
export function curve({ spot, radius, columns }, { src, dst }) {
  const [from, to] = [spot(src), spot(dst)];
  const bend = columns ? 0.16 : 0.07;
  const control = {
    x: (from.x + to.x) / 2 - bend * (to.y - from.y),
    y: (from.y + to.y) / 2 + bend * (to.x - from.x),
  };
  const gap = columns ? radius : radius + 3;
  const size = radius >= 14 ? 9 : 6;
  const start = towards(from, control, gap);
  const tip = towards(to, control, gap);
  const end = towards(to, control, gap + size);
  const wing = { x: 0.42 * (tip.y - end.y), y: 0.42 * (end.x - tip.x) };
  const at = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const early = (axis) => 0.56 * start[axis] + 0.38 * control[axis] + 0.06 * end[axis];
  const slope = (axis) => 0.75 * (control[axis] - start[axis]) + 0.25 * (end[axis] - control[axis]);
  const degrees = (Math.atan(slope("y") / slope("x")) * 180) / Math.PI;
  const side = slope("x") >= 0 ? 9 : -9;
  return {
    length: Math.hypot(end.x - start.x, end.y - start.y),
    line: `M${at(start.x, start.y)}Q${at(control.x, control.y)} ${at(end.x, end.y)}`,
    head: `M${at(tip.x, tip.y)}L${at(end.x + wing.x, end.y + wing.y)} ${at(end.x - wing.x, end.y - wing.y)}Z`,
    beside: `translate(${at(early("x"), early("y"))}) rotate(${degrees.toFixed(1)}) translate(0 ${side})`,
  };
}
