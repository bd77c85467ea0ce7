"""What the fused optimizers and the wrapped ones have in common."""

from collections.abc import Callable
from typing import Any

import torch

from rumor._abi import Info
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry, grouped_entries


class Optimizer(torch.optim.Optimizer):
    """An optimizer that can join a job. Outside one it works alone."""

    # Otherwise GradScaler would skip step() on an overflow, and peers would wait for that round.
    _step_supports_amp_scaling = True

    _engine: Engine | None = None
    # Within a job: takes the step in place of the engine alone.
    _step_in_job: Callable[[], None] | None = None

    def _describe(self) -> dict[str, Any]:
        """The native optimizer's description."""
        raise NotImplementedError

    def _tune(self, engine: Engine) -> None:
        """Pass on the hyperparameters."""
        raise NotImplementedError

    def _prepare(self, engine: Engine) -> None:
        """Pass on this step's gradients and their scale."""
        raise NotImplementedError

    def _enter_job(self, step: Callable[[], None], info: Info) -> None:
        """`info` is kept up to date, and the job's method can change between steps."""
        self._step_in_job = step

    def _leave_job(self) -> None:
        self._step_in_job = None

    def _doubt_mixing(self) -> str:
        """Why a job that chooses its own method must not mix these weights, if so."""
        return ""

    def _check_mixable(self) -> None:
        """Raise if the steps so far show that it would undo a mix."""

    def _extra_state(self) -> dict[str, Any]:
        """What a heal must carry besides the engine's own state."""
        return {"param_groups": group_options(self)}

    def _load_extra_state(self, extra: dict[str, Any]) -> None:
        set_group_options(self, extra["param_groups"])

    def _build(self, entries: list[Entry]) -> Engine:
        self._engine = Engine(entries, self._describe())
        return self._engine

    def _need_engine(self) -> Engine:
        return self._engine or self._build(grouped_entries(self.param_groups))

    def _refuse_in_job(self, what: str) -> None:
        if self._step_in_job:
            raise Error(f"{what} must come before joining", "precondition")

    def _step_alone(self, engine: Engine) -> None:
        engine.call_on_device("optimizer_step", engine.handle, engine.stream)

    def _take_step(self, step: Callable[[Engine], None]) -> None:
        engine = self._need_engine()
        try:
            engine.check_frozen()
            self._tune(engine)
            self._prepare(engine)
            step(engine)
        finally:
            engine.drop_gradients()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update, and within a job exchange with peers. A closure is evaluated once, first."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        if self._step_in_job:
            self._step_in_job()
        else:
            self._need_engine().bind_weights()
            self._take_step(self._step_alone)
        return loss


def group_options(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def set_group_options(optimizer: torch.optim.Optimizer, options: list[dict[str, Any]]) -> None:
    if len(options) != len(optimizer.param_groups):
        raise Error(
            f"the job's optimizer has {len(options)} parameter groups, and this one has "
            f"{len(optimizer.param_groups)}"
        )
    for group, values in zip(optimizer.param_groups, options, strict=True):
        for key, value in values.items():
            # Compiled and captured steps read a rate that is a tensor where it is.
            if key == "lr" and isinstance(group.get(key), torch.Tensor):
                group[key].fill_(float(value))
            else:
                group[key] = value


def load_exactly(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """load_state_dict, but for its rounding of every state to the type of its parameter."""
    optimizer.load_state_dict(saved)
    if "param_groups" not in saved or "state" not in saved:
        return
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for key, parameter in zip(keys, parameters, strict=False):
        state = optimizer.state.get(parameter, {})
        for name, value in saved["state"].get(key, {}).items():
            loaded = state.get(name)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                state[name] = value.to(loaded.device)
