"""Training scripts for test_torch_overlap.py: what strangers do around backward()."""

import contextlib
import os
import signal
import socket
import stat
import struct

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rumor.torch as rt
from support.processes import wait_until

WIDTH, BATCH = 256, 4
BYTES_ACKED = struct.Struct("120xQ")  # in Linux's tcp_info


class Model(nn.Module):
    """Enough weights for two buckets in fp32. One layer is used twice, and one seldom."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(4 * WIDTH, WIDTH)
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.seldom = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.head = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.head.weight = self.words.weight

    def forward(self, words, how=""):
        x = self.words(words)
        for _ in range(2):
            if how == "checkpoint":
                x = checkpoint(self.twice, x, use_reentrant=True).tanh()
            else:
                x = self.twice(x).tanh()
        x = self.seldom(x) if how == "seldom" else x
        return nn.functional.cross_entropy(self.head(self.layers(x)), words.roll(1))


def sent_bytes():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            # fromfd would leave its copy of any other descriptor open.
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED.size)
            total += BYTES_ACKED.unpack(info)[0]
    return total


def await_a_bucket(before):
    """NCCL's bytes are not seen."""
    if rt.device().type == "cpu":
        wait_until(lambda: sent_bytes() > before + 30_000, "a bucket that goes before the step")


def backward(model, step, rank, how, allreduce=lambda: None, forward=None):
    """Leaves one replica's gradients, and returns False if it skips the step."""
    generator = torch.Generator().manual_seed(step * 2 + rank)

    def once(how=how):
        words = torch.randint(4 * WIDTH, (BATCH,), generator=generator)
        (forward or model)(words.to(model.head.weight.device), how).backward()

    if how == "allreduce first":
        allreduce()
    once(how if how != "seldom" or rank == 1 else "")
    if how == "allreduce":
        allreduce()
    elif how == "accumulate":
        once()
    elif how == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    elif how == "loose clip":
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    elif how == "edit data" and rank == 1:
        # No version counter sees this.
        model.layers[2].weight.grad.data[3, 5] = 1
    elif how == "replace" and rank == 0:
        model.words.weight.grad = model.words.weight.grad * 2
        model.layers[2].bias.grad = None
    elif how == "zero_grad":
        model.zero_grad()
        once()
    return not (how == "skip" and rank == 1)


def make_optimizer(model, wrapped):
    if wrapped:
        return rt.wrap(torch.optim.SGD(model.parameters(), 0.01, momentum=0.5))
    return rt.SGD(model.parameters(), 0.01, momentum=0.5)


def follow(plans, early_step, wrapped=False, compiled=False, scaled=False, dies=False):
    """Takes a step for each word of its rank's plan. At `early_step` it sees a bucket go before
    the step, and with `dies`, rank 1 is killed then."""
    model = Model().to(rt.device())
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer = make_optimizer(model, wrapped)
    scaler = torch.amp.GradScaler(rt.device().type, init_scale=4, growth_interval=5, enabled=scaled)

    def scaled_loss(*given):
        return scaler.scale(forward(*given))

    with rt.join(model, optimizer) as run:
        plan = plans[run.rank]

        def allreduce():
            ones = torch.ones(3, device=rt.device())
            assert (run.allreduce(ones), ones.sum().item()) == (2, 6)

        def die_midway(_):
            await_a_bucket(before)
            os.kill(os.getpid(), signal.SIGKILL)

        for step in run.steps(len(plan)):
            before = sent_bytes()
            if dies and (run.rank, step) == (1, early_step):
                model.words.weight.register_hook(die_midway)
            optimizer.zero_grad()
            if not backward(model, step, run.rank, plan[step], allreduce, scaled_loss):
                continue
            if step == early_step and not dies:
                await_a_bucket(before)
            if plan[step] == "unscale":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    return model.cpu().state_dict()


class OwnSGD(torch.optim.SGD):
    def step(self):
        super().step()


def until_told(kind=torch.optim.SGD):
    """Returns stretches of steps: whether gradients were shared, and each step's sum of weights."""
    model = Model().to(rt.device())
    optimizer = rt.wrap(kind(model.parameters(), 0.01))
    stretches = []
    with rt.join(model, optimizer) as run:
        for step in run.steps(10**8):
            if os.path.exists("stop"):
                break
            optimizer.zero_grad()
            backward(model, step, run.rank, "")
            optimizer.step()
            if run.step == step:
                continue
            is_shared = bool(run._info.shares_gradients)
            if not stretches or stretches[-1][0] != is_shared:
                stretches.append((is_shared, {}))
            stretches[-1][1][step] = model.twice.weight.sum().item()
    return stretches
