"""Results that one worker found while the others trained on, and that all must hear of."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import rumor.torch as rt

Report = dict[str, Any]

# Several workers can report at once, so each writes to a slot of its own.
_SLOTS = 32
# A slot has its latest reports, for those that missed a write.
_SLOT_BYTES = 8 << 10
_LONGEST_VALUE = 1000


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def portable(figures: dict[str, Any]) -> dict[str, Any]:
    """As JSON would return them, without large ones such as a confusion matrix."""
    texts = {str(name): json.dumps(value, default=_plain) for name, value in figures.items()}
    return {name: json.loads(text) for name, text in texts.items() if len(text) <= _LONGEST_VALUE}


def _pack(reports: list[Report]) -> bytes:
    return zlib.compress(json.dumps(reports).encode())


def _unpack(packed: bytes | None) -> list[Report]:
    return json.loads(zlib.decompress(packed)) if packed else []


class Reports:
    def __init__(self, run: rt.Run, topic: str, receive: Callable[[Report], None]) -> None:
        """`receive` is called as a step begins, and can get a report more than once."""
        self._run = run
        self._names = [f"{topic} {slot}" for slot in range(_SLOTS)]

        def receive_slot(packed: bytes) -> None:
            for report in _unpack(packed):
                receive(report)

        for name in self._names:
            run.on_kept(name, receive_slot)

    def post(self, news: list[Report]) -> None:
        name = self._names[self._run.rank % _SLOTS]
        earlier = _unpack(self._run.kept(name))
        while len(packed := _pack(earlier + news)) > _SLOT_BYTES and earlier:
            del earlier[: len(earlier) // 2 + 1]
        self._run.keep(name, packed)

    def known(self) -> list[Report]:
        return [report for name in self._names for report in _unpack(self._run.kept(name))]
