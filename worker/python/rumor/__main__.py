"""The `rumor` and `rumor-worker` commands, which are the package's own programs."""

import os
import signal
import sys
from typing import NoReturn

from rumor._abi import HOME


def _become(name: str) -> NoReturn:
    # Python ignores these, and its children would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = HOME / "bin" / name
    os.execv(program, [str(program), *sys.argv[1:]])


def rumor() -> NoReturn:
    _become("rumor")


def worker() -> NoReturn:
    _become("rumor-worker")


if __name__ == "__main__":
    rumor()
