"""Lightning scripts for test_lightning.py. Each runs in a process of its own."""

import itertools
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import MeanAbsoluteError

import rumor
from rumor._lightning_guard import make_callbacks
from support.processes import DEVICE, ROOT

SAMPLES, BATCH, HELD_OUT = 96, 4, 24
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": DEVICE.partition(":")[0], "devices": 1}


def make_strategy():
    """The tests' reference is Lightning's own strategy, in a process outside the job."""
    from rumor.lightning import RumorStrategy

    return RumorStrategy() if os.environ["RUMOR_JOB"] else "auto"


def make_data(samples=SAMPLES):
    x = torch.randn(samples, 6, generator=torch.Generator().manual_seed(samples))
    return TensorDataset(torch.arange(samples), x, x[:, :2].sin())


def note(name, **facts):
    """For facts that must outlive a worker that is killed."""
    with open(f"{os.environ['RUMOR_JOB'] or 'stock'}.{name}", "a") as file:
        file.write(json.dumps(facts | {"rank": int(os.environ["RUMOR_RANK"])}) + "\n")


def rate_at(step):
    return 1 / (1 + step / 10)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(make_data())


class Data(pl.LightningDataModule):
    def __init__(self, batch, streams=False):
        super().__init__()
        self.batch, self.streams = batch, streams
        self.made_by = os.getpid()

    def prepare_data(self):
        note("prepared")

    def train_dataloader(self):
        return DataLoader(Stream() if self.streams else make_data(), self.batch)

    def val_dataloader(self):
        return DataLoader(make_data(HELD_OUT), batch_size=8)

    test_dataloader = predict_dataloader = val_dataloader

    def state_dict(self):
        return {"made_by": self.made_by}

    def load_state_dict(self, state):
        self.made_by = state["made_by"]


class Regression(pl.LightningModule):
    def __init__(self, plateaus=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
        self.error = MeanAbsoluteError()
        self.plateaus = plateaus
        self.losses = []
        self.batches = 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches"] = self.batches

    def on_load_checkpoint(self, checkpoint):
        self.batches = checkpoint["batches"]

    def training_step(self, batch):
        self.batches += 1
        samples, x, y = batch
        loss = (self.net(x) - y).square().mean()
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("samples", float(len(x)), reduce_fx="sum", sync_dist=True)
        rates = [group["lr"] for group in self.optimizers().param_groups]
        place = {"step": self.global_step, "epoch": self.current_epoch}
        note("steps", **place, rates=rates, samples=samples.tolist())
        return loss

    def on_train_epoch_end(self):
        self.log("mean_loss", torch.stack(self.losses).mean())
        self.losses.clear()
        self.net[2].weight.data.mul_(0.9)
        assert len(self.optimizers().state) in (0, 4)
        self.last_score = self.trainer.callback_metrics["val_loss"]

    def validation_step(self, batch):
        _, x, y = batch
        self.error(self.net(x), y)
        self.log("val_loss", (self.net(x) - y).square().mean(), sync_dist=True)
        self.log("val_error", self.error)
        self.log("val_samples", float(len(x)), reduce_fx="sum", sync_dist=True)
        self.log("flat", float(self.current_epoch == 0))

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[1])

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, 0.01)
        if self.plateaus:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
            return [optimizer], [{"scheduler": plateau, "monitor": "flat"}]
        # The first group's rate falls with each step, and the second's with each epoch.
        factors = [lambda step: rate_at(step) / rate_at(step - 1), lambda _: 1]
        by_step = lr_scheduler.MultiplicativeLR(optimizer, factors)
        by_epoch = lr_scheduler.MultiplicativeLR(optimizer, [lambda _: 1, lambda _: 0.5])
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


class Watcher(pl.Callback):
    def __init__(self, signals=None, slow_rank=None, replaced_by=None):
        self.signals, self.slow_rank = signals, slow_rank
        self.replaced_by = replaced_by
        self.validations = 0

    def on_train_start(self, trainer, _module):
        if trainer.global_step:
            Path("replaced").touch()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == self.slow_rank:
            time.sleep(0.05)
        # It must not end the job before then, and must go on for the victim's sake.
        if trainer.global_step >= (self.replaced_by or 10**9) and not Path("replaced").exists():
            time.sleep(1)
        if self.signals and trainer.global_step >= self.signals[0]:
            signal.raise_signal(self.signals[1])

    def on_validation_end(self, trainer, _module):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.validations += 1
            score = float(trainer.callback_metrics["val_loss"])
            note("validations", step=trainer.global_step, epoch=trainer.current_epoch, score=score)

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


