"""Scripts for test_huggingface.py. Each runs in a process of its own."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import accelerate
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import rumor
from rumor.accelerate import Accelerator
from rumor.transformers import Trainer, adapt
from support.processes import ROOT, wait_until

RANK = int(os.environ["RUMOR_RANK"])
SAMPLES = 96


class Witness(transformers.TrainerCallback):
    """Notes what a callback hears. After the step `signal_at` the worker sends itself a signal."""

    def __init__(self, signal_at=None, number=signal.SIGKILL):
        self.signal_at, self.number = signal_at, number
        self.seen = {"rates": [], "steps": [], "epochs": [], "logs": [], "scores": [], "saves": []}
        self.seen |= {"begins": []}

    def on_train_begin(self, args, state, control, **_):
        self.seen["begins"].append(state.is_world_process_zero)

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.seen["rates"].append((state.global_step, optimizer.param_groups[0]["lr"]))

    def on_step_end(self, args, state, control, **_):
        self.seen["steps"].append(state.global_step)
        if self.signal_at and state.global_step >= self.signal_at:
            if self.number == signal.SIGTERM:
                # One that left before the other had ended this step would have it taken again.
                Path(f"reached-{RANK}").touch()
                wait_until(Path(f"reached-{1 - RANK}").exists, "the other worker")
            os.kill(os.getpid(), self.number)

    def on_epoch_end(self, args, state, control, **_):
        self.seen["epochs"].append(state.epoch)

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            self.seen["logs"].append((state.global_step, logs["loss"], logs["grad_norm"]))

    def on_evaluate(self, args, state, control, metrics, **_):
        self.seen["scores"].append((state.global_step, metrics["eval_loss"]))

    def on_save(self, args, state, control, **_):
        self.seen["saves"].append(state.global_step)


def make_language_model():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    calm = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.2}
    special = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **sizes, **calm, **special)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")


def example(flags, stock=False, **witnessing):
    """The example as a program, on the first of its samples, which differ in length."""
    import pydoc_data.topics

    pydoc_data.topics.topics = {
        "": "\n\n".join(f"{n * 7919:41}x" + "yz" * (n % 9) for n in range(98))
    }
    if stock:
        rumor.transformers.Trainer = transformers.Trainer
    witness = Witness(**witnessing)
    transformers.trainer.DEFAULT_CALLBACKS.append(witness)
    sys.argv = ["trainer_lora.py", "--model", "tiny", "--context", "24", *flags.split()]
    runpy.run_path(str(ROOT / "examples/trainer_lora.py"), run_name="__main__")
    return witness.seen


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.read = []

    def forward(self, x, labels, number, **options):
        if self.training:
            self.read += number.tolist()
        out = self.layers(x).squeeze(1)
        items = options.get("num_items_in_batch", len(labels))
        return {"loss": (out - labels).square().sum() / items, "out": out}


def make_samples(sign=1):
    x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": sign * row.sum(), "number": n} for n, row in enumerate(x)]


class Stream(IterableDataset):
    def __init__(self, samples, passes=1):
        self.samples, self.passes = samples, passes

    def __iter__(self):
        for number in range(self.passes * SAMPLES):
            yield self.samples[number % SAMPLES] | {"number": number}


class Slowed(transformers.Trainer):
    """A subclass of the stock class, as libraries have them."""

    evaluated, held_at = (), None

    def training_step(self, *args, **options):
        time.sleep(0.03 if RANK == 0 else 0.003)
        return super().training_step(*args, **options)

    def evaluate(self, *args, **options):
        self.evaluated += (self.state.global_step,)
        if self.state.global_step == self.held_at:
            wait_until(Path(f"out/checkpoint-{2 * self.held_at}").exists, "the next turn")
        return super().evaluate(*args, **options)


def train(
    resume=None,
    streams=False,
    held_at=None,
    patience=None,
    scales=False,
    witnessing=None,
    host=None,
    **arguments,
):
    if host:
        os.makedirs(host, exist_ok=True)
        os.chdir(host)
    arguments = {"per_device_train_batch_size": 4, "learning_rate": 0.01} | arguments
    args = transformers.TrainingArguments("out", per_device_eval_batch_size=SAMPLES, **arguments)
    witness, model = Witness(**witnessing or {}), Regression()
    if host:
        # Too large to go through the coordinator.
        model.register_buffer("large", torch.arange(1e4))
    # With a patience, the scores get worse from the first on.
    held_out = make_samples(-1 if patience else 1)
    trainer = (adapt(Slowed) if streams or held_at else Trainer)(
        model,
        args,
        train_dataset=Stream(make_samples(), passes=100) if streams else make_samples(),
        eval_dataset=Stream(held_out) if streams else held_out,
        callbacks=[witness, *([transformers.EarlyStoppingCallback(patience)] if patience else [])],
    )
    trainer.held_at = held_at
    if scales:
        trainer.accelerator.scaler = torch.amp.GradScaler(args.device.type)
    output = trainer.train(resume)
    state = trainer.state
    if host:
        os.chdir("..")
    return witness.seen | {
        "scores": list(witness.seen["scores"]),
        "evaluated": getattr(trainer, "evaluated", ()),
        "end": (output.global_step, state.epoch),
        "best": (state.best_global_step, state.best_model_checkpoint),
        "history": [entry["step"] for entry in state.log_history if "eval_loss" in entry],
        "is_main": trainer.is_world_process_zero(),
        "is_fused": isinstance(trainer.optimizer.optimizer, rumor.torch.AdamW),
        "read": model.read,
        "final_loss": trainer.predict(held_out).metrics["test_loss"],
        "weights": model.cpu().state_dict(),
    }


def refusals():
    def message(attempt):
        try:
            attempt()
        except rumor.Error as refusal:
            return str(refusal)
        return ""

    def arguments(**options):
        return transformers.TrainingArguments("out", **options)

    def fit(kind, folder="out"):
        args = transformers.TrainingArguments(folder)
        return kind(Regression(), args, train_dataset=make_samples()).train()

    def loop(kind):
        accelerator, model = kind(), Regression()
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.backward(sum(parameter.sum() for parameter in model.parameters()))

    def schedule():
        accelerator, model = Accelerator(), Regression()
        _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        next(accelerator.steps(1, [0]))

    return {
        "lone scheduler": message(schedule),
        "deepspeed": message(lambda: arguments(deepspeed={"train_batch_size": 1})),
        "batch finder": message(lambda: arguments(auto_find_batch_size=True)),
        "plugin": message(lambda: Accelerator(fsdp_plugin=object())),
        "one folder": message(lambda: fit(Trainer, "./job/")),
        "stock Trainer": message(lambda: fit(Slowed)),
        "stock Accelerator": message(lambda: loop(accelerate.Accelerator)),
        "stock loop": message(lambda: loop(Accelerator)),
    }


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.logged = []

    def store_init_configuration(self, values):
        pass

    def log(self, values, step=None):
        self.logged.append((step, values["loss"]))


def accelerated(batch, accumulated, epochs, die_at=None, scored_every=10**6, held=False):
    """Counts its steps as Accelerate's own examples do."""
    tracker = Tracker()
    accelerator = Accelerator(gradient_accumulation_steps=accumulated, log_with=tracker)
    accelerator.init_trackers("test")
    model, samples = Regression(), make_samples()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader, held_out = DataLoader(samples, batch), DataLoader(samples, 32)
    scheduler = transformers.get_scheduler(
        "linear", optimizer, 0, epochs * len(loader) // accumulated
    )
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(
        model, optimizer, loader, held_out, scheduler
    )

    @torch.no_grad()
    def score():
        losses = [accelerator.gather(model.eval()(**each)["loss"]) for each in held_out]
        model.train()
        return float(sum(losses) / len(held_out))

    rates = {}
    for step, inputs in accelerator.steps(epochs * len(loader) // accumulated, loader):
        rates[step] = optimizer.param_groups[0]["lr"]
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.every(scored_every):
            with accelerator.averaged():
                if held and step + 1 == scored_every:
                    # The next turn falls to the other, which does not log.
                    wait_until(Path(f"model-{2 * scored_every}.pt").exists, "the next turn")
                accelerator.log({"loss": score()}, step + 1)
                accelerator.save(model.state_dict(), f"model-{step + 1}.pt")
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
    accelerator.wait_for_everyone()
    return {
        "rates": rates,
        "logged": tracker.logged,
        "is_main": accelerator.is_main_process,
        "loss": score(),
        "weights": model.cpu().state_dict(),
    }


def one_epoch(horizon):
    """It dawdles until a third worker trains. Returns its last step, or why it was refused."""
    accelerator, model = Accelerator(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = transformers.get_scheduler("linear", optimizer, 0, horizon)
    loader = DataLoader(torch.linspace(0, 1, 600)[:, None])
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    last = None
    try:
        for step, inputs in accelerator.steps(len(loader), loader):
            accelerator.backward(model(inputs).square().sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            time.sleep(0.2 * (accelerator.run.live < 3))
            last = step
    except rumor.Error as refusal:
        return str(refusal)
    return last


def stock_habits():
    """Calls that scripts make on all processes. The second worker alone breaks out of the loop."""
    project = accelerate.utils.ProjectConfiguration(
        "project", automatic_checkpoint_naming=True, total_limit=2
    )
    args = transformers.TrainingArguments("out")
    accelerator, model = Accelerator(project_config=project), Regression()
    seen = {}

    def write_slowly(name):
        if accelerator.is_main_process:
            time.sleep(0.3)
            Path(name).touch()

    with args.main_process_first():
        write_slowly("data")
        seen["data"] = Path("data").exists()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loaders = DataLoader(make_samples(), 4), DataLoader(make_samples(), 8)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, *loaders)
    for step, inputs in accelerator.steps(10**8, loader):
        seen["lengths"] = len(loader), len(held_out)
        tokens = torch.tensor(5)
        seen["tokens"] = accelerator.gather(tokens).tolist(), accelerator.reduce(tokens).item()
        if step == 1:
            seen["scored"] = accelerator.reduce(torch.tensor(len(list(held_out)))).item()
        accelerator.backward(model(**inputs)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step < 3:
            accelerator.save_state()
        if step >= 5 and RANK == 1:
            break
    accelerator.wait_for_everyone()
    accelerator.save_state()
    write_slowly("model")
    accelerator.wait_for_everyone()
    accelerator.load_state()
    return seen | {"model": Path("model").exists()}
