"""Scripts that must get what DDP would give them, for test_torch_like_ddp.py."""

import copy
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import rumor
import rumor.torch as rt
from support.processes import wait_until
from torch_workers import BATCH, FOR_EVER, SAMPLES, make_data


def own_rank():
    return int(os.environ["RUMOR_RANK"])


def snapshot(tensors):
    """Eight-bit floats cannot be compared as they are."""
    copies = ((name, tensor.detach().cpu().clone()) for name, tensor in tensors)
    return {k: v.float() if v.dtype == torch.float8_e4m3fn else v for k, v in copies}


def forked_loader(run, batch, processes):
    sampler = run.sampler(SAMPLES, batch)
    return torch.utils.data.DataLoader(
        range(SAMPLES), batch_sampler=sampler, num_workers=processes, multiprocessing_context="fork"
    )


class Counter(nn.Module):
    """Has state that is in its state_dict, and is neither a parameter nor a buffer at the join."""

    def __init__(self):
        super().__init__()
        self.calls, self.hooked = torch.zeros(()), torch.zeros(())
        self.register_buffer("late", None)
        self.register_state_dict_post_hook(self.add_hooked)
        self.register_load_state_dict_pre_hook(self.take_hooked)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    @staticmethod
    def add_hooked(module, state, prefix, *_):
        state[prefix + "hooked"] = module.hooked

    @staticmethod
    def take_hooked(module, state, prefix, *_):
        module.hooked = state.pop(prefix + "hooked")

    def forward(self, x):
        self.calls, self.hooked = self.calls + 1, self.hooked + 2
        self.late = x.new_ones(2) if self.late is None else self.late + 1
        return x


class Odd(nn.Module):
    """Has weights and buffers of every awkward kind."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.again, self.tied = self.first, nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.counter, self.last = Counter(), nn.Linear(6, 2)
        self.register_buffer("eighths", torch.zeros(3, dtype=torch.float8_e4m3fn))
        self.register_buffer("flags", torch.zeros(8, dtype=torch.bool))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("turns", torch.zeros(2, dtype=torch.complex64))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.to(rt.device())
        self.register_buffer("gaps", torch.zeros(8, device=rt.device())[::2])
        self.register_buffer("rows", torch.zeros(2, device=rt.device()).expand(3, 2))
        if rt.device().type == "cpu":
            unaligned = torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1)
            self.last.weight.data = unaligned.view(2, 6)

    def forward(self, x):
        if self.training:
            mean = x.mean()
            self.eighths = x[0, :3].to(self.eighths.dtype)
            self.flags.copy_(x[:, 0] > 0)
            self.seen += (x > 0).sum()
            self.turns += mean * 1j
            self.gaps += mean
            self.rows[0] += mean
            self.cache = x.new_ones(len(self.cache) + 1, dtype=torch.float64)
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.25, self.training)
        return self.last(self.counter(self.tied(self.again(hidden).tanh())))

    def buffers_in_step(self):
        kept = ((k, v) for k, v in self.named_buffers() if k not in ("cache", "counter.late"))
        return snapshot(kept)


def odd_model(steps, dies_at=None, is_compiled=False, rate=0.01):
    """Trains with three optimizers, one of which `join` is not told of, and draws from every kind
    of generator."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(own_rank())
    generators = {
        "torch": torch.Generator().manual_seed(100 + own_rank()),
        "numpy": numpy.random.default_rng(own_rank()),
    }
    x, y = (values.to(rt.device()) for values in make_data())
    model, critic = Odd(), nn.Linear(2, 1).to(rt.device())
    optimizer = rt.AdamW([*model.first.parameters(), *model.norm.parameters()], rate)
    unnamed = torch.optim.Adam([model.tied.bias, *model.last.parameters()], 0.01)
    critic.requires_grad_(False)
    named = torch.optim.RMSprop(critic.parameters(), 0.01)
    scheduler = lr.CosineAnnealingLR(optimizer, 50)
    state = {"critic": critic, "named": named, "scheduler": scheduler, **generators}
    draws, buffers = {}, {}
    joined = torch.compile(model, backend="eager") if is_compiled else model
    with rt.join(joined, optimizer, state=state) as run:
        critic.requires_grad_(True)
        torch.manual_seed(run.rank)
        loader = torch.utils.data.DataLoader(range(SAMPLES), batch_sampler=run.sampler(SAMPLES, 8))
        for step, rows in run.steps(steps, loader):
            if step == dies_at:
                signal.raise_signal(signal.SIGKILL)
            buffers[step] = model.buffers_in_step()
            weights = snapshot([*model.named_parameters(), *critic.named_parameters()])
            draws[step] = [
                torch.rand((), dtype=torch.float64, device=rt.device()).item(),
                random.random(),
                numpy.random.random(),
                torch.rand((), dtype=torch.float64, generator=generators["torch"]).item(),
                generators["numpy"].random(),
            ]
            out = model(x[rows])
            ((out - y[rows]).square().mean() + critic(out).square().mean()).backward()
            for each in (unnamed, named, optimizer):
                each.step()
            scheduler.step()
            model.zero_grad()
            critic.zero_grad()
    return {
        "draws": draws,
        "buffers": buffers,
        "weights": weights,
        "final": snapshot(model.state_dict().items()),
        "final_buffers": model.buffers_in_step(),
        "cache": len(model.cache),
        "updates": [int(next(iter(each.state.values()))["step"]) for each in (unnamed, named)],
    }


