// An epoch's nodes and edges under their configured numbers, which keep their places from epoch to
// epoch. The API's edges count only the live nodes.
import { byConcern } from "../job/health.js";

/** @typedef {import("../types.js").Topology} Topology */
/**
 * `seat` is its most worrying rank, and is known only in the live epoch.
 * @typedef {{number: number, ranks: number[], mixes: boolean, isPassive: boolean, status: string,
 *   seat?: import("../job/health.js").Seat}} GraphNode
 * @typedef {{src: number, dst: number, weight: number, bytes?: number, waitSeconds?: number,
 *   bytesPerSecond?: number, roundTripSeconds?: number, route?: string}} GraphEdge
 */

/**
 * @param {Topology} topology
 * @param {import("../job/health.js").Seat[]} [seats]
 * @returns {GraphNode[]} By number.
 */
export function nodesOf({ members, absent, passive }, seats = []) {
  const passives = new Set(passive);
  const nodes = [];
  [...members, ...absent].forEach(({ configured: number, ranks }, index) => {
    const mixes = index < members.length;
    const [seat] = ranks
      .map((rank) => seats[rank])
      .filter(Boolean)
      .sort(byConcern);
    const status = seat?.status ?? (mixes ? "active" : "absent");
    nodes[number] = { number, ranks, mixes, isPassive: passives.has(index), status, seat };
  });
  return nodes;
}

/**
 * @param {GraphNode[]} nodes
 * @returns {{src: number, dst: number}[]} From each donor's node to the node that it heals.
 */
export function donationsOf(nodes) {
  const healing = nodes.filter(({ status }) => status === "healing");
  if (healing.length === 0) return [];
  const numbers = new Map(nodes.flatMap(({ ranks, number }) => ranks.map((rank) => [rank, number])));
  return healing.flatMap(({ number: dst, seat }) =>
    [...new Set(seat.worker.heal.donors.map((rank) => numbers.get(rank)))]
      .filter((src) => src !== undefined && src !== dst)
      .map((src) => ({ src, dst })),
  );
}

/**
 * @param {Topology} topology
 * @param {number | null} round null gives each edge of any round once.
 * @returns {GraphEdge[]}
 */
export function edgesOf({ rounds, traffic, members }, round) {
  const key = ({ src, dst }) => src * members.length + dst;
  const loads = new Map(traffic.map((load) => [key(load), load]));
  const listed = round === null ? rounds.flatMap(({ edges }) => edges) : rounds[round].edges;
  return [...new Map(listed.map((edge) => [key(edge), edge])).values()].map((edge) => ({
    ...loads.get(key(edge)),
    weight: edge.weight,
    src: members[edge.src].configured,
    dst: members[edge.dst].configured,
  }));
}
