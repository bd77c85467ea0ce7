"""Training scripts for test_torch_fsdp.py. Each runs in a process of its own."""

import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import rumor
import rumor.torch as rt
from rumor.torch import _backend
from rumor.torch._entry import Entry
from rumor.torch._shards import Sharding
from support.processes import ROOT, wait_until

FOR_EVER = 10**8
SAMPLES, TOKENS, WIDTH = 1200, 11, 32
# Of all workers together.
BATCH = 24
MAX_NORM = 0.05


class Adapted(nn.Module):
    """LoRA of rank 1, so that only the first shard has a row of `down`."""

    def __init__(self):
        super().__init__()
        # Each shard of it is large enough for a file of its own.
        self.base = nn.Parameter(torch.randn(1601, WIDTH) / 40, requires_grad=False)
        self.down = nn.Linear(WIDTH, 1, bias=False)
        self.up = nn.Linear(1, WIDTH)

    def forward(self, x):
        return (x @ self.base.T).tanh() @ self.base + self.up(self.down(x))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.block = Adapted()
        self.head = nn.Linear(WIDTH, TOKENS)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.tensor(0.25))

    def forward(self, samples):
        x = samples.to(self.scale.device) % TOKENS
        logits = self.head(self.block(self.embedding(x))).float() * self.scale
        return nn.functional.cross_entropy(logits, (3 * x + 1) % TOKENS)


def make_model():
    torch.manual_seed(0)
    return Awkward()


def make_sharded(**options):
    """As a model that fits on no device is made."""
    weights, mesh = make_model().state_dict(), rt.mesh()
    with torch.device("meta"):
        model = Awkward()
    for module in (model.block, model):
        fully_shard(module, mesh=mesh, **options)
    model.to_empty(device=rt.device())
    with torch.no_grad():
        for name, own in model.state_dict().items():
            whole = weights[name].to(rt.device())
            is_split = isinstance(own, DTensor)
            own.copy_(distribute_tensor(whole, mesh, [Shard(0)]) if is_split else whole)
    return model


def make_optimizer(model, kind):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if kind == "lamb":
        return rt.Lamb(trained, 0.02)
    if kind == "wrapped_adamw":
        return rt.wrap(make_optimizer(model, "fused"))
    # A large eps lets the gradients' scale show. NAdam has no fused twin.
    return {"fused": torch.optim.AdamW, "wrapped": torch.optim.NAdam}[kind](trained, 0.02, eps=0.01)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def whole_model(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: whole(tensor) for name, tensor in state.items()}


def one_process(kind, steps):
    model = make_model()
    optimizer = make_optimizer(model, kind)
    norms, total = [], torch.zeros(TOKENS, WIDTH)
    for samples in torch.arange(steps * BATCH).split(BATCH):
        model(samples).backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])
        assert norm > MAX_NORM
        nn.utils.clip_grads_with_norm_(model.parameters(), MAX_NORM, norm - 1e-6)
        norms.append(float(norm))
        optimizer.step()
        optimizer.zero_grad()
        total += model.head.weight.detach()
    moments = optimizer.state_dict()["state"][1]
    return {"model": model.state_dict(), "norms": norms, "moments": moments, "total": total}


