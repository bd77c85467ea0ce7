"""A short fine-tuning of distilgpt2 on WordNet, beside DDP's. It downloads 350 MB once."""

import functools
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from rivals import corpus
from rivals.losses import compare
from rivals.peers import why_missing
from rivals.tasks import Task, mean_loss
from support import bench

MODEL = "distilbert/distilgpt2"
CONTEXT = 32
RATE = 1e-4


class Tuned(nn.Module):
    """All of it learns, also the embeddings, whose gradients are the hardest to round."""

    def __init__(self, pretrained: nn.Module) -> None:
        super().__init__()
        # Without dropout, DDP's arithmetic is that of one process on the joined batch.
        self.pretrained = pretrained.eval()

    def forward(self, samples: Tensor) -> Tensor:
        logits = self.pretrained(samples[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def tuning_task(quick: bool) -> Task:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        print(f"\nSkipped {sys.argv[0]}: cannot get {MODEL} ({error})")
        sys.exit()
    if quick:
        del pretrained.transformer.h[1:]

    def openings(blocks: list[bytes]) -> Tensor:
        texts = [block[:512].partition(b" ")[2].decode(errors="replace") for block in blocks]
        return torch.tensor([tokenizer.encode(text)[: CONTEXT + 1] for text in texts])

    training, held_out = map(openings, corpus.blocks())
    model = Tuned(pretrained)
    return Task(
        build=lambda: model,
        batch_of=training.__getitem__,
        samples=len(training),
        batch=1,
        steps=2 if quick else 64,
        workers=2,
        lr=RATE,
        max_grad_norm=1.0,
        validation_loss=functools.partial(
            mean_loss, samples=held_out[: 2 if quick else 64], batch=8
        ),
    )


def main() -> None:
    quick = bench.is_quick(__doc__)
    if missing := why_missing("transformers"):
        print(f"\nThe fine-tuning {missing}")
        return
    task = tuning_task(quick)
    assert task.validation_loss
    title = (
        f"distilgpt2 after {task.steps} steps of {CONTEXT} tokens on each of {task.workers} "
        f"workers, from a loss of {task.validation_loss(task.build()):.3f}"
    )
    compare(title, task, (2, 8), quick)


if __name__ == "__main__":
    main()
