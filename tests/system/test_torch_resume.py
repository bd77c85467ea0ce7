"""What a script changes for a resume is applied. The tests' own process is the one worker."""

import itertools
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from support import binding
from support.processes import DEVICE

binding.require()
torch = pytest.importorskip("torch")
rumor = pytest.importorskip("rumor")
rt = pytest.importorskip("rumor.torch")
scripts = pytest.importorskip("torch_ddp_workers")
lr = torch.optim.lr_scheduler

pytestmark = pytest.mark.gpu

RELEASED = Path(__file__).parent / "torch_checkpoint_0_1"
RELEASED_OPTIMIZERS = Path(__file__).parent / "torch_optimizers_0_1"


@pytest.fixture
def new_job(coordinator, tmp_path, monkeypatch):
    """Makes the next job for this process to join. They all have one output."""
    names = (f"job-{number}" for number in itertools.count())

    def create():
        name = next(names)
        saving = {"output": str(tmp_path / "out"), "checkpoint": {"every": 10}}
        coordinator.create({"name": name, "workers": 1, "device": DEVICE, **saving})
        monkeypatch.setenv("RUMOR_JOB", name)
        return {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": name}

    monkeypatch.setenv("RUMOR_COORDINATOR", coordinator.url)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "")
    return create


@pytest.fixture
def train(new_job):
    def train(make_scheduler=None, wrapped=False, seed=0, before_joining=0, **options):
        """Steps 0 to 14, or 10 to 14 on a resume. Returns how far each moved the weight."""
        new_job()
        model = torch.nn.Linear(1, 1, bias=False, device=rt.device())
        kind = torch.optim.SGD if wrapped else rt.SGD
        optimizer = rt.wrap(kind(model.parameters(), **options))
        state = {"scheduler": make_scheduler(optimizer)} if make_scheduler else {}
        for _ in range(before_joining):
            optimizer.step()
            state["scheduler"].step()
        groups, moves = [], []
        with rt.join(model, optimizer, state=state, seed=seed) as run:
            for _ in run.steps(15):
                groups.append(dict(optimizer.param_groups[0]))
                torch.nn.init.zeros_(model.weight).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                moves.append(-model.weight.item())
                for each in state.values():
                    each.step(1.0) if isinstance(each, lr.ReduceLROnPlateau) else each.step()
        return [group["lr"] for group in groups], moves

    return train


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_changed_rate_and_other_options_are_applied(train, wrapped):
    train(wrapped=wrapped, lr=0.1, momentum=0.5)
    assert train(wrapped=wrapped, lr=0.001)[1] == pytest.approx([0.001] * 5)


def test_a_changed_rate_goes_through_every_scheduler(train, tmp_path):
    for name, make in scripts.SCHEDULERS.items():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        train(make, lr=0.1, momentum=0.9)
        assert train(make, lr=0.02, momentum=0.9)[0] == scripts.plain_rates(make, 0.02)[10:15], name


@pytest.mark.parametrize(
    "make",
    [
        lambda total: lambda o: lr.CosineAnnealingLR(o, total),
        lambda total: lambda o: lr.LambdaLR(o, lambda step: 1 - step / total),
    ],
)
def test_a_longer_schedule_is_applied_and_so_is_none(train, make):
    train(make(15), lr=0.1)
    assert train(make(100), lr=0.1)[0] == scripts.plain_rates(make(100))[10:15]
    assert train(lr=0.1)[0] == [0.1] * 5


def test_what_a_plateau_took_off_the_rate_stays_off(train):
    def make(optimizer):
        return lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)

    unbroken = train(make, lr=0.1)[0][10:]
    assert unbroken[0] == 0.025
    assert train(make, lr=0.1)[0] == unbroken
    assert train(make, lr=0.4)[0] == pytest.approx([4 * rate for rate in unbroken])


def test_a_scheduler_that_the_script_has_advanced_itself_is_no_change(train):
    make = scripts.SCHEDULERS["chained"]
    unbroken = train(make, lr=0.1)[0][10:]
    assert train(make, lr=0.1, before_joining=7)[0] == unbroken


def test_a_checkpoint_of_another_seed_is_refused(train):
    train(seed=1)
    with pytest.raises(rumor.Error, match="the seed"):
        train(seed=2)


