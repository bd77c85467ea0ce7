"""Scripts with several stock optimizers, for test_torch_several.py.

Each also runs in one process with nothing of Rumor's, on the batches of all `ranks`.
"""

import contextlib
import os
import signal
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import rumor
import rumor.torch as rt
from torch_overlap_workers import await_a_bucket, sent_bytes

ALONE = SimpleNamespace(steps=range, rank=0)


def enter(ranks, model, optimizers, state):
    return contextlib.nullcontext(ALONE) if ranks else rt.join(model, optimizers, state=state)


def draw(run, ranks, step, turn, width):
    seeds = ((step * 10 + turn) * 10 + rank for rank in ranks or [run.rank])
    rows = [torch.randn(4, width, generator=torch.Generator().manual_seed(s)) for s in seeds]
    return torch.cat(rows).to(rt.device())


def outcome(model, optimizers):
    states = [each.state_dict() for each in optimizers]
    return {
        "weights": {name: value.cpu() for name, value in model.state_dict().items()},
        "rates": [state["param_groups"][0]["lr"] for state in states],
        "state": [
            {
                key: {name: value.cpu() for name, value in slots.items()}
                for key, slots in state["state"].items()
            }
            for state in states
        ],
    }


def one_backward(
    ranks=None, first=torch.optim.NAdam, width=8, scales=False, has_steps=True, overlaps=False
):
    """The matrices go to `first`, and the rest to a clipped AdamW. Rank 1 overflows in one step."""
    torch.manual_seed(0)
    layers = (nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    model = nn.Sequential(*layers).to(rt.device())
    biases = [model[0].bias, model[2].bias]
    optimizers = [first([model[0].weight, model[2].weight], 0.01), torch.optim.AdamW(biases, 0.02)]
    schedulers = {"a": ExponentialLR(optimizers[0], 0.9), "b": ExponentialLR(optimizers[1], 0.8)}
    scaler = torch.amp.GradScaler(rt.device().type, 64, enabled=scales)
    if ranks:
        optimizers[1].register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(biases, 0.01) and None
        )
    else:
        rt.convert(optimizers[1], max_grad_norm=0.01)
    with enter(ranks, model, optimizers, schedulers) as run:
        for step in run.steps(6) if has_steps else range(6):
            loss = model(draw(run, ranks, step, 0, width)).square().mean()
            overflows = scales and step == 2 and 1 in (ranks or [run.rank])
            before = sent_bytes()
            scaler.scale(loss * torch.inf if overflows else loss).backward()
            if overlaps and not ranks and step == 5:
                await_a_bucket(before)
            for optimizer, scheduler in zip(optimizers, schedulers.values(), strict=True):
                scaler.step(optimizer)
                optimizer.zero_grad()
                scheduler.step()
            scaler.update()
            # Each of two replicas sends every gradient once, and no second time.
            assert not overlaps or not step or sent_bytes() - before < 1.1 * 4 * 2 * width**2
        assert ranks or run.step == 6
    return outcome(model, optimizers)


def gan(ranks=None, steps=9, width=8, dies_at=None, quits_at=None, looks_at=None, decay=0.0):
    """The critic steps 0, 1 or 2 times, and every other time on top of what the generator's
    backward pass has left it. The generator rests in one step of four."""
    torch.manual_seed(0)
    generator = nn.Linear(width, width).to(rt.device())
    critic = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)).to(rt.device())
    both = nn.ModuleDict({"generator": generator, "critic": critic})
    opt_d = torch.optim.Adam(critic.parameters(), 0.01, eps=1e-3, weight_decay=decay)
    opt_g = torch.optim.RAdam(generator.parameters(), 0.02)
    scheduler = ExponentialLR(opt_d, 0.9)
    state = {"critic": critic, "scheduler": scheduler}
    with enter(ranks, generator, [opt_d, opt_g], state) as run:
        for step in run.steps(steps):
            if step == quits_at and run.rank == 1:
                break
            for turn in range(step % 3):
                real, noise = (draw(run, ranks, step, 2 * turn + i, width) for i in range(2))
                if step % 2 or turn:
                    opt_d.zero_grad()
                (critic(generator(noise).detach()).mean() - critic(real + 1).mean()).backward()
                opt_d.step()
                if quits_at is None:
                    critic[2].weight.data.clamp_(-0.3, 0.3)
            if quits_at is None:
                scheduler.step()
            if step == dies_at:
                signal.raise_signal(signal.SIGKILL)
            if step == looks_at and run.rank == 1:
                with run.averaged():
                    critic(generator.weight)
            if step % 4 != 3:
                opt_g.zero_grad()
                (-critic(generator(draw(run, ranks, step, 9, width))).mean()).backward()
                opt_g.step()
            assert ranks or step == looks_at or run.step == step
    return outcome(both, [opt_d, opt_g]) | {"decay": opt_d.param_groups[0]["weight_decay"]}


def misstep(how):
    model = nn.Linear(1, 1).to(rt.device())
    optimizers = [torch.optim.NAdam([each]) for each in model.parameters()]
    kept = optimizers[0].step
    try:
        with rt.join(model, optimizers) as run:
            for _ in run.steps(2):
                kept() if how == "kept" else optimizers[run.rank].step()
    except rumor.Error as refusal:
        return str(refusal)


def away_between_optimizers():
    model = nn.Linear(1, 1).to(rt.device())
    first, second = (torch.optim.SGD([each], 0.1) for each in model.parameters())
    try:
        with rt.join(model, [first, second]) as run:
            for _ in run.steps(30):
                first.step()
                with run.away():
                    pass
                second.step()
    except rumor.Error as refusal:
        return str(refusal)


def constant_gradients(told_of):
    """Three optimizers push a weight each. Returns how far, and the rates that the script sees."""
    model = nn.ParameterList(torch.ones(32) for _ in range(3)).to(rt.device())
    kinds = (torch.optim.SGD, rt.SGD, lambda *given: rt.wrap(torch.optim.SGD(*given)))
    optimizers = [kind([weight], 0.01) for kind, weight in zip(kinds, model, strict=True)]
    with rt.join(model, optimizers[:told_of]) as run:
        for _ in run.steps(40):
            run.indices(100, 1)
            for weight, optimizer in reversed(list(zip(model, optimizers, strict=True))):
                weight.grad = torch.full_like(weight, -1 - 2 * int(os.environ["RUMOR_RANK"]))
                optimizer.step()
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    return [weight.mean().item() - 1 for weight in model], rates
