"""The validation loss beside DDP's at equal tokens, on each wire and at two intervals."""

from rivals.methods import Alone, Rumor, sync_in_words
from rivals.tasks import Task
from rivals.training import train
from support import bench

WIRES = ("fp32", "bf16", "fp16", "int8", "int4")


def compare(title: str, task: Task, intervals: tuple[int, int], quick: bool) -> None:
    """All start from the same weights and read the same samples."""
    settings = [{"algorithm": "allreduce", "wire": wire} for wire in WIRES]
    # At this staleness nobody is left out, so the figures do not depend on the machine's load.
    settings += [
        {"algorithm": "stream", "wire": "int4", "every": every, "staleness": 1}
        for every in intervals
    ]
    ddp = train(Alone(), task.joined).loss
    print(f"DDP: {ddp:.4f}", flush=True)
    rows = [("DDP", f"{ddp:.3f}", "")]
    for sync in settings[-1:] if quick else settings:
        loss = train(Rumor(**sync), task).loss
        print(f"{sync_in_words(sync)}: {loss:.4f}", flush=True)
        rows.append((sync_in_words(sync), f"{loss:.3f}", f"{100 * (loss / ddp - 1):+.2f}"))
    bench.print_table(title, ["Method", "Validation loss", "Above DDP's, %"], rows)
