"""What the fused optimizers and the wrapped ones have in common."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rumor._abi import Info
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry, grouped_entries
from rumor.torch._gradients import Gradients


class Optimizer(torch.optim.Optimizer):
    """An optimizer that can join a job. Outside one it works alone."""

    # Otherwise GradScaler would skip step() on an overflow, and peers would wait for that round.
    _step_supports_amp_scaling = True

    _engine: Engine | None = None
    # Within a job: takes the step in place of the engine alone.
    _step_in_job: Callable[[], None] | None = None

    def grad_norm(self) -> torch.Tensor:
        """The norm of the last step's gradients before `max_grad_norm` clipped them. Where replicas
        share gradients it is that of their mean. NaN until a step has measured it."""
        return torch.tensor(self._own_gradients.norm)

    def _set_max_grad_norm(self, limit: float) -> None:
        self._refuse_in_job("max_grad_norm")
        for options in (self.defaults, *self.param_groups):
            options["max_grad_norm"] = limit

    def _describe(self) -> dict[str, Any]:
        """The native optimizer's description."""
        raise NotImplementedError

    def _tune_engine(self, engine: Engine) -> None:
        """Pass on the hyperparameters."""
        raise NotImplementedError

    def _pass_gradients(self, engine: Engine) -> None:
        """Pass on this step's gradients and their scale."""
        raise NotImplementedError

    def _enter_job(self, step: Callable[[], None], info: Info) -> None:
        """`info` is kept up to date, and the job's method can change between steps."""
        self._step_in_job = step

    def _leave_job(self) -> None:
        self._step_in_job = None

    def _become_member(self, trained: Mapping[int, Entry]) -> None:
        """Of several in a job, whose engine has these entries, by their tensors' ids."""

    def _follow_state(self) -> None:
        """Take up what the script has done to `state`."""

    def _show_blank_state(self) -> None:
        """Give `state` and state_dict() the form that a step would, and take none."""
        raise NotImplementedError

    @functools.cached_property
    def _own_gradients(self) -> Gradients:
        return Gradients(self)

    def _clip_limits(self) -> list[float]:
        usual = self.defaults["max_grad_norm"]
        return [float(group.get("max_grad_norm", usual) or 0) for group in self.param_groups]

    def _add_gradient(self, entry: Entry) -> None:
        """This and the next two are the hooks of an engine that makes no update itself."""
        self._own_gradients.add(entry)
        self._need_engine().bind_gradients()

    def _measure_gradients(self, info: Info) -> float:
        return self._own_gradients.measure(info, self._clip_limits())

    def _update_weights(self, info: Info) -> None:
        if self._own_gradients.admit(info, self._clip_limits()):
            with scaled_rates(self, info.lr_scale), self._own_gradients.scaler_hidden():
                self._apply_gradients()

    def _apply_gradients(self) -> None:
        """Its own arithmetic, on `.grad` as it is."""
        raise NotImplementedError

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

    def _build_engine(self, entries: list[Entry]) -> Engine:
        self._engine = Engine(entries, self._describe())
        return self._engine

    def _need_engine(self) -> Engine:
        return self._engine or self._build_engine(grouped_entries(self.param_groups))

    def _refuse_in_job(self, what: str) -> None:
        if self._step_in_job:
            raise Error(f"{what} must come before joining", "precondition")

    def _step_alone(self) -> None:
        raise NotImplementedError

    def _take_step(self, step: Callable[[Engine], None]) -> None:
        engine = self._need_engine()
        try:
            engine.check_frozen()
            self._tune_engine(engine)
            self._pass_gradients(engine)
            step(engine)
        finally:
            engine.drop_gradients()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update, and within a job exchange with peers. A closure is evaluated once, first."""
        if _is_asked_for_blank_state():
            self._show_blank_state()
            return None
        self._opt_called = True
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        if self._step_in_job:
            self._step_in_job()
        else:
            self._step_alone()
        return loss

    # A scheduler asks for this mark and for `_opt_called`, or else puts its own `step` in front.
    vars(step)["_wrapped_by_lr_sched"] = True


def _is_asked_for_blank_state() -> bool:
    """get_optimizer_state_dict and its twin make an empty state by a step with zeros. Only the
    caller tells that from a real one, which a warm-up may take at a rate of 0."""
    module = sys.modules.get("torch.distributed.checkpoint.state_dict")
    asker = getattr(module, "_init_optim_state", None)
    frame = inspect.currentframe() if asker else None
    while asker and frame and frame.f_code is not asker.__code__:
        frame = frame.f_back
    return frame is not None


def tune_rates(optimizer: torch.optim.Optimizer, engine: Engine) -> None:
    """For an engine that makes no update. SlowMo needs to know the rate."""
    for index, group in enumerate(optimizer.param_groups):
        engine.tune(index, {"lr": float(group.get("lr") or 1)})


def foreign_step(optimizer: torch.optim.Optimizer) -> Callable[[], Any] | None:
    """What has been put in place of this one optimizer's `step`, other than by a scheduler."""
    step = vars(optimizer).get("step")
    is_schedulers = getattr(step, "__wrapped__", None) is type(optimizer).step and hasattr(
        step, "_wrapped_by_lr_sched"
    )
    return None if is_schedulers else step


@contextlib.contextmanager
def scaled_rates(optimizer: torch.optim.Optimizer, scale: float) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if scale != 1 and group.get("lr")]
    rates = [group["lr"] for group in groups]
    try:
        for group in groups:
            group["lr"] = group["lr"] * scale
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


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
