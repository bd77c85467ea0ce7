"""TrainingArguments within a job. Making them picks a device and starts torch.distributed."""

import contextlib
import functools
import json
import os
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from transformers import TrainingArguments

from rumor import _abi
from rumor._worker import Worker, is_in_job
from rumor.accelerate import _process
from rumor.errors import Error

_PARALLELISM = ("deepspeed", "fsdp", "parallelism_config")
_UNFIT = {
    "auto_find_batch_size": "it starts the training again on one worker; set the batch size",
    "enable_jit_checkpoint": "one preempted worker would end the job, and Rumor saves anyway",
}
_UNFIT_OPTIMIZERS = ("lomo", "layerwise")


def check(args: TrainingArguments) -> None:
    for name in _PARALLELISM:
        if getattr(args, name, None):
            _process.refuse_parallelism(f"`{name}`")
    for name, reason in _UNFIT.items():
        if getattr(args, name, False):
            raise Error(f"remove `{name}` for a Rumor job: {reason}")
    if any(word in str(args.optim).lower() for word in _UNFIT_OPTIMIZERS):
        raise Error(f"{args.optim} updates in the backward pass, before any mean; choose another")
    if getattr(args.accelerator_config, "split_batches", False):
        raise Error("remove `split_batches` for a Rumor job, and give one worker's batch size")


def check_output_dir(args: TrainingArguments, worker: Worker) -> None:
    """from_pretrained prefers a model.safetensors to the shards that a Trainer has saved, and
    push_to_hub would publish the job's checkpoints."""
    output = json.loads(_abi.function("worker_job")(worker.handle)).get("output")
    if output and os.path.realpath(output) == os.path.realpath(args.output_dir or "."):
        raise Error(
            f"{output} is both the job's output and the Trainer's output_dir, and each would write "
            f"a model there; give the job another, such as {os.path.join(output, '_rumor')}",
            "precondition",
        )


def _take_the_workers_device() -> None:
    """The stock property gives a process that is alone the first GPU, and DataParallel."""
    stock = TrainingArguments._setup_devices.func

    def set_up_devices(args: Any) -> torch.device:
        if not is_in_job():
            return stock(args)  # type: ignore[no-any-return]
        check(args)
        # That is the volume on which the user means to keep things. The Hub skips such names.
        os.environ.setdefault("RUMOR_RESCUE", os.path.abspath(f"{args.output_dir}/_rescue"))
        if not args.accelerator_config.pop("use_configured_state", False):
            AcceleratorState._reset_state(reset_partial_state=True)
        args.distributed_state = PartialState(cpu=args.use_cpu)
        args._n_gpu = int(_process.seat().device.type == "cuda")
        return _process.seat().device

    TrainingArguments._setup_devices = functools.cached_property(set_up_devices)
    TrainingArguments._setup_devices.__set_name__(TrainingArguments, "_setup_devices")


def _let_the_main_process_go_first() -> None:
    """The stock method does nothing in a process that is alone."""
    stock = TrainingArguments.main_process_first

    def go_first(
        args: Any, local: bool = True, desc: str = "work"
    ) -> contextlib.AbstractContextManager[None]:
        state = PartialState() if is_in_job() else None
        if not state:
            return stock(args, local, desc)  # type: ignore[no-any-return]
        return state.local_main_process_first() if local else state.main_process_first()  # type: ignore[no-any-return]

    TrainingArguments.main_process_first = go_first


_take_the_workers_device()
_let_the_main_process_go_first()
