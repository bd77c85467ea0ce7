"""Passing on to the dashboard what a framework logs."""

import logging
from collections.abc import Mapping
from numbers import Real
from typing import Any

from rumor import _abi
from rumor._worker import Worker
from rumor.errors import Error

_logger = logging.getLogger("rumor")
# The job has these for every step.
_KNOWN = ("loss", "learning_rate")
_refused: set[str] = set()


def pass_on(figures: Mapping[str, Any]) -> None:
    """Those that are one number. The script did not ask for this, so it never fails."""
    worker = Worker.current
    if not worker or not worker.has_joined:
        return
    for name, figure in figures.items():
        is_scalar = hasattr(figure, "item") and getattr(figure, "ndim", None) == 0
        number = figure.item() if is_scalar else figure
        if name in _KNOWN or name in _refused or not isinstance(number, Real):
            continue
        try:
            _abi.call("worker_log", worker.handle, _abi.text(str(name)), float(number))
        except (Error, ValueError, OverflowError) as refusal:
            if not _refused:
                _logger.warning("rumor: the dashboard will not show %r: %s", name, refusal)
            _refused.add(name)
