"""The peer graphs as dense matrices, built from their definitions and sharing nothing with the C.

Entry [dst, src] of a round's matrix is the share of its model that src hands to dst.
"""

import math

import numpy as np


def hop_list(graph, nodes, peers):
    def powers(base):
        return [base**i for i in range(nodes.bit_length()) if base**i <= nodes - 1]

    if graph == "exponential":
        return [j * power for power in powers(peers + 1) for j in range(1, peers + 1)]
    distances = {
        "two-way-exponential": powers(2),
        "bipartite-exponential": [1] + [1 + power for power in powers(2)[1:]],
        "linear": range(1, nodes, 2),
        "bipartite-linear": range(1, nodes, 2),
        "ring": [1],
    }[graph]
    return [sign * distance for distance in distances for sign in (1, -1)]


def edges_of_hops(hops, nodes):
    weight = 1 / (len(hops) + 1)
    return [(node, (node + hop) % nodes, weight) for node in range(nodes) for hop in hops]


def hop_rounds(graph, nodes, peers):
    hops = hop_list(graph, nodes, peers)
    period = 1 if graph == "ring" else len(hops) // math.gcd(len(hops), peers)
    return [
        edges_of_hops([hops[(t * peers + j) % len(hops)] for j in range(peers)], nodes)
        for t in range(period)
    ]


def smooth_factors(size, base):
    factors = []
    for divisor in range(base, 1, -1):
        while size % divisor == 0:
            factors.append(divisor)
            size //= divisor
    return sorted(factors)


def overlay(rounds, more, start=0):
    rounds.extend([] for _ in range(start + len(more) - len(rounds)))
    for number, edges in enumerate(more, start):
        rounds[number].extend(edges)


def cube(members, base):
    rounds, stride = [], 1
    for factor in smooth_factors(len(members), base):
        rest = [(i // (stride * factor), i % stride) for i in range(len(members))]
        rounds.append(
            [
                (a, b, 1 / factor)
                for i, a in enumerate(members)
                for j, b in enumerate(members)
                if i != j and rest[i] == rest[j]
            ]
        )
        stride *= factor
    return rounds


def simple(members, base):
    if math.prod(smooth_factors(len(members), base)) == len(members):
        return cube(members, base)
    blocks, rest = [], list(members)
    for power in reversed(range(len(members).bit_length())):
        size = base**power
        parts = [rest[i * size : (i + 1) * size] for i in range(len(rest) // size)]
        rest = rest[len(parts) * size :]
        if parts:
            blocks.append((parts, rest))
    rounds = []
    for parts, _ in blocks:
        overlay(rounds, cube([node for part in parts for node in part], base))
    first_trade = len(rounds)
    for number, (parts, later) in enumerate(blocks[:-1]):
        size = len(parts) * len(parts[0])
        weight = size / (len(parts) * (size + len(later)))
        pairs = [(node, part[j]) for j, node in enumerate(later) for part in parts]
        trade = [edge for a, b in pairs for edge in ((a, b, weight), (b, a, weight))]
        overlay(rounds, [trade], first_trade + number)
        for part in parts:
            overlay(rounds, cube(part, base), first_trade + number + 1)
    return rounds


def exact_rounds(nodes, peers):
    base, members = peers + 1, range(nodes)
    size = nodes // math.prod(smooth_factors(nodes, base))
    rounds = []
    for start in range(0, nodes, size):
        overlay(rounds, simple(members[start : start + size], base))
    within = len(rounds)
    for position in range(size):
        overlay(rounds, cube(members[position::size], base), within)
    return min(rounds, simple(members, base), key=len)


def share_matrix(edges, nodes):
    shares = np.zeros((nodes, nodes))
    for src, dst, weight in edges:
        if src != dst:
            shares[dst, src] += weight
    return shares


def listed_rounds(rounds):
    return [[(e["src"], e["dst"], e["weight"]) for e in entry["edges"]] for entry in rounds]


def schedule(topology, nodes):
    """One matrix for each round of a job's `topology`."""
    graph, peers = topology.get("graph", "exponential"), topology.get("peers", 1)
    if nodes == 1:
        rounds = [[]]
    elif graph == "custom":
        rounds = listed_rounds(topology["rounds"])
    elif graph == "complete":
        rounds = [edges_of_hops(range(1, nodes), nodes)]
    elif graph == "exact":
        rounds = exact_rounds(nodes, peers)
    else:
        rounds = hop_rounds(graph, nodes, peers)
    return [share_matrix(edges, nodes) for edges in rounds]


def contraction(matrices):
    period = np.eye(len(matrices[0]))
    for shares in matrices:
        period = (shares + np.diag(1 - shares.sum(axis=0))) @ period
    values, vectors = np.linalg.eig(period)
    kept = vectors[:, np.argmax(values.real)].real
    return np.linalg.norm(period - (kept / kept.sum())[:, None], 2)
