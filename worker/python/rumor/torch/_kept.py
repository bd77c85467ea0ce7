"""Values that one worker gives the whole job: `run.keep`. They are the library's notes, which here
also travel with the state, so that a job that resumes has them."""

import copy
import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rumor import _abi
from rumor._worker import Worker
from rumor.torch import _packing

# A number ends with its writer's rank, so that no two values have the same.
_RANKS = 1 << 20
# Of notes that are not the script's.
OWN_PREFIX = "rumor/"


@dataclass
class _Version:
    number: int
    # None until the coordinator has stored it.
    revision: int | None
    packed: bytes

    @functools.cached_property
    def value(self) -> Any:
        address = ctypes.cast(ctypes.c_char_p(self.packed), ctypes.c_void_p).value or 0
        return _packing.unpack(address, len(self.packed))


class Kept:
    def __init__(self) -> None:
        self.worker: Worker | None = None
        # The newest is last. Before it are those that peers may yet have to apply first.
        self._versions: dict[str, list[_Version]] = {}
        self._appliers: dict[str, Callable[[Any], object]] = {}
        # The numbers that the state has had.
        self._applied: dict[str, int] = {}
        self._read_revision = 0

    def _add(self, name: str, version: _Version) -> None:
        versions = self._versions.get(name, [])
        if not versions or version.number >= versions[-1].number:
            earlier = [each for each in versions if each.number < version.number]
            self._versions.pop(name, None)
            self._versions[name] = [*earlier, version] if name in self._appliers else [version]

    def refresh(self) -> None:
        worker = self.worker
        if not worker or not worker.handle:
            return
        # The worker's own copy may change only where the script expects it to.
        info = _abi.Info()
        _abi.function("worker_get_info")(worker.handle, ctypes.byref(info))
        if info.notes_revision == self._read_revision:
            return
        notes, count = ctypes.POINTER(_abi.Note)(), ctypes.c_uint32()
        _abi.call("worker_read_notes", worker.handle, ctypes.byref(notes), ctypes.byref(count))
        known = self._read_revision if self._read_revision < info.notes_revision else 0
        for note in notes[: count.value]:
            if note.revision > known:
                packed = ctypes.string_at(note.bytes, note.size)
                self._add(note.name.decode(), _Version(note.number, note.revision, packed))
        self._read_revision = info.notes_revision

    def number(self, name: str) -> int | None:
        self.refresh()
        return self._versions[name][-1].number if name in self._versions else None

    def put(self, name: str, packed: bytes, number: int | None = None) -> None:
        """With a number, it replaces only a value of a lower one."""
        worker = self.worker if self.worker and self.worker.handle else None
        if number is None:
            rank = worker.info.rank if worker else 0
            number = ((self.number(name) or 0) // _RANKS + 1) * _RANKS + rank
        if worker:
            worker.call("worker_keep", _abi.text(name), number, packed, len(packed))
        self.refresh()
        if number != self.number(name):
            self._add(name, _Version(number, None if worker else 0, packed))

    def keep(self, name: str, value: Any) -> None:
        if name.startswith(OWN_PREFIX):
            raise ValueError(f"names that begin with '{OWN_PREFIX}' are Rumor's own")
        _packing.check_loadable(value, f"the value of '{name}'")
        self.put(name, bytes(_packing.pack(value)))

    def get(self, name: str, default: Any = None) -> Any:
        self.refresh()
        versions = self._versions.get(name)
        return copy.deepcopy(versions[-1].value) if versions else default

    def all(self) -> dict[str, Any]:
        self.refresh()
        return {
            name: copy.deepcopy(versions[-1].value)
            for name, versions in self._versions.items()
            if not name.startswith(OWN_PREFIX)
        }

    def follow(self, name: str, apply: Callable[[Any], object]) -> None:
        self._appliers[name] = apply

    def apply(self, revision: float) -> None:
        """Hand over the values up to a revision, in the order in which they were stored."""
        if self._appliers:
            self.refresh()
        due = []
        for name in self._appliers:
            versions = self._versions.get(name, [])
            due += [
                (each.revision, each.number, name, each)
                for each in versions
                if each.revision is not None
                and each.revision <= revision
                and each.number > self._applied.get(name, -1)
            ]
        for _, number, name, version in sorted(due, key=lambda each: each[:3]):
            self._applied[name] = number
            versions = self._versions[name]
            versions[:-1] = [each for each in versions[:-1] if each.number > number]
            self._appliers[name](copy.deepcopy(version.value))

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        versions = [
            (name, each.number, each.revision, each.packed)
            for name, versions in self._versions.items()
            for each in versions
            if each.packed
        ]
        return {"versions": versions, "applied": self._applied}

    def load_state_dict(self, state: Mapping[str, Any], is_resume: bool) -> None:
        self._applied = state.get("applied", {})
        own, self._versions = self._versions, {}
        for name, number, revision, packed in state.get("versions", ()):
            # Another job counted those revisions.
            version = _Version(number, 0 if is_resume else revision, packed)
            self._versions.setdefault(name, []).append(version)
        for name, versions in own.items():
            for version in versions:
                self._add(name, version)
