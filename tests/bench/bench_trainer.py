"""distilgpt2 under Trainer on slow links, beside the same script as torchrun starts it."""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate.utils import DDPCommunicationHookType
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.utils import logging

import rumor.transformers
from rivals import corpus, links
from rivals.methods import Rumor
from rivals.ranks import run_ranks
from support import bench

MODEL = "distilbert/distilgpt2"
WORKERS, BATCH, CONTEXT = 2, 4, 32
BYTES_A_SECOND = 50e6
# DDP arranges its buckets in the first step, and makes use of them in the second.
WARM_UP_STEPS = 2


@dataclass
class Task:
    model: torch.nn.Module
    training: torch.Tensor
    held_out: torch.Tensor

    @torch.no_grad()
    def validation_loss(self) -> float:
        parts = self.held_out.split(8)
        losses = [float(self.model.eval()(part, labels=part).loss) * len(part) for part in parts]
        return sum(losses) / len(self.held_out)


@dataclass
class Outcome:
    seconds: float
    step_seconds: float
    sent_megabytes: float
    loss: float
    account: str = ""


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[tuple[int, float]] = []

    def on_step_end(self, args, state, control, **_) -> None:
        self.ends.append((state.global_step, time.monotonic()))

    def step_seconds(self) -> float:
        (first, start), (last, end) = self.ends[WARM_UP_STEPS - 1], self.ends[-1]
        return (end - start) / (last - first)


def make_task(quick: bool) -> Task:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        print(f"\nSkipped {sys.argv[0]}: cannot get {MODEL} ({error})")
        sys.exit()
    if quick:
        del model.transformer.h[1:]
        model.get_input_embeddings().requires_grad_(False)

    def openings(blocks: list[bytes]) -> torch.Tensor:
        texts = [block[:512].partition(b" ")[2].decode(errors="replace") for block in blocks]
        return torch.tensor([tokenizer.encode(text)[:CONTEXT] for text in texts])

    training, held_out = map(openings, corpus.blocks())
    return Task(model, training, held_out[: 2 if quick else 64])


def script(task: Task, steps: int, folder: str, bucket_mb: int | None) -> tuple[Trainer, Clock]:
    """With a bucket size it is the stock Trainer, and otherwise Rumor's."""
    args = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        ddp_bucket_cap_mb=bucket_mb,
    )
    samples = [{"input_ids": sample, "labels": sample} for sample in task.training]
    clock, kind = Clock(), Trainer if bucket_mb else rumor.transformers.Trainer
    trainer = kind(task.model, args, train_dataset=samples, callbacks=[clock])
    trainer.remove_callback(PrinterCallback)
    if bucket_mb:
        ddp = trainer.accelerator.ddp_handler
        ddp.comm_hook = DDPCommunicationHookType.BF16
        # All ranks load the same weights, so DDP need not send them first.
        options = ddp.to_kwargs() | {"gradient_as_bucket_view": True, "init_sync": False}
        ddp.to_kwargs = options.copy
    return trainer, clock


def train(task: Task, steps: int, method: Rumor | int, validates: bool = True) -> Outcome:
    """`method` is a job of Rumor's, or the size of DDP's buckets."""

    def body(rank: int, meet: Callable[[], object]) -> Outcome:
        links.plug_in(rank, BYTES_A_SECOND)
        place = {"RANK": rank, "WORLD_SIZE": WORKERS, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        place |= {"MASTER_ADDR": links.address(0), "MASTER_PORT": 29500, "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in place.items()})
        if isinstance(method, Rumor):
            method.enter_environment(rank)
        meet()
        bucket_mb = method if isinstance(method, int) else None
        trainer, clock = script(task, steps, str(processes.folder / "trainer"), bucket_mb)
        meet()
        seconds = bench.seconds(trainer.train)
        meet()
        loss = task.validation_loss() if validates and rank == 0 else math.nan
        return Outcome(seconds, clock.step_seconds(), links.sent_bytes() / 1e6, loss)

    with bench.scratch() as processes:
        host = links.renew_bridge()
        if isinstance(method, Rumor):
            method.serve(processes, WORKERS, "cpu", host)
        outcomes = run_ranks(WORKERS, body)
        outcomes[0].account = method.account() if isinstance(method, Rumor) else ""
    outcomes[0].seconds = max(outcome.seconds for outcome in outcomes)
    return outcomes[0]


def main() -> None:
    quick = bench.is_quick(__doc__)
    # The namespace reaches no hub, so the files are fetched first.
    if not os.environ.get("HF_HUB_OFFLINE"):
        make_task(quick)
        os.environ["HF_HUB_OFFLINE"] = "1"
    links.isolate()
    task = make_task(quick)
    steps, sizes = (4, [25]) if quick else (20, [25, 100])
    trials = {mb: train(task, WARM_UP_STEPS + 2, mb, False).step_seconds for mb in sizes}
    bucket_mb = min(sizes, key=trials.__getitem__)
    ddp = train(task, steps, bucket_mb)
    auto = train(task, steps, Rumor())
    outcomes = {
        f"DDP, bf16 hook, buckets of {bucket_mb} MB": ddp,
        f"Rumor, no settings ({auto.account})": auto,
        "Rumor, allreduce, int8": train(task, steps, Rumor(algorithm="allreduce", wire="int8")),
    }
    bench.print_table(
        f"distilgpt2 under Trainer: {steps} steps of {BATCH * CONTEXT} tokens on each of {WORKERS} "
        f"workers of one thread, on links of {8 * BYTES_A_SECOND / 1e6:.0f} Mbit/s, from a loss of "
        f"{task.validation_loss():.3f}",
        ["Method", "train(), s", "Times as fast", "A step, s", "MB sent", "Validation loss"],
        [
            (
                *(name, each.seconds, ddp.seconds / each.seconds, each.step_seconds),
                *(each.sent_megabytes, f"{each.loss:.3f}"),
            )
            for name, each in outcomes.items()
        ],
    )


if __name__ == "__main__":
    main()
