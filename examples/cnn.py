"""A CNN with BatchNorm on Fashion-MNIST (Debian's dataset-fashion-mnist), fed by a DataLoader.

rumor run -n 4 -- python examples/cnn.py --save cnn.pt
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import rumor.torch as rt


def read_idx(path: Path, header_bytes: int) -> Tensor:
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


class Fashion(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, folder: Path, split: str) -> None:
        self.images = read_idx(folder / f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
        self.labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz", 8).long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index] / 255, self.labels[index]


def build_model(channels: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        stage(1, channels),
        stage(channels, 2 * channels),
        nn.Flatten(),
        nn.Linear(2 * channels * 7 * 7, 10),
    )


@torch.no_grad()
def evaluate(model: nn.Module, data: Fashion, device: torch.device) -> dict[str, float]:
    model.eval()
    logits = torch.cat([model(images.to(device)).cpu() for images, _ in DataLoader(data, 500)])
    loss = float(functional.cross_entropy(logits, data.labels))
    accuracy = float((logits.argmax(1) == data.labels).float().mean())
    print(f"test loss {loss:.4f}, accuracy {accuracy:.2%}")
    return {"loss": loss, "accuracy": accuracy}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--save", type=Path, help="where to write the trained weights")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32, help="of each worker")
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--channels", type=int, default=16)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device = rt.device()
    train, test = Fashion(args.data, "train"), Fashion(args.data, "t10k")
    model = build_model(args.channels).to(device)
    optimizer = rt.AdamW(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    with rt.join(model, optimizer, state={"schedule": schedule}) as run:
        loader = DataLoader(train, batch_sampler=run.sampler(len(train), args.batch), num_workers=1)
        for _, (images, labels) in run.steps(args.steps, loader):
            loss = functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            run.log(loss=loss)

        run.finish(lambda: evaluate(model, test, device))
        if run.is_leader and args.save:
            torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
