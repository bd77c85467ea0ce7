"""All of a Trainer that travels with a heal or a checkpoint of the job, beside the model."""

import dataclasses
from typing import Any

from rumor.lightning._framework import Trainer, pl
from rumor.lightning._position import Duty, Position
from rumor.lightning._results import Results


class TrainerState:
    def __init__(self, trainer: Trainer, results: Results) -> None:
        self.position = Position.of(trainer)
        self.duties: list[Duty] = []
        # The schedulers, by index, that the script steps itself when an epoch ends.
        self.stepped_by_epoch: list[int] = []
        self.has_begun = False
        self._results = results
        self._parts: dict[str, Any] = {"precision": trainer.precision_plugin}
        if trainer.datamodule is not None:
            self._parts["datamodule"] = trainer.datamodule
        # It gives its model only to a whole checkpoint.
        for each in trainer.callbacks:
            if isinstance(each, pl.callbacks.WeightAveraging):
                self._parts[each.state_key] = each._average_model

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
