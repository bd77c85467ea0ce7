"""Scripts that call torch.distributed, for test_torch_group.py."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import rumor
import rumor.torch as rt
from support.processes import wait_until
from torch_workers import BATCH, FOR_EVER, SAMPLES, loss_of, make_data, make_model

# More than goes through the coordinator, and no multiple of the ranks.
LARGE = 300_001


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=rt.device())


def reduced(value, op=ReduceOp.SUM, **options):
    dist.all_reduce(value, op, **options)
    return value


def gathered(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def told(item, source=0):
    items = [item if dist.get_rank() == source else None]
    dist.broadcast_object_list(items, source)
    return items[0]


def check_reductions(rank, size):
    values = torch.tensor([[r + 1, 6 - r, 3] for r in range(size)])
    folds = {
        ReduceOp.SUM: values.sum(0),
        ReduceOp.PRODUCT: values.prod(0),
        ReduceOp.MIN: values.amin(0),
        ReduceOp.MAX: values.amax(0),
    }
    for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float64):
        for op, wanted in folds.items():
            assert (
                reduced(values[rank].to(rt.device(), dtype, copy=True), op).tolist()
                == wanted.tolist()
            )
    assert reduced(tensor(rank + 1.0), ReduceOp.AVG).item() == (size + 1) / 2
    assert reduced(tensor(1.0), dist._make_nccl_premul_sum(0.5)).item() == size / 2
    assert reduced(tensor(2**60 + 1)).item() == size * (2**60 + 1)
    assert reduced(tensor(1 + 2j)).item() == size * (1 + 2j)
    assert reduced(tensor([rank == 0, False])).tolist() == [True, False]
    assert reduced(tensor(8 | 1 << rank), ReduceOp.BOR).item() == 8 + 2**size - 1
    assert reduced(tensor(8 | 1 << rank), ReduceOp.BAND).item() == (8 if size > 1 else 9)
    assert reduced(tensor(8), ReduceOp.BXOR).item() == 8 * (size % 2)
    assert reduced(tensor([])).numel() == 0
    with pytest.raises(TypeError, match="BAND is not defined"):
        reduced(tensor(1.0), ReduceOp.BAND)
    grid = torch.ones(2, 3, device=rt.device())
    dist.all_reduce(grid[:, 1], async_op=True).wait()
    assert grid.tolist() == [[1, size, 1]] * 2
    value = tensor(1.0)
    dist.reduce(value, size - 1)
    assert value.item() == (size if rank == size - 1 else 1)
    assert functional.all_reduce(tensor([2.0]), "sum", dist.group.WORLD).tolist() == [2 * size]


def check_moves(rank, size, count):
    def own(r):
        return torch.arange(count, device=rt.device()) + 1000 * r

    every = [own(r) for r in range(size)]
    assert torch.equal(reduced(own(rank)), sum(every))
    value = own(rank)
    dist.broadcast(value, size - 1)
    assert torch.equal(value, every[-1])
    slots = [own(-1) for _ in range(size)]
    dist.all_gather(slots, own(rank))
    assert torch.equal(torch.cat(slots), torch.cat(every))
    joined = torch.cat(slots).zero_()
    dist.all_gather_into_tensor(joined, own(rank))
    assert torch.equal(joined, torch.cat(every))
    dist.reduce_scatter_tensor(value, joined)
    assert torch.equal(value, size * own(rank))
    dist.reduce_scatter(value, every, ReduceOp.MAX)
    assert torch.equal(value, own(rank))
    slots = [own(-1) for _ in range(size)]
    dist.gather(own(rank), slots if rank == 0 else None)
    assert rank != 0 or torch.equal(torch.cat(slots), joined)
    dist.scatter(value.zero_(), every if rank == 0 else None)
    assert torch.equal(value, own(rank))


def check_objects(rank, size):
    assert gathered({"text": "x" * rank}) == [{"text": "x" * r} for r in range(size)]
    assert told(["name", 7], size - 1) == ["name", 7]
    items = [None] * size
    dist.gather_object(rank, items if rank == 0 else None)
    assert rank != 0 or items == list(range(size))
    mine = [None]
    dist.scatter_object_list(mine, [str(r) * r for r in range(size)])
    assert mine == [str(rank) * rank]
    slots = [torch.zeros(r + 1, device=rt.device()) for r in range(size)]
    dist.all_gather(slots, tensor([rank + 1.0] * (rank + 1)))
    assert [slot.tolist() for slot in slots] == [[r + 1] * (r + 1) for r in range(size)]


def check_everything():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    check_reductions(rank, size)
    check_moves(rank, size, 5)
    check_moves(rank, size, LARGE)
    check_objects(rank, size)
    assert rt.absent_ranks() == ()


def start(**options):
    dist.init_process_group("rumor", **options)
    model = make_model(0, norm=False).to(rt.device())
    return model, rt.SGD(model.parameters(), 0.01)


def train(run, model, optimizer):
    x, y = make_data()
    chosen = run.indices(SAMPLES, BATCH)
    loss_of(model, x[chosen], y[chosen]).backward()
    optimizer.step()
    optimizer.zero_grad()


def every_call():
    os.environ.pop("MASTER_ADDR", None)
    model, optimizer = start(device_id=torch.device(rt.device().type, rt.device().index or 0))
    rank, size = dist.get_rank(), dist.get_world_size()
    check_everything()
    pair = dist.new_group([0, size - 1] if size > 1 else [0])
    with pytest.raises(rumor.Error, match="remove that wrapper"):
        torch.nn.parallel.DistributedDataParallel(model)
    with pytest.raises(NotImplementedError, match="Use all_gather"):
        dist.all_to_all_single(torch.ones(size), torch.ones(size))
    with rt.join(model, optimizer) as run:
        dist.barrier()
        # The second loop begins with the step at which the first has ended.
        for total in (3, 6):
            for step in run.steps(total):
                assert reduced(tensor(step)).item() == size * step
                if step == 4:
                    check_everything()
                train(run, model, optimizer)
                if rank in (0, size - 1):
                    assert reduced(tensor(rank), group=pair).item() == size - 1
            assert reduced(tensor(-total)).item() == -size * total
    check_everything()
    samples = list(torch.utils.data.DistributedSampler(range(6), shuffle=False))
    dist.destroy_process_group()
    return samples


def mismatches():
    model, optimizer = start(timeout=timedelta(seconds=30))
    rank = dist.get_rank()
    errors = []

    def fails(call, *arguments, **options):
        with pytest.raises(rumor.Error) as raised:
            call(*arguments, **options)
        errors.append(str(raised.value))

    fails(dist.all_reduce, torch.ones(rank + 1))
    with pytest.raises(RuntimeError, match="without a backend"):
        dist.new_group(backend="gloo")
    with rt.join(model, optimizer) as run:
        for step in run.steps(3):
            if step == 0:
                fails(dist.broadcast, torch.ones(1), rank)
            if (step, rank) == (1, 1):
                fails(dist.barrier)
            train(run, model, optimizer)
    hasty = dist.new_group(timeout=timedelta(seconds=0.1))
    if rank == 0:
        fails(dist.barrier, hasty)
        Path("gave-up").touch()
    wait_until(Path("gave-up").exists, "rank 0 to give up")
    return errors


def logging_loop(every):
    """Rank 1 is slow. It trains until the file `stop` exists."""
    model, optimizer = start()
    seen = {}
    with rt.join(model, optimizer) as run:
        for step in run.steps(FOR_EVER):
            if run.rank == 1:
                time.sleep(0.02)
            train(run, model, optimizer)
            if step % every == 0:
                seen[step] = (reduced(tensor(step + run.rank)).item(), told(step, 1))
                if told(Path("stop").exists()):
                    break
    return seen


def evaluating_alone():
    """Under gossip, rank 0 needs the weights of those who wait for it."""
    model, optimizer = start()
    scores = []

    def evaluate():
        score = None
        if run.rank == 0:
            with run.averaged():
                score = model[0].weight.sum().item()
        scores.append(told(score))

    with rt.join(model, optimizer) as run:
        for step in run.steps(FOR_EVER):
            if step == 2:
                evaluate()
            train(run, model, optimizer)
            mean = reduced(model[0].weight.detach().sum(), ReduceOp.AVG).item()
            # Rank 0 is absent until it is back.
            if step < 4 or rt.absent_ranks():
                continue
            if len(scores) == 1:
                own = mean
                evaluate()
            elif run.rank == 0:
                run.stop()
        ranks = gathered(run.rank)
    return scores, own, ranks


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_meeting(number):
    """The process dies as it begins that meeting from now."""
    circle = dist.group.WORLD._circle
    meet, calls = circle.meet, iter(range(1, FOR_EVER))
    circle.meet = lambda *a, **k: die() if next(calls) == number else meet(*a, **k)


def through_losses(deaths=None):
    """`deaths` gives a step and what happens in it. It trains until the file `stop` exists."""
    model, optimizer = start()
    rank = dist.get_rank()
    set_up = (told(os.getpid(), 1), gathered(os.getpid()))
    dist.barrier()
    model.wide = torch.nn.Parameter(torch.full((LARGE,), float(os.getpid())), requires_grad=False)
    dist.broadcast(model.wide.data, 1)
    seen = {}
    with rt.join(model, optimizer) as run:
        dist.barrier()
        # A replacement must keep the weights of its heal.
        weight, joined = model[0].weight.data, model[0].weight.detach().clone()
        dist.broadcast(weight, 1)
        torch.testing.assert_close(reduced(weight).div_(dist.get_world_size()), joined)
        for step in run.steps(FOR_EVER):
            death = (deaths or {}).get(step)
            if death == "reducing":
                die_in_meeting(3)
            total = reduced(torch.full((LARGE if step < 8 else 1,), rank + 1.0))
            assert total.min() == total.max()
            absent = rt.absent_ranks()
            if death == "gathering":
                die_in_meeting(2)
            names = gathered("x" * (100 * rank))
            flag = torch.zeros(1)
            dist.broadcast(flag, 0)
            train(run, model, optimizer)
            seen[step] = (total[0].item(), absent, [len(name) // 100 for name in names])
            if reduced(tensor(Path("stop").exists()), ReduceOp.MAX):
                break
    return set_up, model.wide[0].item(), seen, gathered(rank), rt.absent_ranks()


def lost_source():
    model, optimizer = start()
    with rt.join(model, optimizer) as run:
        for step in run.steps(3):
            if step < 2:
                assert told(step) == step
            elif run.rank == 0:
                die()
            else:
                with pytest.raises(rumor.Interrupted) as raised:
                    told(step)
            train(run, model, optimizer)
    if run.rank == 2:
        die()
    return str(raised.value), gathered(run.rank)


def within_replica():
    from rumor.torch import _replica

    groups = _replica.axis_group("model"), _replica.host_group("model")
    sums = [reduced(torch.tensor(dist.get_rank() + 1), group=group).item() for group in groups]
    Path(f"met-{os.getpid()}").touch()
    wait_until(lambda: _replica.is_broken() or Path("stop").exists(), "the end")
    return sums, _replica.is_broken()


def gathering_through_a_resize():
    """Higher ranks have longer objects. It ends once a newcomer has taken part."""
    model, optimizer = start()
    with rt.join(model, optimizer) as run:
        for _ in run.steps(FOR_EVER):
            train(run, model, optimizer)
            lengths = [len(item) for item in gathered("x" * (100 * run.rank))]
            is_newcomer_in = run.rank == 2 and not rt.absent_ranks()
            if reduced(tensor(is_newcomer_in), ReduceOp.MAX):
                break
    return lengths


def setting_up(is_replacement=False):
    """Rank 0 is the source, and its replacement has a longer name and other values."""
    model, optimizer = start()
    names = ["the replacement's" if is_replacement else "first", os.getpid()]
    dist.broadcast_object_list(names)
    # Too large to be kept, and the last of the others find no room.
    calls = [lambda: dist.broadcast(torch.full((LARGE,), os.getpid()), 0)]
    calls += [lambda: reduced(torch.ones(16_000))] * 84
    calls += [lambda: dist.broadcast(torch.full((100_000,), os.getpid()), 0)]
    refused = []
    for number, call in enumerate(calls):
        try:
            call()
        except rumor.Error as refusal:
            assert "was not kept" in str(refusal)
            refused.append(number)
    dist.barrier()
    if not is_replacement:
        with rt.join(model, optimizer) as run:
            for step in run.steps(FOR_EVER):
                # These push out the records that are only recent.
                for _ in range(130 if step == 0 else 0):
                    reduced(torch.ones(4_000))
                train(run, model, optimizer)
                if run.rank == 0 and step == 1:
                    die()
                if Path("stop").exists():
                    break
    return names, refused
