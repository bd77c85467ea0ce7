"""Rumor: decentralized training. For PyTorch, import `rumor.torch`."""

from rumor.errors import Ended, Error, Interrupted, Stopped
from rumor.grid import Grid, PipelineView

__all__ = ["Ended", "Error", "Grid", "Interrupted", "PipelineView", "Stopped"]
