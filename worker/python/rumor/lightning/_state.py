"""All of a Trainer that travels with a heal or a checkpoint of the job, beside the model."""

import dataclasses
from typing import Any

from rumor.lightning._additions import Additions
from rumor.lightning._framework import Trainer, pl
from rumor.lightning._position import Duty, Position
from rumor.lightning._results import Results


def name_state(trainer: Trainer, state: "TrainerState") -> dict[str, Any]:
    """For `join`, which knows what to do with schedulers and with averages of the weights."""
    named: dict[str, Any] = {"trainer": state}
    for index, config in enumerate(trainer.lr_scheduler_configs):
        named[f"scheduler {index}"] = config.scheduler
    for callback in trainer.callbacks:
        # It gives its model only to a whole checkpoint.
        if isinstance(callback, pl.callbacks.WeightAveraging):
            named[callback.state_key] = callback._average_model
    return named


class TrainerState:
    def __init__(self, trainer: Trainer, results: Results) -> None:
        self.position = Position.of(trainer)
        self.duties: list[Duty] = []
        # The schedulers, by index, that the script steps itself when an epoch ends.
        self.stepped_by_epoch: list[int] = []
        self.has_begun = False
        self._results = results
        self._parts: dict[str, Any] = {
            "precision": trainer.precision_plugin,
            "additions": Additions(trainer),
        }
        if trainer.datamodule is not None:
            self._parts["datamodule"] = trainer.datamodule

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": dataclasses.asdict(self.position),
            "duties": [dataclasses.asdict(duty) for duty in self.duties],
            "stepped_by_epoch": self.stepped_by_epoch,
            "results": self._results.state_dict(),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.duties = [Duty(**each | {"at": Position(**each["at"])}) for each in state["duties"]]
        self.stepped_by_epoch = state["stepped_by_epoch"]
        self._results.load_state_dict(state["results"], self.has_begun)
        for name, part in self._parts.items():
            if saved := state["parts"].get(name):
                part.load_state_dict(saved)
