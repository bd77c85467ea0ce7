"""`stream` at a staleness of 0 or 1, written from its description in double precision."""

import numpy as np
from safetensors.numpy import load_file

import reference

BLOCK = 32
CHUNK = 4096


def padded(size):
    return -(-size // BLOCK) * BLOCK


def rounded(values, wire):
    """A coded block's scale is the least bf16 with which its largest value fits."""
    if not wire.startswith("int"):
        return reference.on_wire(values, wire)
    blocks = values.reshape(*values.shape[:-1], -1, BLOCK)
    most = 2 ** (int(wire[3:]) - 1) - 1
    mantissa, exponent = np.frexp(np.abs(blocks).max(axis=-1, keepdims=True) / most)
    scale = np.maximum(np.ldexp(np.ceil(mantissa * 256) / 256, exponent), 1e-30)
    return (np.round(blocks / scale) * scale).reshape(values.shape)


def fragments(sizes, count):
    """For each, the indices of its weights in blocks. -1 pads a tensor's last block."""
    found = [[] for _ in range(count)]
    total = sum(map(padded, sizes))
    ends = np.cumsum([total // count + (i < total % count) for i in range(count)])
    first = position = 0
    for size in sizes:
        indices = np.full(padded(size), -1)
        indices[:size] = first + np.arange(size)
        for offset in range(0, size, CHUNK):
            fragment = np.searchsorted(ends, position + offset, side="right")
            found[fragment].extend(indices[offset : offset + CHUNK])
        first, position = first + size, position + padded(size)
    return [np.array(indices, dtype=int) for indices in found]


class Streaming:
    """Row i of z is replica i's. Every array has a last column of zeros, for the padding."""

    def __init__(self, sync, start, sizes, replicas):
        self.sync, self.fragments = sync, fragments(sizes, sync["every"])
        self.anchor = np.append(start, 0)
        self.z = np.tile(self.anchor, (replicas, 1))
        self.momentum, self.left_out = np.zeros_like(self.anchor), np.zeros_like(self.anchor)
        self.in_flight = None

    def start(self, step):
        at = self.fragments[step % len(self.fragments)]
        if len(at):
            self.in_flight = at, rounded(self.z[:, at] - self.anchor[at], self.sync["wire"])

    def land(self):
        if self.in_flight is None:
            return
        (at, changes), self.in_flight = self.in_flight, None
        exact = changes.mean(axis=0) + self.left_out[at]
        mean = rounded(exact, self.sync["wire"])
        self.left_out[at] = exact - mean
        beta, rate = self.sync["outer"]["momentum"], self.sync["outer"]["lr"]
        snapshots = self.anchor[at] + changes
        self.momentum[at] = beta * self.momentum[at] + mean
        self.anchor[at] += rate * (mean + beta * self.momentum[at])
        self.z[:, at] += self.anchor[at] - snapshots


def train(job):
    start = {name: t.astype(np.float64) for name, t in load_file(job["model"]["init"]).items()}
    linears = [op["name"] for op in job["model"]["ops"] if op["kind"] == "linear"]
    names = [f"{name}.{part}" for name in linears for part in ("weight", "bias")]
    sizes = [start[name].size for name in names]

    def pack(tensors):
        return np.concatenate([tensors[name].ravel() for name in names])

    def unpack(row):
        parts = np.split(row, np.cumsum(sizes))
        return {name: parts[i].reshape(start[name].shape) for i, name in enumerate(names)}

    x, y = (np.load(job["data"]["train"][key]) for key in "xy")
    replicas, steps, batch = job["workers"], job["train"]["steps"], job["train"]["batch"]
    groups = reference.group_numbers(job["sync"].get("group", {}), replicas)
    state = Streaming(job["sync"], pack(start), sizes, replicas)
    optimizer = reference.Optimizer(job["optimizer"])
    scale = max(1 - job["sync"]["outer"]["momentum"], 0.5)
    for step in range(steps):
        found = []
        for replica, z in enumerate(state.z):
            rows = (np.arange(batch) + (step * replicas + replica) * batch) % len(y)
            found.append(
                pack(reference.gradients(job["model"]["ops"], unpack(z), x[rows], y[rows]))
            )
        state.land()
        direction = optimizer.direction(
            state.z[:, :-1], reference.group_means(np.stack(found), groups)
        )
        state.z[:, :-1] -= (
            scale * reference.learning_rate(job["optimizer"], step, steps) * direction
        )
        state.start(step)
        if job["sync"]["staleness"] == 0:
            state.land()
    state.land()
    return unpack(state.z.mean(axis=0))
