"""Rumor: decentralized training. For PyTorch, import `rumor.torch`."""

from rumor import _crashes  # noqa: F401 (a script may fail before it joins)
from rumor.errors import Ended, Error, Interrupted, Stopped
from rumor.grid import Grid, PipelineView

__all__ = ["Ended", "Error", "Grid", "Interrupted", "PipelineView", "Stopped"]
