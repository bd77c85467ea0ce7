"""This process's meetings with the job's other workers. They outlast its run."""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass

from rumor import _abi
from rumor._worker import Worker
from rumor.errors import Error


@dataclass
class Call:
    """As rumor_meeting."""

    name: str
    timeout_seconds: float
    ranks: Sequence[int] = ()
    source: int = -1
    target: int = -1
    owners: Sequence[int] = ()
    needs_all: bool = False


def _array(ranks: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(ranks))(*ranks)


class World:
    current: "World | None" = None

    def __init__(self, worker: Worker) -> None:
        if not worker.handle:
            raise Error('call init_process_group("rumor") before the run ends', "precondition")
        self.worker = worker
        self._handle = c_void_p()
        self._meeting = threading.Lock()
        self._closing = threading.Lock()
        _abi.call("world_open", worker.handle, byref(self._handle))
        self.host: str = _abi.function("world_host")(self._handle).decode()
        self.machine: int = _abi.function("world_machine")(self._handle)

    @classmethod
    def of(cls, worker: Worker) -> "World":
        if cls.current and cls.current.worker is not worker:
            cls.current.close()
        cls.current = cls.current or cls(worker)
        return cls.current

    def meet(self, call: Call, data: int, size: int) -> _abi.Attendance:
        """Its parts last as long as it does."""
        meeting = _abi.Meeting(
            rank_count=len(call.ranks),
            ranks=_array(call.ranks),
            name=_abi.text(call.name),
            data=data,
            bytes=size,
            source=call.source,
            target=call.target,
            owners=_array(call.owners),
            owner_count=len(call.owners),
            needs_all=call.needs_all,
            timeout_seconds=call.timeout_seconds,
        )
        address = c_void_p()
        with self._meeting:
            if not self._handle:
                raise Error("this process group's job has ended", "precondition")
            self.worker.call_beside("world_meet", self._handle, byref(meeting), byref(address))
        attendance = _abi.Attendance.from_address(address.value or 0)
        weakref.finalize(attendance, _abi.function("attendance_destroy"), address)
        return attendance

    def object_to_clear_text(self, address: str, interfaces: str | None, uses_nccl: bool) -> str:
        """As rumor_world_check_private. Empty if nothing speaks against it."""
        names = _abi.text(interfaces) if interfaces else None
        try:
            _abi.call("world_check_private", self._handle, _abi.text(address), names, uses_nccl)
        except Error as error:
            return str(error)
        return ""

    def lost_companion(self) -> int | None:
        with self._closing:
            rank: int = _abi.function("world_lost_companion")(self._handle) if self._handle else -1
        return rank if rank >= 0 else None

    def close(self) -> None:
        with self._meeting, self._closing:
            handle, self._handle = self._handle, c_void_p()
            _abi.function("world_close")(handle)
        World.current = None


@atexit.register
def _close_at_exit() -> None:
    if World.current:
        World.current.close()
