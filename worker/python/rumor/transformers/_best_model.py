"""`load_best_model_at_end` among machines of which only one may have the best checkpoint."""

import logging
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from rumor.accelerate import _process
from rumor.errors import Error
from rumor.torch._meetings import on_host

_logger = logging.getLogger("rumor")
_NONE = -1


def _mark(folder: str | None) -> int:
    """Tells a checkpoint from one of the same name that another run has left."""
    state = Path(folder or "", TRAINER_STATE_NAME)
    return zlib.crc32(state.read_bytes()) if folder and state.is_file() else _NONE


class BestModel:
    def __init__(self, trainer: Any) -> None:
        """As it joins, since what is frozen then stays the same on all workers."""
        self._trainer = trainer
        named = trainer.model.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, parameter in named if not parameter.requires_grad}

    def settle(self, was_saved_here: bool) -> None:
        """After the run. A worker that keeps `best_model_checkpoint` goes on to load it, and the
        others have been sent its weights."""
        state = self._trainer.state
        best = state.best_model_checkpoint
        mark = wanted = _mark(best)
        if self._trainer.args.load_best_model_at_end:
            circle = _process.seat().circle
            own = torch.tensor([was_saved_here and mark != _NONE, mark != _NONE, mark])
            met = circle.gather("search for the best checkpoint", own)
            offers = {rank: offer.tolist() for rank, offer in met.of.items()}
            source = max(offers, key=lambda rank: (offers[rank][:2], -rank))
            wanted = offers[source][2]
            if any(offer[2] != wanted for offer in offers.values()):
                self._send_from(source)
        if best and wanted == _NONE:
            _logger.warning("rumor: the best checkpoint, %s, is out of this worker's reach", best)
        if mark == _NONE or mark != wanted:
            state.best_model_checkpoint = None

    @torch.no_grad()
    def _send_from(self, source: int) -> None:
        circle = _process.seat().circle
        if circle.rank == source:
            self._trainer._load_best_model()
        for name, tensor in self._trainer.model.state_dict().items():
            if name not in self._frozen and torch.is_tensor(tensor):
                met = circle.meet("broadcast of the best model", on_host(tensor), source=source)
                if source not in met.of:
                    raise Error(f"rank {source} was lost while it sent the best checkpoint")
                tensor.copy_(met.of[source].view(tensor.shape))
