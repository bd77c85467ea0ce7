"""A small character-level GPT. Without --text it reads Python's language reference.

rumor run -n 4 -- python examples/gpt.py --save gpt.pt
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import rumor.torch as rt


class Text:
    """A sample is `context` characters from any offset. The last tenth is held out."""

    def __init__(self, path: Path | None, context: int) -> None:
        text = path.read_text("utf-8-sig") if path else "".join(topics[k] for k in sorted(topics))
        if len(text) < 10 * (context + 1):
            raise ValueError(f"the text needs at least {10 * (context + 1)} characters")
        self.alphabet = sorted(set(text))
        codes = {character: code for code, character in enumerate(self.alphabet)}
        tokens = torch.tensor([codes[character] for character in text])
        held_out = len(tokens) // 10
        self.train = tokens[:-held_out].unfold(0, context + 1, 1)
        self.validation = tokens[-held_out:].unfold(0, context + 1, context)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # A block starts as the identity, which trains sooner and bears higher rates.
        for parameter in (*self.projection.parameters(), *self.mlp[-1].parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, alphabet: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, width)
        self.positions = nn.Parameter(width**-0.5 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    def forward(self, samples: Tensor) -> Tensor:
        """The loss of predicting each character from those before it."""
        x = self.blocks(self.embedding(samples[:, :-1]) + self.positions)
        logits = functional.linear(self.norm(x), self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def warmup_cosine(step: int, steps: int) -> float:
    return min(1, (step + 1) / (0.1 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


@torch.no_grad()
def validation_loss(model: GPT, text: Text) -> float:
    parts = torch.split(text.validation.to(model.positions.device), 64)
    return sum(float(model(part)) * len(part) for part in parts) / len(text.validation)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--save", type=Path, help="where to write the trained weights")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=8, help="of each worker")
    parser.add_argument("--lr", type=float, default=0.016)
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device = rt.device()
    text = Text(args.text, args.context)
    torch.manual_seed(0)  # Workers that start with equal weights need not copy them.
    model = GPT(len(text.alphabet), args.context, args.width, args.layers).to(device)
    optimizer = rt.AdamW(model.parameters(), args.lr, betas=(0.9, 0.99), max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: warmup_cosine(t, args.steps))

    with rt.join(model, optimizer, state={"schedule": schedule}) as run:
        for _ in run.steps(args.steps):
            loss = model(text.train[run.indices(len(text.train), args.batch)].to(device))
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            run.log(loss=loss)

        def evaluate() -> dict[str, float]:
            loss = validation_loss(model, text)
            print(f"validation loss {loss:.4f}")
            return {"loss": loss}

        run.finish(evaluate)
        if run.is_leader and args.save:
            torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
