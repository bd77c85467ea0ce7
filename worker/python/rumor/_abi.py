"""rumor.h as ctypes sees it."""

import ctypes
import enum
import functools
import os
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from rumor.errors import Ended, Error, Interrupted, Stopped

# The folder with bin/ and lib/.
HOME = Path(os.environ.get("RUMOR_HOME") or Path(__file__).parent)


class Status(enum.IntEnum):
    OK = 0
    NOT_FOUND = 3
    ABORTED = 11
    INTERRUPTED = 16
    ENDED = 17
    CANCELLED = 18


class Role(enum.IntEnum):
    TRAINABLE = 0
    BUFFER = 1
    FROZEN = 2


class Flag(enum.IntFlag):
    NONE = 0
    EXTERNAL = 2
    TRANSIENT = 4
    IDLE = 8


class Failure(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 1020))


class Sized(ctypes.Structure):
    """A struct that starts with its size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def _counts(names: str) -> list[tuple[str, type[c_uint32]]]:
    return [(name, c_uint32) for name in names.split()]


class Tensor(Sized):
    _fields_ = (
        *_counts("size dtype role flags"),
        ("name", c_char_p),
        ("data", c_void_p),
        ("shape", POINTER(c_uint64)),
        ("strides", POINTER(c_uint64)),
        *_counts("dims split_id"),
        ("first_row", c_uint64),
        ("total_rows", c_uint64),
        *_counts("group reserved"),
    )


class OptimizerOptions(Sized):
    _fields_ = (
        *_counts("size tensor_count"),
        ("tensors", POINTER(Tensor)),
        ("description", c_char_p),
        ("device", c_char_p),
        *_counts("total_steps micro_batches threads split_tensors weights_untouched reserved"),
    )


class Hyperparameter(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Slot(Sized):
    _fields_ = (*_counts("size dtype"), ("name", c_char_p), ("count", c_uint64))


ShouldStop = CFUNCTYPE(c_int, c_void_p)
Log = CFUNCTYPE(None, c_void_p, c_char_p)


class WorkerOptions(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("rank", c_int32),
        *[(name, c_char_p) for name in ("coordinator", "job", "token", "advertise", "device")],
        ("should_stop", ShouldStop),
        ("log", Log),
        ("context", c_void_p),
        *_counts("connect_seconds reserved"),
    )


class Evaluation(ctypes.Structure):
    _fields_ = (("loss", c_double), ("accuracy", c_double))


Save = CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), POINTER(c_size_t), c_void_p)
Restore = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)
RestoreOwn = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_uint32, c_void_p)
RestoreShards = CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), POINTER(c_size_t), c_uint32, c_void_p)
ListModel = CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), POINTER(c_uint32), c_void_p)
PlaceSlot = CFUNCTYPE(c_int, c_void_p, c_uint32, POINTER(Slot), POINTER(c_void_p), c_void_p)
Update = CFUNCTYPE(c_int, c_void_p, c_void_p)
Measure = CFUNCTYPE(c_int, c_void_p, POINTER(c_double), c_void_p)
AddGradient = CFUNCTYPE(c_int, c_void_p, c_uint32, c_void_p)
Evaluate = CFUNCTYPE(c_int, c_void_p, POINTER(Evaluation), c_void_p)


class Hooks(Sized):
    _fields_ = (
        *_counts("size slow_first_step"),
        ("context", c_void_p),
        ("save", Save),
        ("restore", Restore),
        ("update", Update),
        ("add_gradient", AddGradient),
        ("evaluate", Evaluate),
        ("save_own", Save),
        ("restore_own", RestoreOwn),
        ("list_model", ListModel),
        ("restore_shards", RestoreShards),
        ("measure", Measure),
        ("list_shadows", ListModel),
        ("place_slot", PlaceSlot),
    )


class Info(Sized):
    _fields_ = (
        *_counts("size rank workers live replica replicas epoch step round is_leader heals"),
        ("host_workers", c_uint32),
        ("lr_scale", c_double),
        ("batches", c_uint64),
        *_counts("resumes host_index lock_step uses_graph"),
        *_counts("shares_gradients runs_ahead overlaps_backward is_first"),
        *_counts("has_stopped notes_revision agreed_revision substep"),
        ("gradient_norm", c_double),
    )


class Note(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("number", c_uint64),
        ("bytes", c_void_p),
        *_counts("size revision"),
    )


class Meeting(Sized):
    _fields_ = (
        *_counts("size rank_count"),
        ("ranks", POINTER(c_uint32)),
        ("name", c_char_p),
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("source", c_int32),
        ("target", c_int32),
        ("owners", POINTER(c_uint32)),
        *_counts("owner_count needs_all"),
        ("timeout_seconds", c_double),
    )


class Attendance(ctypes.Structure):
    _fields_ = (
        *_counts("count was_missed"),
        ("ranks", POINTER(c_uint32)),
        ("parts", POINTER(c_void_p)),
        *_counts("is_before_training is_warming_up"),
    )


class Sampling(ctypes.Structure):
    _fields_ = (
        ("samples", c_uint64),
        ("seed", c_uint64),
        *_counts("batch replica replicas shuffle"),
    )


class LabelOptions(Sized):
    _fields_ = (
        *_counts("size omit_count"),
        ("omit", POINTER(c_char_p)),
        ("inner", c_char_p),
        ("outer", c_char_p),
    )


class PipelineView(Sized):
    _fields_ = _counts(
        "size stage stages replica replicas shard shards is_first_stage is_last_stage"
    )


_TYPES: dict[str, Any] = {
    "-": None,
    "s": c_int,  # a status
    "i": c_int32,
    "u": c_uint32,
    "U": c_uint64,
    "z": c_size_t,
    "d": c_double,
    "t": c_char_p,
    "p": c_void_p,
}

# The result, then the arguments.
_SIGNATURES = {
    "status_name": "t s",
    "sample_indices_from": "- pUp",
    "grid_create": "s ppupp",
    "grid_create_pipe_data": "s upp",
    "grid_destroy": "- p",
    "grid_rank_count": "u p",
    "grid_axis_count": "u p",
    "grid_axis_name": "t pu",
    "grid_axis_size": "u pt",
    "grid_coord": "s pupp",
    "grid_rank": "s pppupp",
    "grid_filter": "s pppupupp",
    "grid_groups": "s ptpupp",
    "grid_label": "s puppzpp",
    "grid_pipeline_view": "s pupp",
    "grid_replica_ranks": "s pupupp",
    "grid_stage_rank": "s puuppupp",
    "optimizer_create": "s ppp",
    "optimizer_destroy": "- p",
    "optimizer_bind": "s pppp",
    "optimizer_step": "s ppp",
    "optimizer_tune": "s pupzp",
    "optimizer_set_scaler": "- ppp",
    "optimizer_gradient_norm": "p p",
    "optimizer_get_slot": "s piupp",
    "optimizer_find_slot": "s pitzpp",
    "optimizer_read_slot": "s pitpzpp",
    "optimizer_write_slot": "s pitpzpp",
    "world_open": "s ppp",
    "world_close": "- p",
    "world_host": "t p",
    "world_machine": "U p",
    "world_check_private": "s pttip",
    "world_meet": "s pppp",
    "world_lost_companion": "i p",
    "attendance_destroy": "- p",
    "worker_open": "s ppp",
    "worker_close": "- p",
    "worker_device": "t p",
    "worker_job": "t p",
    "worker_grid": "p p",
    "worker_declare": "s pttp",
    "worker_join": "s ppppp",
    "worker_next": "s pppp",
    "worker_announce": "s puppp",
    "worker_step": "s ppp",
    "worker_substep": "s puupp",
    "worker_finish": "s ppp",
    "worker_away": "s pp",
    "worker_back": "s ppp",
    "worker_is_interrupted": "i p",
    "worker_begin_averaged": "s ppp",
    "worker_end_averaged": "s ppp",
    "worker_request_stop": "- p",
    "worker_keep_lock_step": "- pt",
    "worker_stop_training": "s pp",
    "worker_take_turn": "s ptupp",
    "worker_keep": "s ptUpzp",
    "worker_read_notes": "s pppp",
    "worker_fail": "- pt",
    "worker_report_crash": "- ptt",
    "worker_compare_start": "- pUU",
    "worker_get_info": "- pp",
    "worker_expect": "- puu",
    "worker_log": "s ptdp",
    "worker_allreduce": "s ptpzppp",
}


@functools.cache
def function(name: str) -> Any:
    """The library's rumor_NAME. The library is loaded at the first use."""
    found = getattr(_library(), f"rumor_{name}")
    result, arguments = _SIGNATURES[name].split()
    found.restype = _TYPES[result]
    found.argtypes = [_TYPES[letter] for letter in arguments]
    return found


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(HOME / "lib/librumor.so.0"))


def call(name: str, *arguments: Any) -> None:
    """Call a function whose last argument is a rumor_error, and raise its failure."""
    failure = Failure()
    status = function(name)(*arguments, ctypes.byref(failure))
    if status == Status.OK:
        return
    message = failure.message.decode(errors="replace")
    if status == Status.ENDED:
        raise Ended(message)
    if status == Status.CANCELLED:
        raise Stopped(message)
    kind = Interrupted if status == Status.INTERRUPTED else Error
    raise kind(message, function("status_name")(status).decode())


def text(value: str) -> bytes:
    if "\0" in value:
        raise ValueError(f"{value!r} holds a NUL")
    return value.encode()


def count(value: int, what: str) -> int:
    """ctypes would wrap a number that does not fit."""
    if not 0 <= value < 2**32:
        raise ValueError(f"{what} is {value}, and must be from 0 to {2**32 - 1}")
    return value
