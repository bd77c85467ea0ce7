"""Telling the coordinator of the exception that ends a worker."""

import atexit
import contextlib
import os
import sys
import traceback
from ctypes import c_void_p

from rumor import _abi

# The coordinator keeps 16 KiB. The first frames say where, and the last what.
_FIRST_BYTES, _LAST_BYTES = 4 << 10, 11 << 10
_LONGEST_LINE = 1000
# An admin's token, which the coordinator would not know to hide.
_SHORTEST_HIDDEN_TOKEN = 8
_is_reported = False


def _encode(text: str) -> bytes:
    token = os.environ.get("RUMOR_TOKEN", "").strip()
    if len(token) >= _SHORTEST_HIDDEN_TOKEN:
        text = text.replace(token, "*" * len(token))
    lines = (line[:_LONGEST_LINE] for line in text.replace("\0", "?").split("\n"))
    encoded = "\n".join(lines).encode(errors="backslashreplace")
    if len(encoded) <= _FIRST_BYTES + _LAST_BYTES:
        return encoded
    return encoded[:_FIRST_BYTES] + b"\n[...]\n" + encoded[-_LAST_BYTES:]


def report(raised: BaseException | None, worker: c_void_p | None) -> None:
    """A stop, Ctrl-C and sys.exit are no crash."""
    if not isinstance(raised, Exception):
        return
    described = traceback.TracebackException.from_exception(raised)
    cause = type(raised).__name__ + (f": {described}" if str(described) else "")
    # Without the library, the script's own exception says enough.
    with contextlib.suppress(OSError):
        send = _abi.function("worker_report_crash")
        send(worker, _encode(cause), _encode("".join(described.format())))


@atexit.register
def report_uncaught(worker: c_void_p | None = None) -> None:
    """Python keeps it whatever sys.excepthook is, which many libraries replace."""
    global _is_reported
    if not _is_reported and os.environ.get("RUMOR_COORDINATOR"):
        _is_reported = True
        report(getattr(sys, "last_value", None), worker)
