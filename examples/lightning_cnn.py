"""A Lightning module on Fashion-MNIST (Debian's dataset-fashion-mnist). Two lines are Rumor's.

rumor run -n 4 -- python examples/lightning_cnn.py
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from rumor.lightning import RumorStrategy


def read_idx(path: Path, header_bytes: int) -> Tensor:
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def read_split(folder: Path, split: str, samples: int) -> TensorDataset:
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz", 8).long()
    return TensorDataset(images[:samples], labels[:samples])


class Classifier(L.LightningModule):
    def __init__(self, channels: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, channels, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(2 * channels * 7 * 7, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = functional.cross_entropy(self.net(images / 255), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        logits = self.net(images / 255)
        self.accuracy(logits, labels)
        self.log("val_loss", functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val_acc", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"])
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams["lr"], steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--samples", type=int, default=60_000, help="the most to use of a split")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32, help="of each worker")
    parser.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--channels", type=int, default=16)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    L.seed_everything(0)
    train = DataLoader(read_split(args.data, "train", args.samples), args.batch, args.shuffle)
    test = DataLoader(read_split(args.data, "t10k", args.samples), 500)
    checkpoints = ModelCheckpoint(monitor="val_loss", save_last=True)
    trainer = L.Trainer(
        strategy=RumorStrategy(),
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=[checkpoints, EarlyStopping("val_loss")],
    )
    trainer.fit(Classifier(args.channels, args.lr), train, test)
    trainer.print("The best model is", checkpoints.best_model_path)


if __name__ == "__main__":
    main()
