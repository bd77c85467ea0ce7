"""A declared job computed in double precision by one process, to compare real runs with.

It covers chains of `linear` and `relu`, SGD and AdamW, unshuffled data, and every way to average
that repeats (staleness 0 and 1). Row i of every array belongs to replica i, and the members of a
group simply hold equal rows.
"""

import fnmatch
import math
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file

import reference_graphs


@dataclass
class Outcome:
    weights: dict
    disagreement: float


def forward(ops, weights, x):
    """The input of each op; the last op is the loss, so the last input is the logits."""
    inputs = [x]
    for op in ops[:-1]:
        if op["kind"] == "linear":
            x = x @ weights[op["name"] + ".weight"].T + weights[op["name"] + ".bias"]
        else:
            x = np.maximum(x, 0)
        inputs.append(x)
    return inputs


def gradients(ops, weights, x, y):
    inputs = forward(ops, weights, x)
    odds = np.exp(inputs[-1] - inputs[-1].max(axis=1, keepdims=True))
    upstream = (odds / odds.sum(axis=1, keepdims=True) - np.eye(odds.shape[1])[y]) / len(y)
    found = {}
    for op, given in reversed(list(zip(ops[:-1], inputs[:-1], strict=True))):
        if op["kind"] == "linear":
            found[op["name"] + ".weight"] = upstream.T @ given
            found[op["name"] + ".bias"] = upstream.sum(axis=0)
            upstream = upstream @ weights[op["name"] + ".weight"]
        else:
            upstream = upstream * (given > 0)
    return found


def learning_rate(optimizer, step, steps):
    schedule = optimizer.get("schedule", {})
    factor = {
        "constant": 1,
        "linear": 1 - step / steps,
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
    }[schedule.get("kind", "constant")]
    if schedule.get("warmup"):
        factor = min(factor, (step + 1) / schedule["warmup"])
    return optimizer["lr"] * factor


class Optimizer:
    def __init__(self, spec):
        self.spec, self.steps, self.first, self.second = spec, 0, 0, 0

    def direction(self, z, gradient):
        """The update at a learning rate of -1."""
        self.steps += 1
        decay = self.spec["weightDecay"] * z
        if self.spec["kind"] == "sgd":
            self.first = self.spec["momentum"] * self.first + gradient + decay
            return self.first
        beta1, beta2 = self.spec.get("betas", (0.9, 0.999))
        self.first = beta1 * self.first + (1 - beta1) * gradient
        self.second = beta2 * self.second + (1 - beta2) * gradient**2
        spread = np.sqrt(self.second / (1 - beta2**self.steps)) + self.spec.get("eps", 1e-8)
        return self.first / (1 - beta1**self.steps) / spread + decay


def on_wire(z, wire):
    if wire == "fp32":
        return z.copy()
    if wire == "fp16":
        return z.astype(np.float16).astype(np.float64)
    mantissa, exponent = np.frexp(z)
    return np.ldexp(np.round(mantissa * 256) / 256, exponent)


