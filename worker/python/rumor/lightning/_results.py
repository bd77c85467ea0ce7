"""What comes of a duty, on its way to all workers: metrics, callbacks' states and cuts of rates."""

import contextlib
import copy
import io
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch

import rumor.torch as rt
from rumor.lightning._framework import Trainer, pl
from rumor.lightning._plateaus import Plateaus
from rumor.torch._packing import pack

MONITORS = (pl.callbacks.Checkpoint, pl.callbacks.EarlyStopping)
_NOTE = "lightning"
# A note has 64 KiB.
_MOST_VALUES = 1024
_MOST_LISTED_CHECKPOINTS = 256


class Metrics(dict[str, torch.Tensor]):
    """A hook may ask for a metric of a validation that another worker has yet to finish."""

    may_lag = False

    def __missing__(self, name: str) -> torch.Tensor:
        if not self.may_lag:
            raise KeyError(name)
        return torch.tensor(math.nan)


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_count_values, value))
    return value.numel() if isinstance(value, torch.Tensor) else 1


def _small_values(callback: pl.Callback) -> dict[str, Any]:
    state = callback.state_dict() or {}
    return {key: value for key, value in state.items() if _count_values(value) <= _MOST_VALUES}


def _is_same(left: Any, right: Any) -> bool:
    return repr(left) == repr(right)


class Results:
    def __init__(self, trainer: Trainer, plateaus: Plateaus, default_folders: list[Any]) -> None:
        self._trainer = trainer
        self.plateaus = plateaus
        self._default_folders = default_folders
        self.metrics = Metrics(trainer.callback_metrics)
        trainer._logger_connector._callback_metrics = self.metrics
        # Of the newest note that the callbacks here reflect.
        self.version = 0
        # The order of the last duty that was done, and whether it stopped the training.
        self.done = (0, 0, False)
        self.has_stopped = False
        # By callback: the keys of its state that duties change. Others are each worker's own.
        self._changing: dict[str, list[str]] = {}

    def follow(self, run: rt.Run) -> None:
        run.on_kept(_NOTE, self._apply)

    def state_dict(self) -> dict[str, Any]:
        """For a heal or a checkpoint of the job."""
        states = {each.state_key: each.state_dict() for each in self._trainer.callbacks}
        return self._describe(states) | {"applied": self.plateaus.applied}

    def load_state_dict(self, state: dict[str, Any], has_begun: bool) -> None:
        self.plateaus.applied = state["applied"]
        # A Timer adds what it loads to the time since its start.
        skipped = (pl.callbacks.Timer,) if has_begun else ()
        self._load(state, [c for c in self._trainer.callbacks if not isinstance(c, skipped)])

    def _describe(self, callbacks: dict[str, Any]) -> dict[str, Any]:
        return {
            "version": self.version,
            "done": self.done,
            "has_stopped": self.has_stopped,
            "changing": self._changing,
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "metrics": {name: value.cpu() for name, value in self.metrics.items()},
            "cuts": self.plateaus.decided,
        }

    def _load(self, news: dict[str, Any], callbacks: list[pl.Callback]) -> None:
        self.version, self.done = news["version"], tuple(news["done"])
        self.has_stopped, self._changing = news["has_stopped"], news["changing"]
        self.plateaus.decided = news["cuts"]
        self.metrics.update(news["metrics"])
        for callback in callbacks:
            if state := news["callbacks"].get(callback.state_key):
                # A resumed job logs to a new folder, but has its best checkpoints in the old one.
                if callback in self._default_folders:
                    callback.dirpath = state["dirpath"]  # type: ignore[attr-defined]
                callback.load_state_dict((callback.state_dict() or {}) | state)

    def _apply(self, note: torch.Tensor) -> None:
        self.plateaus.apply(self._adopt(note)["cuts"])

    def _adopt(self, note: torch.Tensor) -> dict[str, Any]:
        packed = io.BytesIO(zlib.decompress(bytes(note.tolist())))
        news: dict[str, Any] = torch.load(packed, map_location="cpu", weights_only=True)
        if news["version"] > self.version:
            self._load(news, self._trainer.callbacks)
            for scheduler, state in zip(self.plateaus.schedulers, news["plateaus"], strict=True):
                scheduler.load_state_dict(state)
        return news

    def refresh(self, run: rt.Run) -> None:
        if (note := run.kept(_NOTE)) is not None:
            self._adopt(note)

    @contextlib.contextmanager
    def watching_callbacks(self) -> Iterator[None]:
        watched = [c for c in self._trainer.callbacks if not isinstance(c, pl.callbacks.Timer)]
        before = [copy.deepcopy(_small_values(callback)) for callback in watched]
        yield
        for callback, old in zip(watched, before, strict=True):
            new = _small_values(callback)
            if keys := {key for key in new if not _is_same(new[key], old.get(key))}:
                known = self._changing.get(callback.state_key, [])
                self._changing[callback.state_key] = sorted(keys.union(known))

    def _shared_state(self, callback: pl.Callback) -> dict[str, Any]:
        if not isinstance(callback, MONITORS):
            keys = self._changing.get(callback.state_key, [])
            return {k: v for k, v in _small_values(callback).items() if k in keys} if keys else {}
        state = callback.state_dict()
        # One that deletes nothing needs only the best, and its list has no end.
        if isinstance(callback, pl.callbacks.ModelCheckpoint) and callback.save_top_k == -1:
            scores = callback.best_k_models
            ranked = sorted(
                scores, key=lambda path: float(scores[path]), reverse=callback.mode == "max"
            )
            state["best_k_models"] = {p: scores[p] for p in ranked[:_MOST_LISTED_CHECKPOINTS]}
        return state

    def publish(self, run: rt.Run) -> None:
        self.version += 1
        self.plateaus.has_news = False
        news = self._describe({c.state_key: self._shared_state(c) for c in self._trainer.callbacks})
        news["plateaus"] = [each.state_dict() for each in self.plateaus.schedulers]
        run.keep(_NOTE, torch.frombuffer(bytearray(zlib.compress(pack(news))), dtype=torch.uint8))
