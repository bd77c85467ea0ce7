"""The folders `checkpoint-N` under `output_dir`, which several workers may be writing at once."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rumor.accelerate import _process
from rumor.errors import Error


def folder_of(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")


def complete_steps(output_dir: str) -> list[int]:
    """In rising order. The Trainer's state is the last file to be written."""
    files = Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    numbers = (file.parent.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-") for file in files)
    return sorted(int(number) for number in numbers if number.isdecimal())


def _find_here(output_dir: str, wanted: str | bool) -> tuple[str | None, int]:
    """A complete checkpoint and its step, or -1. The stock search would take any."""
    if wanted is True:
        steps = complete_steps(output_dir)
        return (str(folder_of(output_dir, steps[-1])), steps[-1]) if steps else (None, -1)
    try:
        state = json.loads(Path(str(wanted), TRAINER_STATE_NAME).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None, -1
    return str(wanted), state["global_step"]


def find(output_dir: str, wanted: str | bool | None) -> tuple[str | None, int]:
    """What this worker loads, and the step that the job must have reached when it has joined.

    All start from the first rank's state, and a replacement from its peers'. So neither needs the
    checkpoint, which may be on another machine or have made way for later ones.
    """
    folder, step = _find_here(output_dir, wanted) if wanted else (None, 0)
    met = _process.seat().circle.meet("choice of a checkpoint", torch.tensor([step]))
    steps = {rank: int(each) for rank, each in met.of.items()}
    newest = max(steps.values(), default=0)
    if met.was_missed:
        return folder, newest
    if newest < 0:
        place = f"in {output_dir}" if wanted is True else f"at {wanted}"
        raise ValueError(f"there is no complete checkpoint {place}")
    if steps[min(steps)] < newest:
        raise Error(
            f"rank {max(steps, key=steps.__getitem__)} has a checkpoint of step {newest}, which "
            f"rank {min(steps)} lacks; copy it to that rank's machine, or use a shared volume",
            "precondition",
        )
    return folder if step == newest else None, newest


def save(trainer: Any) -> None:
    """As the main process would, but without removing any."""
    args = trainer.args
    limit, args.save_total_limit = args.save_total_limit, None
    with _process.as_main():
        try:
            if args.push_to_hub and trainer.hub_model_id is None:
                trainer.init_hf_repo()
            trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            args.save_total_limit = limit
        torch.save(args, folder_of(args.output_dir, trainer.state.global_step) / TRAINING_ARGS_NAME)


def save_unless_taken(trainer: Any) -> Path | None:
    folder = folder_of(trainer.args.output_dir, trainer.state.global_step)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        save(trainer)
        return folder
    return None


def rotate(trainer: Any, oldest_first: list[int]) -> None:
    """Only among those that are known to be finished and scored, since another may be the best."""
    limit = trainer.args.save_total_limit or 0
    folders = [folder_of(trainer.args.output_dir, step) for step in oldest_first]
    folders = [folder for folder in folders if folder.is_dir()]
    best = Path(trainer.state.best_model_checkpoint or "")
    spare = [folder for folder in folders[:-1] if folder != best]
    for folder in spare[: max(len(folders) - limit, 0) if limit > 0 else 0]:
        shutil.rmtree(folder, ignore_errors=True)