def regression(
    batch=BATCH,
    streams=False,
    plateaus=False,
    signals=None,
    slow_rank=None,
    replaced_by=None,
    scales=False,
    ckpt_path=None,
    evaluates=False,
    **arguments,
):
    folder = os.environ["RUMOR_JOB"] or "stock"
    best = pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    regular = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=16, save_top_k=-1)
    watcher = Watcher(signals, slow_rank, replaced_by)
    callbacks = [watcher, best, regular]
    if plateaus:
        callbacks.append(pl.callbacks.EarlyStopping("flat", patience=5))
    if scales:
        device = QUIET["accelerator"]
        scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=5)
        arguments["plugins"] = pl.plugins.MixedPrecision("16-mixed", device, scaler)
    trainer = pl.Trainer(
        strategy=make_strategy(),
        callbacks=callbacks,
        logger=pl.loggers.CSVLogger(folder, "logs"),
        log_every_n_steps=1,
        **QUIET,
        **arguments,
    )
    model, data = Regression(plateaus), Data(batch, streams)
    try:
        trainer.fit(model, data, ckpt_path=ckpt_path)
    except rumor.Stopped as stop:
        return str(stop)
    report = {
        "weights": {name: value.clone() for name, value in model.state_dict().items()},
        "end": (trainer.global_step, trainer.current_epoch),
        "rates": [group["lr"] for group in trainer.optimizers[0].param_groups],
        "optimizer": type(trainer.optimizers[0]).__module__,
        "scaler": trainer.precision_plugin.state_dict().get("scale"),
        "batches": model.batches,
        "best": best.best_model_path,
        "validations": watcher.validations,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "data_made_by": data.made_by,
        "is_global_zero": trainer.is_global_zero,
        "sigterm_is_default": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
    }
    if evaluates:
        trainer.save_checkpoint(f"{folder}/after.ckpt")
        report["saved"] = Regression.load_from_checkpoint(f"{folder}/after.ckpt").state_dict()
        report["validated"] = trainer.validate(model, data, verbose=False)[0]
        report["predicted"] = torch.cat(trainer.predict(model, data))
        report["tested"] = trainer.test(datamodule=data, ckpt_path="best", verbose=False)[0]
    return report


class Gan(pl.LightningModule):
    def __init__(self, in_last_batch):
        super().__init__()
        torch.manual_seed(0)
        self.in_last_batch = in_last_batch
        self.automatic_optimization = False
        self.generator = nn.Linear(6, 2)
        self.critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def training_step(self, batch):
        _, noise, real = batch["pairs"]
        scale = batch["scales"][1].abs().mean(1, keepdim=True)
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = (
                    sign * (self.critic(self.generator(noise) * scale) - self.critic(real)).mean()
                )
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.05)
                optimizer.step()
        # The second worker is as if it jumped over every such batch.
        if self.in_last_batch and self.trainer.is_last_batch and self.global_rank == 0:
            self.lr_schedulers().step()

    def on_train_epoch_end(self):
        if not self.in_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.SGD(self.generator.parameters(), 0.1, momentum=0.5)
        second = torch.optim.RMSprop(self.critic.parameters(), 0.01)
        return [first, second], [lr_scheduler.ExponentialLR(first, 0.5)]


def gan(batch=BATCH, slow_rank=None, in_last_batch=False, **arguments):
    trainer = pl.Trainer(
        strategy=make_strategy(),
        callbacks=[Watcher(slow_rank=slow_rank), pl.callbacks.EMAWeightAveraging(decay=0.8)],
        logger=False,
        enable_checkpointing=False,
        **QUIET,
        **arguments,
    )
    model = Gan(in_last_batch)
    loaders = {"pairs": DataLoader(make_data(), batch), "scales": DataLoader(make_data(48), batch)}
    trainer.fit(model, loaders)
    return {
        "weights": model.state_dict(),
        "end": (trainer.global_step, trainer.current_epoch),
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
    }


def refusals():
    """The errors of scripts that cannot train, one after the other."""

    def error_of(model, **arguments):
        try:
            pl.Trainer(max_steps=1, logger=False, **QUIET, **arguments).fit(model, Data(BATCH))
        except rumor.Error as error:
            return str(error)

    wrapped = Regression()
    wrapped.twin = nn.parallel.DistributedDataParallel.__new__(nn.parallel.DistributedDataParallel)
    nn.Module.__init__(wrapped.twin)
    return [
        # An installed package has Lightning add these by itself.
        error_of(Regression(), callbacks=make_callbacks()),
        error_of(Regression(), strategy=make_strategy(), sync_batchnorm=True),
        error_of(wrapped, strategy=make_strategy()),
    ]


def under_old_name():
    import pytorch_lightning

    class Line(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(6, 2)

        def training_step(self, batch):
            return (self.net(batch[1]) - batch[2]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = pytorch_lightning.Trainer(strategy=make_strategy(), max_steps=5, **QUIET)
    trainer.fit(Line(), DataLoader(make_data(), BATCH))
    return trainer.global_step


def example(arguments, dies_at=None):
    """Runs the example as it is, and returns its final weights."""
    modules, steps = [], itertools.count()

    def on_train_batch_start(module, *_):
        modules[:] = [module]
        if next(steps) == dies_at:
            signal.raise_signal(signal.SIGKILL)

    pl.LightningModule.on_train_batch_start = on_train_batch_start
    path = ROOT / "examples/lightning_cnn.py"
    sys.argv = [path.name, *arguments.split()]
    runpy.run_path(str(path), run_name="__main__")
    trainer = modules[0].trainer
    assert Path(trainer.checkpoint_callback.best_model_path).exists()
    return {
        "weights": modules[0].state_dict(),
        "end": (trainer.global_step, trainer.current_epoch),
        "metrics": dict(trainer.callback_metrics),
    }