def exact(kind, steps, is_sharded=True, torch_clips=False):
    """The same training as `one_process`, with two backward passes in each step."""
    model = make_sharded() if is_sharded else make_model().to(rt.device())
    optimizer = make_optimizer(model, kind)
    rt.convert(optimizer, max_grad_norm=None if torch_clips else MAX_NORM)
    notes = {"total": torch.zeros_like(model.head.weight)}
    norms, seen = [], []
    everything = torch.arange(BATCH)
    with rt.join(model, optimizer, state={"notes": notes}) as run:
        first = run.step
        for _ in run.steps(steps):
            samples = run.indices(SAMPLES, BATCH // run.live, shuffle=False)
            for number, half in enumerate(samples.chunk(2)):
                if is_sharded:
                    model.set_requires_gradient_sync(number == 1)
                (model(half) / 2).backward()
            if torch_clips:
                norm = whole(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
            norms.append(float(norm if torch_clips else optimizer.grad_norm()))
            seen += samples.tolist()
            notes["total"] = notes["total"].to(rt.device()) + model.head.weight.detach()
            # It leaves the root's parameters whole.
            with torch.no_grad():
                model(everything)
        moments = {k: whole(v) for k, v in optimizer.state_dict()["state"][1].items()}
        run.finish(lambda: {"loss": model(everything)})
    results = {"first": first, "norms": norms, "seen": seen, "moments": moments}
    return results | {"model": whole_model(model), "total": whole(notes["total"])}


def until_told(kind, dies_in=None, dies_by=signal.SIGKILL):
    """Trains until the file `stop` exists. Once `die` does, it dies within a pass of FSDP."""
    model = make_sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def die(*_):
        if Path("die").exists():
            signal.raise_signal(dies_by)

    if dies_in == "forward":
        model.block.register_forward_pre_hook(die, prepend=True)
    if dies_in == "backward":
        model.block.up.register_full_backward_hook(die)
    optimizer = make_optimizer(model, "fused" if kind == "muon" else kind)
    optimizers = [optimizer]
    if kind == "muon":
        # Its step has collectives of its own.
        optimizers.append(torch.optim.Muon([model.head.weight], 0.001, ns_steps=1))
    with rt.join(model, optimizers) as run:
        first, moments = run.step, optimizer.state_dict()["state"]
        updates = int(moments[1]["step"]) if moments else 0
        turns = []
        for step in run.steps(FOR_EVER):
            model(run.indices(SAMPLES, 4)).backward()
            for each in optimizers:
                each.step()
            model.zero_grad()
            if run.every(16):
                with run.averaged(), torch.no_grad():
                    turns.append((step, model(torch.arange(BATCH)).item()))
            if run.rank == 1 and Path("hold").exists():
                Path("hold").rename("holding")
                wait_until(Path("release").exists, "the file 'release'")
            if Path("stop").exists():
                run.stop()
        run.finish(lambda: {"loss": model(torch.arange(BATCH))})
    return {"first": first, "updates": updates, "turns": turns, "model": whole_model(model)}


def last_words(**options):
    with pytest.raises(rumor.Stopped) as stopped:
        until_told(**options)
    return str(stopped.value)


def breaks():
    model = make_model().to(rt.device())
    optimizer = make_optimizer(model, "fused")
    steps = rt.steps(model, optimizer, FOR_EVER, torch.arange(SAMPLES).split(4))
    for step, samples in steps:
        model(samples).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= 5:
            break
    return model.state_dict()


def example(command, dies_at=None, environment=None):
    """Runs one of examples/ as it is, and dies as its schedule reaches `dies_at`."""
    os.environ.update(environment or {})
    sys.path.insert(0, str(ROOT / "examples"))
    gpt = __import__("gpt")
    rate = gpt.warmup_cosine

    def rate_or_die(step, steps):
        if step == dies_at:
            signal.raise_signal(signal.SIGKILL)
        return rate(step, steps)

    gpt.warmup_cosine = rate_or_die
    sys.argv = command.split()
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")


def refusals_then_lamb():
    def refused(model, match):
        """As `join` would, but for its leaving the job."""
        with pytest.raises(rumor.Error, match=match):
            for name, parameter in model.named_parameters():
                Sharding([model]).admit(name, parameter)
                Entry(name, parameter).describe()

    mesh = rt.mesh()
    assert mesh is rt.mesh()
    refused(fully_shard(nn.Linear(4, 4)), r"'weight' .* use fully_shard\(module, mesh=rt.mesh")
    partly = nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=mesh), nn.Linear(4, 4))
    refused(partly, "'1.weight' is trained but not sharded")
    by_columns = fully_shard(
        nn.Linear(4, 4, False), mesh=mesh, shard_placement_fn=lambda _: Shard(1)
    )
    refused(by_columns, "only tensors that are split by rows")
    refused(fully_shard(nn.Linear(4, 4, device="meta"), mesh=mesh), "call model.to_empty")
    alone = fully_shard(nn.Linear(4, 4), mesh=mesh)
    optimizer = rt.AdamW(alone.parameters(), max_grad_norm=1)
    alone(torch.ones(4, device=rt.device())).sum().backward()
    with pytest.raises(rumor.Error, match="only within a job"):
        optimizer.step()
    return exact("lamb", 3, torch_clips=True)


def on_two_machines():
    """The sum of the ranks' ones, or why they may not send them."""
    # A worker otherwise names an address of the machine's own network, and gloo would call that.
    os.environ["RUMOR_ADVERTISE"] = "127.0.0.1"
    world = _backend.open_world()
    world.machine = 1 + world.worker.info.rank
    try:
        group = rt.mesh().get_group()
    except rumor.Error as error:
        return str(error)
    ones = torch.ones(1, device=rt.device())
    torch.distributed.all_reduce(ones, group=group)
    return f"sum {ones.item():g}"