def bad_batch():
    torch.manual_seed(0)
    x = make_data()[0].to(rt.device())
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(rt.device())
    optimizer, scaler = rt.Adam(model.parameters(), 0.02), torch.amp.GradScaler(x.device.type, 16)
    with rt.join(model, optimizer, state={"scaler": scaler}) as run:
        for step in run.steps(150):
            batch = x[run.indices(SAMPLES, 64)]
            if (step, run.rank) in ((20, 1), (60, 0)):
                batch[0, 0] = torch.inf
            scaler.scale((model(batch) - batch.sum(1, keepdim=True)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return (model.eval()(x) - x.sum(1, keepdim=True)).square().mean().item()


SCHEDULED_STEPS = 80
SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda _: 0.9),
    "step": lambda o: lr.StepLR(o, 7),
    "multi-step": lambda o: lr.MultiStepLR(o, [3, 11, 50]),
    "constant": lambda o: lr.ConstantLR(o, total_iters=12),
    "linear": lambda o: lr.LinearLR(o, total_iters=30),
    "exponential": lambda o: lr.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lr.PolynomialLR(o, 60),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 30),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 5, 2),
    "cyclic": lambda o: lr.CyclicLR(o, o.defaults["lr"], 0.5, 9, mode="triangular2"),
    "one-cycle": lambda o: lr.OneCycleLR(o, o.defaults["lr"], SCHEDULED_STEPS),
    "swa": lambda o: swa_utils.SWALR(o, 0.01, 40),
    "chained": lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.ExponentialLR(o, 0.97)]),
    "sequential": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=10), lr.CosineAnnealingLR(o, 70)], [10]
    ),
}


