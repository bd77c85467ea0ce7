"""rumor.torch's optimizers outside a job, beside torch.optim's."""

import collections
import copy
import io

import pytest

from support import binding
from support.processes import DEVICE

binding.require()
torch = pytest.importorskip("torch")
rumor = pytest.importorskip("rumor")
rt = pytest.importorskip("rumor.torch")
nn = torch.nn

pytestmark = pytest.mark.gpu

KINDS = [
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "betas": (0.8, 0.95)}),
    ("Adamax", {"lr": 0.01}),
    ("Adagrad", {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {"lr": 0.002, "centered": True, "momentum": 0.5}),
    ("Adadelta", {"maximize": True}),
]


class Net(nn.Module):
    """Has a 4-d weight, tied weights, a frozen one and one that is used only at some steps."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 3)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.sometimes = nn.Parameter(torch.ones(4))
        self.to(DEVICE)

    def forward(self, step):
        x = torch.randn(8, 3, 5, 5, generator=torch.Generator().manual_seed(step))
        hidden = self.conv(x.to(self.conv.weight)).mean((2, 3))
        out = self.second(self.first(hidden.to(self.first.weight.dtype)).tanh())
        return (out * self.sometimes if step % 3 == 1 else out).float().square().mean()


def groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": rest, "weight_decay": 0.0}, {"params": matrices, "weight_decay": 0.05}]


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if scheduler:
            scheduler.step()


def assert_same(ours, theirs, **tolerance):
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_each_kind_follows_torch_and_trades_state_dicts_with_it(kind, options):
    models = Net().to(memory_format=torch.channels_last), Net()
    optimizers = [
        getattr(m, kind)(groups(n), **options)
        for m, n in zip((rt, torch.optim), models, strict=True)
    ]
    assert isinstance(optimizers[0], torch.optim.Optimizer)
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(7), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    assert_same(*models)

    states = [through_a_file(optimizer.state_dict()) for optimizer in optimizers]
    for model, optimizer, state in zip(models, optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(state)
        train(model, optimizer, range(7, 12))
    assert_same(*models)


class OwnAdam(torch.optim.Adam):
    def name(self):
        return "own"


def mixed_groups(parameters, **options):
    first, *rest = parameters
    return torch.optim.Adam([{"params": first, "amsgrad": True}, {"params": rest}], **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "options", "is_fused"),
    [
        *((getattr(torch.optim, kind), options, True) for kind, options in KINDS),
        (torch.optim.Adam, {"fused": True, "lr": torch.tensor(0.01)}, True),
        (lambda p: torch.optim.AdamW([{"params": []}, {"params": p}]), {}, True),
        (torch.optim.NAdam, {}, False),
        (OwnAdam, {"fused": True}, False),
        (mixed_groups, {}, False),
    ],
)
def test_a_converted_optimizer_goes_on_with_its_state_scheduler_and_hooks(make, options, is_fused):
    ours, theirs, calls = Net(), Net(), []
    optimizer, plain = (make(m.parameters(), **copy.deepcopy(options)) for m in (ours, theirs))
    pairs = [
        (model, each, torch.optim.lr_scheduler.ExponentialLR(each, 0.9))
        for model, each in ((ours, optimizer), (theirs, plain))
    ]
    handle = optimizer.register_step_post_hook(lambda seen, *_: calls.append(seen))
    for model, each, scheduler in pairs:
        train(model, each, range(3), scheduler)

    assert rt.convert(optimizer, max_grad_norm=0.05) is rt.convert(optimizer) is optimizer
    assert isinstance(optimizer, rt.Optimizer)
    assert isinstance(optimizer, type(plain)) != is_fused
    optimizer.register_state_dict_pre_hook(calls.append)
    norms = []
    plain.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 0.05))
    )
    for model, each, scheduler in pairs:
        train(model, each, range(3, 7), scheduler)
    assert_same(ours, theirs)
    torch.testing.assert_close(optimizer.grad_norm(), norms[-1], rtol=1e-3, atol=0)
    handle.remove()
    optimizer.step()
    optimizer.state_dict()
    assert calls == [optimizer] * 8


def test_one_cycle_changes_betas_and_clipping_matches():
    ours, theirs = Net(), Net()
    fused = rt.AdamW(ours.parameters(), max_grad_norm=0.05)
    plain = torch.optim.AdamW(theirs.parameters())
    plain.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(theirs.parameters(), 0.05) and None
    )
    for model, optimizer in ((ours, fused), (theirs, plain)):
        train(model, optimizer, range(9), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10))
    assert_same(ours, theirs)


def test_lamb_moves_each_tensor_by_the_rate_times_its_norm():
    model = Net()
    before = model.first.weight.detach().clone()
    train(model, rt.Lamb(model.parameters(), lr=0.01), range(1))
    torch.testing.assert_close((model.first.weight - before).norm(), 0.01 * before.norm())


@pytest.mark.parametrize("make", [rt.AdamW, lambda p: rt.wrap(torch.optim.AdamW(p, fused=True))])
def test_grad_scaler_with_autocast_accumulation_and_an_overflow(make):
    ours, theirs = Net(), Net()
    for model, optimizer in (
        (ours, make(ours.parameters())),
        (theirs, torch.optim.AdamW(theirs.parameters())),
    ):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=256)
        for step in range(6):
            for micro in range(2):
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = model(2 * step + micro)
                scaler.scale(loss * float("inf") if step == 2 else loss).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 128
    assert_same(ours, theirs)


def test_bf16_weights_gather_small_steps_in_masters_that_survive_a_state_dict():
    def make():
        weights = [
            torch.ones(5, dtype=dtype, device=DEVICE) for dtype in (torch.bfloat16, torch.float32)
        ]
        return weights, rt.SGD(weights, lr=2**-12)

    def push(weights, optimizer):
        for _ in range(5):
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            optimizer.step()

    first, optimizer = make()
    push(first, optimizer)
    assert (first[0] == 1).all()
    second, resumed = make()
    second[1].copy_(first[1])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    push(second, resumed)
    assert (second[1] == 1 - 10 * 2**-12).all()
    assert (second[0] == 1 - 2**-8).all()


def test_edited_and_moved_weights_and_new_groups_are_followed():
    models = Net(), Net()
    for model, kind in zip(models, (rt.Adam, torch.optim.Adam), strict=True):
        optimizer = kind(model.first.parameters(), lr=0.01)
        train(model, optimizer, range(2))
        with torch.no_grad():
            model.first.weight.clamp_(-0.1, 0.1)
        model.first.bias.data = model.first.bias.data.clone()
        train(model, optimizer, range(2, 4))
        model.zero_grad()
        optimizer.add_param_group({"params": list(model.conv.parameters()), "lr": 0.02})
        train(model, optimizer, range(4, 6))
    assert_same(*models)


def test_a_converted_model_is_refused():
    model = Net()
    optimizer = rt.AdamW(model.parameters())
    train(model, optimizer, range(1))
    model.to(torch.bfloat16)
    with pytest.raises(rumor.Error, match=r"was torch\.float32 .* and is now torch\.bfloat16"):
        train(model, optimizer, range(1))


def test_sparse_and_transposed_gradients():
    weight = torch.zeros(2, 3, device=DEVICE)
    optimizer = rt.SGD([weight], lr=1)
    values = torch.arange(6.0, device=DEVICE).view(3, 2).t()
    for gradient in (values, values.to_sparse()):
        weight.grad = gradient
        optimizer.step()
    assert torch.equal(weight, -2 * values)


def test_a_wrapped_optimizer_gets_scaled_sparse_gradients_as_they_are():
    models = [nn.Embedding.from_pretrained(torch.ones(5, 2), False, sparse=True) for _ in range(2)]
    for model, wrap in zip(models, (rt.wrap, lambda plain: plain), strict=True):
        optimizer = wrap(torch.optim.SparseAdam(model.to(DEVICE).parameters(), eps=1))
        scaler = torch.amp.GradScaler(DEVICE)
        scaler.scale(model(torch.tensor([1, 3, 1], device=DEVICE)).sum()).backward()
        scaler.step(optimizer)
    assert_same(*models, rtol=0, atol=0)


def test_weights_at_an_odd_address_or_with_gaps_train():
    unaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    weights = [unaligned.to(DEVICE), torch.zeros(8, device=DEVICE)[::2]]
    optimizer = rt.SGD(weights, lr=1)
    for weight in weights:
        weight.grad = torch.arange(4.0, device=DEVICE)
    optimizer.step()
    assert [weight.tolist() for weight in weights] == [[0, -1, -2, -3]] * 2


def test_a_compiled_model_and_step():
    ours, theirs = Net(), Net()
    optimizer = rt.AdamW(ours.parameters())
    for step in range(3):
        ours(step).backward()
        torch.compile(optimizer.step, backend="eager")()
        optimizer.zero_grad()
    train(theirs, torch.optim.AdamW(theirs.parameters()), range(3))
    assert_same(ours, theirs)


@pytest.mark.parametrize("make", [rt.AdamW, lambda p: rt.wrap(torch.optim.RAdam(p))])
def test_a_deep_copy_goes_on_alike(make):
    model = Net()
    optimizer = make(model.parameters())
    train(model, optimizer, range(3))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, range(3, 5))
    train(twin, twin_optimizer, range(3, 5))
    assert_same(model, twin, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("make", [rt.AdamW, lambda p: rt.wrap(torch.optim.NAdam(p))])
def test_a_distributed_checkpoint_takes_no_hidden_step_and_loads_into_a_new_optimizer(make):
    from torch.distributed.checkpoint import state_dict as dcp

    def untied():
        model = Net()
        model.second.weight = nn.Parameter(model.first.weight.detach().clone())
        return model, make(model.parameters())

    pairs = (plain, _), (model, optimizer), (twin, twin_optimizer) = untied(), untied(), untied()
    blank = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer))
    assert {float(state["step"]) for state in blank["state"].values()} == {0}
    for each in pairs[:2]:
        train(*each, range(3))
    saved = dcp.get_optimizer_state_dict(model, optimizer)
    assert {k: v.keys() for k, v in saved["state"].items()} == {
        k: v.keys() for k, v in blank["state"].items()
    }
    twin.load_state_dict(model.state_dict())
    dcp.set_optimizer_state_dict(twin, twin_optimizer, copy.deepcopy(saved))
    for each in pairs:
        train(*each, range(3, 6))
    assert_same(model, plain, rtol=0, atol=0)
    assert_same(twin, plain, rtol=0, atol=0)


def test_a_script_reads_edits_and_resets_a_fused_optimizers_state():
    models = Net().to(memory_format=torch.channels_last), Net()
    seen = []
    for model, convert in zip(models, (rt.convert, lambda plain: plain), strict=True):
        optimizer = convert(torch.optim.Adam(model.parameters(), 0.01))
        train(model, optimizer, range(1))
        assert model.sometimes not in optimizer.state
        train(model, optimizer, range(1, 3))
        seen.append(optimizer.state[model.conv.weight]["exp_avg"].clone())
        optimizer.state[model.conv.weight]["exp_avg"][0].neg_()
        optimizer.state[model.conv.bias]["exp_avg_sq"] = torch.ones(4, device=DEVICE)
        del optimizer.state[model.sometimes]
        train(model, optimizer, range(3, 6))
        optimizer.state = collections.defaultdict(dict)
        train(model, optimizer, range(6, 8))
        optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same(*models)
    torch.testing.assert_close(seen[:2], seen[2:])


def test_rumor_threads_goes_to_the_library_and_to_torch_unless_that_has_its_own(monkeypatch):
    given = []
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    monkeypatch.setenv("RUMOR_THREADS", "37")
    for own in ("", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", own)
        rt._threads.give_to_torch()
    assert given == [37]
    assert rt._threads.for_library() == 37


def test_a_momentum_that_starts_at_zero_is_not_raised_in_vain():
    model = Net()
    optimizer = rt.convert(torch.optim.SGD(model.parameters()))
    train(model, optimizer, range(1))
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(rumor.Error, match=r"momentum was 0 .* rt\.wrap"):
        train(model, optimizer, range(1))


def test_bad_options_are_refused_at_once():
    with pytest.raises(rumor.Error, match="lr"):
        rt.AdamW(Net().parameters(), lr=-1)
    with pytest.raises(TypeError, match="max_norm"):
        rt.AdamW(Net().parameters(), max_norm=1)
    with pytest.raises(rumor.Error, match="closure"):
        rt.join(Net(), torch.optim.LBFGS(Net().parameters()))
    with pytest.raises(ValueError, match="max_grad_norm is -1"):
        rt.convert(torch.optim.AdamW(Net().parameters()), max_grad_norm=-1)


def test_a_script_runs_without_a_job():
    model = Net()
    seen = []
    with rt.join(model, rt.AdamW(model.parameters())) as run:
        data = torch.arange(12)
        loader = torch.utils.data.DataLoader(data, batch_sampler=run.sampler(len(data), 4))
        for step, batch in run.steps(3, loader):
            assert step == len(seen) // 4
            assert torch.equal(batch, run.indices(len(data), 4))
            seen += batch.tolist()
    assert run.is_leader
    assert sorted(seen) == data.tolist() != seen


def test_grid_queries():
    grid = rumor.Grid({"pipe": 2, "data": 2, "model": 3})
    assert len(grid) == 12
    assert grid.coord(10) == {"pipe": 1, "data": 1, "model": 1}
    assert grid.rank(model=1, pipe=1, data=1) == 10
    assert (grid.size("model"), grid.size("other")) == (3, 0)
    assert grid.slice("model", 2) == [2, 5, 8, 11]
    assert grid.filter(pipe=1, model=0) == [6, 9]
    assert grid.groups("data")[:2] == [[0, 3], [1, 4]]
    assert grid.groups("other") == []
    assert grid.label(10) == "model_01"
    assert grid.label(10, omit=[], inner="→", outer="/") == "pipe→01/data→01/model→01"
    assert grid.pipeline_view(10) == (1, 2, 1, 2, 1, 3, False, True)
    assert grid.replica_ranks(10) == [3, 4, 5, 9, 10, 11]
    assert grid.stage_rank(10, 0, model=2) == 5
    assert rumor.Grid.pipe_data(12).dims == {"pipe": 6, "data": 2}
    with pytest.raises(rumor.Error):
        grid.coord(12)
    with pytest.raises(rumor.Error):
        grid.rank(pipe=1)
    with pytest.raises(ValueError, match="rank is -1"):
        grid.coord(-1)