def group_numbers(group, replicas):
    size, stride = group.get("size", 1), group.get("stride", 1)
    return np.array([r % stride + stride * (r // (stride * size)) for r in range(replicas)])


def group_means(rows, groups):
    return np.stack([rows[groups == group].mean(axis=0) for group in groups])


class Averaging:
    """One fragment's values z and push-sum weights w on all replicas, and its rounds."""

    def __init__(self, job, start, groups, fragment):
        self.sync, self.fragment = job.get("sync", {}), fragment
        self.z = np.tile(start, (len(groups), 1))
        self.w = np.ones((len(groups), 1))
        self.anchor, self.momentum = start, 0
        self.round, self.in_flight = 0, None
        # A replica talks to one member of each group that its own has an edge with.
        counterparts = len(groups) // (groups.max() + 1)
        self.shares = [
            shares[np.ix_(groups, groups)] / counterparts
            for shares in reference_graphs.schedule(job.get("topology", {}), int(groups.max()) + 1)
        ]

    def mean(self):
        return (self.w * self.z).sum(axis=0) / self.w.sum()

    def adopt(self, model):
        self.z[:], self.w[:] = model, 1

    def mix(self):
        if self.in_flight is None:
            return
        (shares, sent_z, sent_w), self.in_flight = self.in_flight, None
        flow = shares - np.diag(shares.sum(axis=0))
        mass = self.w * self.z + flow @ (sent_w * sent_z)
        self.w = self.w + flow @ sent_w
        self.z = mass / self.w
        outer = self.sync.get("outer")
        if outer and outer["kind"] == "local":
            self.move_anchor(outer, self.z)
            self.z = self.anchor.copy()

    def move_anchor(self, outer, target):
        gap = self.anchor - target
        self.momentum = outer["momentum"] * self.momentum + gap
        self.anchor = self.anchor - outer["lr"] * (gap + outer["momentum"] * self.momentum)

    def outer_step(self, outer, rate):
        if outer["kind"] == "nesterov":
            self.move_anchor(outer, self.mean())
        else:
            gap = self.anchor - self.mean()
            self.momentum = outer["momentum"] * self.momentum + gap / rate
            self.anchor = self.anchor - outer["lr"] * rate * self.momentum
        self.adopt(self.anchor)

    def is_exact_outer(self):
        outer = self.sync.get("outer")
        return outer and outer["kind"] != "local" and (self.round + 1) % outer["every"] == 0

    def start_round(self, rate):
        if self.is_exact_outer():
            self.outer_step(self.sync["outer"], rate)
        elif self.sync.get("algorithm") == "average":
            self.adopt(self.mean())
        else:
            shares = self.shares[self.round % len(self.shares)]
            self.in_flight = shares, on_wire(self.z, self.sync.get("wire", "fp32")), self.w.copy()
            if self.sync.get("staleness", 1) == 0:
                self.mix()
        self.round += 1

    def step(self, number, update, rate):
        self.z = self.z + update
        self.mix()
        every, fragments = self.sync.get("every", 1), self.sync.get("fragments", 1)
        share = 1 if self.is_exact_outer() else (self.fragment + 1) / fragments
        due = number + 1 == self.round * every + math.ceil(share * every)
        if due and self.sync.get("algorithm") != "allreduce":
            self.start_round(rate)


def fragment_numbers(sizes, fragments):
    """Of each value, in tensors too small to be cut. Each takes up a multiple of 32 places."""
    ends = np.cumsum([-(-size // 32) * 32 for size in sizes])
    bounds = [ends[-1] * i // fragments for i in range(1, fragments)]
    return np.repeat([sum(bound < end for bound in bounds) for end in ends], sizes)


def own_groups(job, name):
    for override in reversed(job["optimizer"].get("overrides", [])):
        if fnmatch.fnmatchcase(name, override["match"]):
            return group_numbers(override["group"], job["workers"])
    return None


def train(job):
    given = load_file(job["model"]["init"])
    layers = [op["name"] for op in job["model"]["ops"] if op["kind"] == "linear"]
    names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    start = {name: given[name].astype(np.float64) for name in names}
    ends = dict(zip(start, np.cumsum([tensor.size for tensor in start.values()]), strict=True))
    spans = {name: slice(end - start[name].size, end) for name, end in ends.items()}

    def pack(tensors):
        return np.concatenate([tensors[name].ravel() for name in start])

    def unpack(row):
        return {name: row[span].reshape(start[name].shape) for name, span in spans.items()}

    x, y = (np.load(job["data"]["train"][key]) for key in "xy")
    replicas, steps, batch = job["workers"], job["train"]["steps"], job["train"]["batch"]
    sync = job.get("sync", {})
    everyone = sync.get("algorithm") == "allreduce"
    groups = group_numbers({"size": replicas} if everyone else sync.get("group", {}), replicas)
    own = {name: found for name in start if (found := own_groups(job, name)) is not None}
    optimizer = Optimizer(job["optimizer"])
    count = sync.get("fragments", 1)
    cut = fragment_numbers([tensor.size for tensor in start.values()], count)
    fragments = [Averaging(job, pack(start)[cut == i], groups, i) for i in range(count)]

    def models():
        return np.hstack([fragment.z for fragment in fragments])

    for step in range(steps):
        found = np.empty_like(models())
        for replica, z in enumerate(models()):
            rows = (np.arange(batch) + (step * replicas + replica) * batch) % len(y)
            found[replica] = pack(gradients(job["model"]["ops"], unpack(z), x[rows], y[rows]))
        for name, span in spans.items():
            found[:, span] = group_means(found[:, span], own.get(name, groups))
        rate = learning_rate(job["optimizer"], step, steps)
        # A node's weight is that of its last complete round.
        update = -rate * optimizer.direction(models(), found) / np.maximum(fragments[-1].w, 0.5)
        for i, fragment in enumerate(fragments):
            fragment.step(step, update[:, cut == i], rate)
    for fragment in fragments:
        fragment.mix()

    mean = (fragments[-1].w * models()).sum(axis=0) / fragments[-1].w.sum()
    weights = unpack(mean)
    for name, numbers in own.items():
        firsts = np.unique(numbers, return_index=True)[1]
        weights[name] = np.stack([unpack(models()[replica])[name] for replica in firsts])
    distance = np.linalg.norm(models() - mean, axis=1).max()
    return Outcome(weights, distance / np.linalg.norm(mean))
