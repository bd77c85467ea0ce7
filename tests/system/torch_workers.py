"""Training scripts for test_torch_job.py. Each runs in a process of its own."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import rumor
import rumor.torch as rt
from support.processes import ROOT, wait_until

FOR_EVER = 10**8
SAMPLES, BATCH = 4096, 8


def main(folder, rank, environment, script, options):
    os.chdir(folder)
    os.environ.update(environment, RUMOR_RANK=str(rank))
    # A shell has its background jobs ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.save(script(**options), f"result-{os.getpid()}.pt")


def make_data():
    x = torch.randn(SAMPLES, 6, generator=torch.Generator().manual_seed(0))
    return x, x[:, :2].sin()


def make_model(seed, norm=True):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    model = nn.Sequential(nn.Linear(6, 8), middle, nn.Tanh(), nn.Linear(8, 2))
    model.rare = nn.Parameter(torch.ones(2))
    return model


def make_optimizer(model, wrapped):
    return (
        rt.wrap(torch.optim.AdamW(model.parameters(), 0.01))
        if wrapped
        else rt.AdamW(model.parameters(), 0.01)
    )


def loss_of(model, x, y, uses_rare=False):
    out = model(x.to(model.rare.device))
    return (out * model.rare - y.to(out) if uses_rare else out - y.to(out)).square().mean()


def rate_at(step):
    return 1 / (1 + step % 1000)


def uses_rare(step, replica):
    return step % 3 == 0 and replica == 1


def shared_gradients(wrapped):
    """Replica 1 alone uses one tensor at some steps, and overflows at step 4."""
    x, y = make_data()
    model = make_model(int(os.environ["RUMOR_RANK"]), norm=False).to(rt.device())
    optimizer = make_optimizer(model, wrapped)
    with rt.join(model, optimizer) as run:
        for step in run.steps(8):
            chosen = run.indices(SAMPLES, BATCH, shuffle=False)
            loss = loss_of(model, x[chosen], y[chosen], uses_rare(step, run.rank))
            (loss * float("inf") if (step, run.rank) == (4, 1) else loss).backward()
            ranks = torch.tensor([run.rank + 1.0], device=rt.device())
            assert (run.allreduce(ranks), ranks.item()) == (2, 3)
            optimizer.step()
            optimizer.zero_grad()
    return model.cpu().state_dict()


def until_told(wrapped=False, hold_first_step=False, stop_after=None, overflow=False):
    """Trains until the file `stop` exists, and checks at every step what must always hold."""
    x, y = make_data()
    model = make_model(os.getpid()).to(rt.device())
    compiled = torch.compile(model, backend="eager")
    optimizer = make_optimizer(model, wrapped)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_at)
    scaler = torch.amp.GradScaler(rt.device().type, init_scale=4, growth_interval=FOR_EVER)
    notes = {"made_by": os.getpid()}
    state = {"scheduler": scheduler, "scaler": scaler, "notes": notes}
    with rt.join(compiled, optimizer, state=state) as run:
        moments = optimizer.state_dict()["state"]
        start = {
            "step": run.step,
            "updates": int(moments[1]["step"]) if moments else 0,
            "batches_tracked": int(model[1].num_batches_tracked),
            "scale": scaler.get_scale(),
            **notes,
        }
        data = torch.utils.data.TensorDataset(torch.arange(SAMPLES), x, y)
        loader = torch.utils.data.DataLoader(
            data,
            batch_sampler=run.sampler(SAMPLES, BATCH),
            num_workers=1,
            multiprocessing_context="fork",
        )
        steps = []
        for step, (chosen, inputs, targets) in run.steps(FOR_EVER, loader):
            assert torch.equal(chosen, run.indices(SAMPLES, BATCH))
            assert optimizer.param_groups[0]["lr"] == 0.01 * rate_at(step)
            if hold_first_step and not steps:
                Path("holding").touch()
                wait_until(Path("release").exists, "the file 'release'")
            if run.is_leader and Path("evaluate").exists():
                with run.away():
                    Path("evaluate").rename("holding")
                    wait_until(Path("release").exists, "the file 'release'")
            loss = loss_of(model, inputs, targets)
            scaler.scale(loss * float("inf") if overflow and step == 2 else loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            run.log(loss=loss)
            steps.append(step)
            if len(steps) == stop_after:
                Path("stop").touch()
            if Path("stop").exists():
                break
        own_mean = model[1].running_mean.cpu().clone()
        run.finish(lambda: {"loss": loss_of(model.eval(), x, y)})
    return {
        "start": start,
        "steps": steps,
        "own_mean": own_mean,
        "leader": run.is_leader,
        "model": model.cpu().state_dict(),
    }


def example(command, dies_at=None):
    """Runs one of examples/ as it is. At the step `dies_at` its call of `log` kills it."""
    log = rt.Run.log

    def log_or_die(run, **figures):
        if run.step == dies_at:
            signal.raise_signal(signal.SIGKILL)
        log(run, **figures)

    rt.Run.log = log_or_die
    # For its DataLoader, since this process has inherited another way.
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = command.split()
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")


def misbehave(how):
    x, y = make_data()
    model = make_model(0).to(rt.device())
    model[3].bias.requires_grad_(False)
    optimizer = rt.AdamW(model.parameters())
    try:
        with rt.join(model, optimizer) as run:
            for step in run.steps(FOR_EVER):
                if step >= 3 and how == "assign":
                    model.load_state_dict(model.state_dict(), assign=True)
                if step >= 3 and how == "thaw":
                    model.requires_grad_(True)
                if step >= 3 and how == "interrupt":
                    signal.raise_signal(signal.SIGINT)
                if step == 1:
                    continue
                loss_of(model, x[:BATCH], y[:BATCH]).backward()
                optimizer.step()
    except (rumor.Error, KeyboardInterrupt) as raised:
        return repr(raised)


def log_and_score(raises=False):
    model = torch.nn.Linear(2, 1).to(rt.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    with rt.join(model, optimizer) as run:
        for step in run.steps(5):
            model(torch.ones(2, device=rt.device())).sum().backward()
            optimizer.step()
            run.log(loss=1)
            if raises and step == 3:
                raise KeyError("label")
        run.finish(lambda: run.log(score=7) or {})