def plain_rates(make, rate=0.1):
    optimizer = torch.optim.SGD([torch.zeros(1)], rate, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for _ in range(SCHEDULED_STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def every_scheduler():
    """Rank 1 is slow, so it jumps. One scheduler is stepped once only, as if for an epoch."""
    names = [*SCHEDULERS, "once"]
    model = nn.ParameterList(torch.zeros(1) for _ in names).to(rt.device())
    optimizers = [rt.SGD([model[0]], 0.1, momentum=0.9)]
    optimizers += [torch.optim.SGD([each], 0.1, momentum=0.9) for each in list(model)[1:]]
    schedulers = {k: make(o) for (k, make), o in zip(SCHEDULERS.items(), optimizers, strict=False)}
    once, rates = lr.ExponentialLR(optimizers[-1], 0.5), {}
    with rt.join(model, optimizers[0], state=schedulers | {"once": once}) as run:
        for step in run.steps(SCHEDULED_STEPS):
            run.indices(SAMPLES, BATCH)
            time.sleep(0.002 + 0.03 * run.rank)
            rates[step] = {
                k: o.param_groups[0]["lr"] for k, o in zip(names, optimizers, strict=True)
            }
            for optimizer in optimizers:
                optimizer.step()
            for scheduler in schedulers.values():
                scheduler.step()
            if len(rates) == 3:
                once.step()
    return rates


def sparse_rows(step, replica):
    return [] if (step, replica) == (0, 1) else [step, 10 + replica, 20]


def make_embedding():
    torch.manual_seed(0)
    model = nn.Embedding(30, 4, sparse=True)
    return model, torch.optim.SparseAdam(model.parameters(), 0.1)


def sparse_embedding():
    model, inner = make_embedding()
    optimizer = rt.wrap(inner)
    with rt.join(model.to(rt.device()), optimizer) as run:
        for step in run.steps(5):
            if rows := sparse_rows(step, run.rank):
                model(torch.tensor(rows, device=rt.device())).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.detach().cpu()


def accumulating(every):
    """Returns how many steps it took, and where its scheduler ended. Rank 1 jumps."""
    model = nn.Linear(1, 1).to(rt.device())
    optimizer = rt.SGD(model.parameters(), 0.1)
    scheduler, count = lr.CosineAnnealingLR(optimizer, SCHEDULED_STEPS // every), 0
    with rt.join(model, optimizer, state={"scheduler": scheduler}) as run:
        for count, _ in enumerate(run.steps(SCHEDULED_STEPS), 1):
            run.indices(SAMPLES, BATCH)
            time.sleep(0.002 + 0.01 * run.rank)
            if count % every == 0:
                optimizer.step()
                scheduler.step()
    return count, scheduler.last_epoch


class MasterSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float().clone())
            parameter.copy_(master.sub_(parameter.grad.float(), alpha=0.02))


class Projector:
    def __init__(self, scale):
        self.scale = scale


class ProjectedSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            projector = self.state[parameter].setdefault("projector", Projector(parameter.norm()))
            parameter.grad /= projector.scale.item()
        super().step()


def wrapped(kind, steps=20, allowed=()):
    """Returns the weights, or the step at which it was refused and why."""
    torch.serialization.add_safe_globals(list(allowed))
    torch.manual_seed(0)
    model = nn.Linear(6, 2).to(rt.device(), torch.bfloat16)
    x = make_data()[0].to(model.weight)
    optimizer, step = rt.wrap(kind(model.parameters())), -1
    try:
        with rt.join(model, optimizer) as run:
            for step in run.steps(steps):  # noqa: B007
                model(x[run.indices(SAMPLES, BATCH)]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    except rumor.Error as refusal:
        return step, str(refusal)
    return snapshot(model.named_parameters())


def second_optimizer(how):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 2)).to(rt.device())
    x = make_data()[0].to(rt.device())
    optimizer = rt.SGD(model[0].parameters())
    head = copy.deepcopy(model[1]) if how == "stranger" else model[1]
    kind = MasterSGD if how == "masters" else torch.optim.SGD
    other = kind(head.parameters())
    head.requires_grad_(how != "thaw")
    try:
        with rt.join(model, optimizer) as run:
            for step in run.steps(20):
                head.requires_grad_(how != "thaw" or step > 2)
                head(model[0](x[run.indices(SAMPLES, BATCH)])).square().mean().backward()
                other.step()
                other.zero_grad()
                optimizer.step()
                optimizer.zero_grad()
    except rumor.Error as refusal:
        return str(refusal)


def own_batches(how):
    """Takes no samples from Rumor. Returns what torchrun would have set, or why it failed."""
    device = rt.device()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    rank = int(os.environ["RANK"])
    torch.manual_seed(0 if how == "one seed" else rank)
    data = torch.Generator().manual_seed(rank if how == "own seeds" else 0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5 * (how != "own targets"))).to(device)
    optimizer = rt.SGD(model.parameters())
    try:
        with rt.join(model, optimizer) as run:
            for step in run.steps(FOR_EVER):
                x = torch.randn(BATCH, 6, generator=data).to(device)
                target = rank if how == "own targets" else 0
                ((model(x) - target).square().mean() * (step > 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
                if Path("stop").exists():
                    break
    except rumor.Error as failure:
        return str(failure)
    assert not model._forward_pre_hooks
    return [int(os.environ[name]) for name in names]


def samples_read(batch, steps=FOR_EVER):
    """What this rank has trained on, by step. Rank 0 holds at step 20 until it is told to go."""
    model = nn.Linear(1, 1).to(rt.device())
    optimizer, read = rt.SGD(model.parameters()), {}
    try:
        with rt.join(model, optimizer) as run:
            for step, rows in run.steps(steps, forked_loader(run, batch, 1)):
                assert torch.equal(rows, run.indices(SAMPLES, batch))
                if (step, run.rank) == (20, 0):
                    Path("holding").touch()
                    wait_until(Path("go").exists, "the file 'go'")
                optimizer.step()
                if run.step > step:
                    read[step] = (len(run.grid), rows.tolist())
    except rumor.Ended:
        pass
    return read


def ends_abruptly(how):
    """Ends at step 5, after the update and before its scheduler's step."""
    os.setpgid(0, 0)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    model = nn.Linear(1, 1).to(rt.device())
    optimizer = rt.wrap(torch.optim.Adam(model.parameters(), 1))
    scheduler = lr.ExponentialLR(optimizer, 0.5)
    with rt.join(model, optimizer, state={"scheduler": scheduler}) as run:
        if run.step:
            updates = int(optimizer.state[model.weight]["step"])
            return run.step, updates, optimizer.param_groups[0]["lr"]
        for step, _ in run.steps(FOR_EVER, forked_loader(run, BATCH, 2)):
            model.weight.sum().backward()
            optimizer.step()
            if step == 5 and how == "raises":
                raise ZeroDivisionError
            if step == 5:
                Path("holding").touch()
                wait_until(lambda: not multiprocessing.active_children(), "the loader's death")
                if how == "trips":
                    raise ConnectionResetError
            scheduler.step()
