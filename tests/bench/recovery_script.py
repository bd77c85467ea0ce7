"""The demo's model under Rumor or DDP, for bench_recovery.py.

After each step it prints its rank, its process id, how many ranks train, and the machine's clock.
"""

import os
import sys
import time

import torch
from torch import nn

BATCH = 64


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    x, y = torch.rand(BATCH, 784), torch.randint(10, (BATCH,))
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def report(rank: int, live: int) -> None:
    os.write(1, f"{rank} {os.getpid()} {live} {time.monotonic()}\n".encode())


def under_rumor(model: nn.Module) -> None:
    import rumor.torch as rt

    optimizer = rt.AdamW(model.parameters())
    with rt.join(model, optimizer) as run:
        for _ in run.steps(10**8):
            take_step(model, optimizer)
            report(run.rank, run.live)


def under_ddp(model: nn.Module) -> None:
    from torch import distributed

    # The agent's store outlives a restart, and would hand out the dead processes' addresses.
    store, rank, size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        take_step(model, optimizer)
        report(rank, size)


if __name__ == "__main__":
    torch.set_num_threads(1)
    train = {"rumor": under_rumor, "ddp": under_ddp}[sys.argv[1]]
    train(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)))
