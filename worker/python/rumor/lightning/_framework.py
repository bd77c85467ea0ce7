"""Lightning, under the one of its two names that the script uses. Their classes do not mix."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

__all__ = ["Trainer", "pl", "replaced"]


def _uses_old_name() -> bool:
    imported = [name for name in sys.modules if name in ("lightning.pytorch", "pytorch_lightning")]
    if imported:
        return imported[-1] == "pytorch_lightning"
    find = importlib.util.find_spec
    return not find("lightning") and bool(find("pytorch_lightning"))


if TYPE_CHECKING or not _uses_old_name():
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

if TYPE_CHECKING:

    class Trainer(pl.Trainer):
        """With the attributes that Lightning sets from outside the class."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        overfit_batches: int | float
        reload_dataloaders_every_n_epochs: int
        _val_check_time_interval: float | None
        _last_val_time: float

else:
    Trainer = pl.Trainer


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Change one object's method or attribute for a while. Lightning's loops take no subclasses."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