def test_a_checkpoint_of_the_first_release_resumes(new_job, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    script = runpy.run_path(str(RELEASED / "train.py"))["train"]
    shutil.copytree(RELEASED / "checkpoints", tmp_path / "out/checkpoints")
    new_job()
    model, rates = script()
    assert rates == {step: 0.01 * 0.5 ** (step // 4) for step in range(10, 15)}
    for name, tensor in load_file(RELEASED / "model.safetensors").items():
        torch.testing.assert_close(model.state_dict()[name].cpu(), tensor)
    new_job()
    assert script(0.04)[1] == {step: 4 * rate for step, rate in rates.items()}


@pytest.mark.parametrize("name", ["fused", "stock", "wrapped"])
def test_two_optimizers_of_the_first_release_resume_whole(new_job, tmp_path, name):
    script = runpy.run_path(str(RELEASED_OPTIMIZERS / "train.py"))
    kind, dtype = script["KINDS"][name]
    end = torch.load(RELEASED_OPTIMIZERS / name / "end.pt")

    def resumed(run):
        assert run.step == 10
        return run

    def unchanged(*arguments):
        return resumed(script["join_with_state"](*arguments))

    def as_a_list(model, first, second, state):
        return resumed(rt.join(model, [first, second], state=state))

    variants = [(kind, dtype, unchanged), (kind, dtype, as_a_list)]
    if name == "stock":
        variants.append((torch.optim.AdamW, dtype, unchanged))
    for options in variants:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        shutil.copytree(RELEASED_OPTIMIZERS / name / "checkpoints", tmp_path / "out/checkpoints")
        new_job()
        torch.testing.assert_close(script["train"](*options), end, check_device=False)


def wrapped_adamw(parameters):
    return rt.wrap(torch.optim.AdamW(parameters))


@pytest.fixture
def train_layers(new_job, tmp_path):
    def train_layers(*optimizers, dtype=torch.float32):
        """Each is a kind and its layers. Returns each layer's state at step 10."""
        new_job()
        model = torch.nn.ModuleList(torch.nn.Conv2d(2, 2, 2, bias=False) for _ in range(2))
        model.to(rt.device(), dtype, memory_format=torch.channels_last)
        made = [kind([model[i].weight for i in layers]) for kind, layers in optimizers]
        states, is_resume = None, (tmp_path / "out").exists()
        with rt.join(model, made) as run:
            assert run.step == (10 if is_resume else 0)
            for step in run.steps(11):
                if step == 10:
                    states = {
                        layer: {k: v.clone() for k, v in each.state[model[layer].weight].items()}
                        for each, (_, layers) in zip(made, optimizers, strict=True)
                        for layer in layers
                    }
                for layer, each in enumerate(model):
                    values = torch.arange(16).view_as(each.weight) + step + layer
                    each.weight.grad = values.to(each.weight)
                for each in made:
                    each.step()
        return states

    return train_layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_stay_when_optimizers_are_rearranged(train_layers, tmp_path, caplog, dtype):
    fused, wrapped = torch.optim.AdamW, wrapped_adamw
    arrangements = [
        [(fused, [0, 1])],
        [(wrapped, [0, 1])],
        [(fused, [0]), (fused, [1])],
        [(wrapped, [1]), (fused, [0])],
    ]
    for before in arrangements:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        saved = train_layers(*before, dtype=dtype)
        for after in (each for each in arrangements if each is not before):
            for layer, state in train_layers(*after, dtype=dtype).items():
                assert state.keys() >= {"step", "exp_avg", "exp_avg_sq"}
                for slot in state.keys() & saved[layer].keys():
                    assert torch.equal(state[slot], saved[layer][slot].to(state[slot])), after
    assert "left behind" not in caplog.text


def test_a_second_optimizer_can_come_and_go(train_layers, tmp_path, caplog):
    first, second = (torch.optim.AdamW, [0]), (torch.optim.NAdam, [1])
    for before, after in itertools.permutations([[first], [second, first]]):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        saved, resumed = train_layers(*before), train_layers(*after)
        assert not resumed.get(1)
        torch.testing.assert_close(resumed[0], saved[0], rtol=0, atol=0)
    assert caplog.text.count("NAdam of '1.weight', whose state is left behind") == 1


def test_moments_that_an_optimizer_cannot_use_are_refused(train_layers):
    saved = train_layers((torch.optim.AdamW, [0, 1]))
    for kind in (torch.optim.NAdam, torch.optim.RMSprop):
        with pytest.raises(rumor.Error, match=r"exp_avg_sq for '1\.weight', which this .* cannot"):
            train_layers((torch.optim.AdamW, [0]), (kind, [1]))
    torch.testing.assert_close(train_layers((torch.optim.AdamW, [0, 1])), saved, rtol=0, atol=0)


def test_a_wrapped_optimizer_of_another_class_takes_only_moments_that_it_knows(train_layers):
    class Derived(torch.optim.AdamW):
        pass

    saved = train_layers((wrapped_adamw, [0, 1]))
    with pytest.raises(rumor.Error, match="which this RAdam cannot take up"):
        train_layers((torch.optim.RAdam, [0, 1]))
    torch.testing.assert_close(train_layers((Derived, [0, 1])), saved, rtol=0, atol=0)


def test_without_a_scheduler_such_a_checkpoint_keeps_its_rate():
    """It cannot tell a rate that the script has lowered as it went from an edit."""
    settings = pytest.importorskip("rumor.torch._settings")
    schedules = pytest.importorskip("rumor.torch._schedules")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    resumer = settings.Settings(optimizer, {})
    optimizer.param_groups[0] |= {"lr": 0.01, "count": 10}
    resumer.resume({}, schedules.Schedules({}))
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["count"]) == (0.01, 10)


NEVER_CLOSES = """
import gc, torch, rumor.torch as rt

def main():
    model = torch.nn.Linear(1, 1, bias=False, device=rt.device())
    optimizer = rt.SGD(model.parameters(), lr=0.1)
    for step in rt.join(model, optimizer).steps(7):
        optimizer.step()

main()
gc.collect()
"""


def test_a_script_that_never_closes_saves_as_python_exits(new_job, processes, train):
    script = processes.start([sys.executable, "-c", NEVER_CLOSES], env=new_job() | binding.ENV)
    assert script.wait() == 0
    assert len(train(lr=0.1)[0]) == 15 - 7


def test_an_update_that_fails_half_way_is_not_resumed_from(new_job, tmp_path):
    class Failing(torch.optim.SGD):
        updates = 0

        def step(self, closure=None):
            self.updates += 1
            if self.updates == 13:
                raise MemoryError("in the middle of an update")
            return super().step(closure)

    def train_until_it_fails():
        model = torch.nn.Linear(1, 1, device=rt.device())
        optimizer = rt.wrap(Failing(model.parameters(), lr=0.1))
        with rt.join(model, optimizer) as run:
            for _ in run.steps(15):
                model.weight.sum().backward()
                optimizer.step()

    new_job()
    with pytest.raises(MemoryError):
        train_until_it_fails()
    assert [folder.name for folder in tmp_path.glob("out/checkpoints/*")] == ["step-10"]
