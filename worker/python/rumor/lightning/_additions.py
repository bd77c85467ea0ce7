"""What a module or a callback adds to Lightning's checkpoints in `on_save_checkpoint`."""

from typing import Any

from rumor.lightning._framework import Trainer, pl

_LIGHTNING = pl.__name__.partition(".")[0] + "."


def _has_own(owner: object, hook: str) -> bool:
    return not getattr(type(owner), hook).__module__.startswith(_LIGHTNING)


class Additions:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # One that never loads has no state there, and may write files of its own as it saves.
        self._owners = [
            owner
            for owner in (*trainer.callbacks, trainer.lightning_module)
            if _has_own(owner, "on_save_checkpoint") and _has_own(owner, "on_load_checkpoint")
        ]

    def _outline(self) -> dict[str, Any]:
        """What hooks expect to find. The job keeps all of that itself."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": vars(pl)["__version__"],
            "state_dict": module.state_dict(),
            "loops": trainer._checkpoint_connector._get_loops_state_dict(),
            "callbacks": {},
            "optimizer_states": [{"state": {}, "param_groups": []} for _ in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        }

    def _call(self, hook: str, checkpoint: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        for owner in self._owners:
            getattr(owner, hook)(*(() if owner is module else (self._trainer, module)), checkpoint)

    def state_dict(self) -> dict[str, Any]:
        if not self._owners:
            return {}
        checkpoint = self._outline()
        usual = set(checkpoint)
        self._call("on_save_checkpoint", checkpoint)
        return {name: value for name, value in checkpoint.items() if name not in usual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call("on_load_checkpoint", self._outline() | state)
