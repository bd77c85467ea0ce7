"""The fused optimizers. They take torch.optim's arguments, and read and write its state_dict."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from rumor import _abi
from rumor.errors import Error
from rumor.torch import _memory
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry, grouped_entries
from rumor.torch._live_state import LiveState
from rumor.torch.optimizer import Optimizer

# Hints for torch.optim's own kernels.
HINTS = {"foreach", "fused", "capturable"}
# A group's options that can change between steps, with their native names.
_TUNABLE = {
    "lr": "lr",
    "eps": "eps",
    "weight_decay": "weightDecay",
    "momentum": "momentum",
    "dampening": "dampening",
    "alpha": "alpha",
    "rho": "rho",
    "lr_decay": "lrDecay",
    "norm_cap": "normCap",
    "max_grad_norm": "clipNorm",
}
# Those that shape the kernel, and so are the same for all groups and steps.
_FIXED = ["nesterov", "centered", "amsgrad", "maximize", "bias_correction"]
_FIXED += ["initial_accumulator_value", "decoupled_weight_decay"]


def _tunables(group: dict[str, Any], known: dict[str, Any]) -> dict[str, float]:
    values = {name: float(group[key] or 0) for key, name in _TUNABLE.items() if key in known}
    if "betas" in known:
        values["beta1"], values["beta2"] = map(float, group["betas"])
    return values


class Fused(Optimizer):
    """Besides torch.optim's arguments, each kind takes these by keyword.

    max_grad_norm: clip the norm of all gradients together, as clip_grad_norm_ does, and skip a step
        in which it is not finite.
    state_dtype: the type of the moments.
    """

    kind: ClassVar[str]
    _live: LiveState | None = None
    # Among several in a job. Its engine is then its own, and the job's makes no update.
    _is_member = False

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype = torch.float32,
        **hints: Any,
    ) -> None:
        if unknown := hints.keys() - HINTS:
            raise TypeError(f"{type(self).__name__} got an unexpected argument {min(unknown)!r}")
        names = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
        self._state_type = names.get(state_dtype, str(state_dtype))
        super().__init__(params, defaults | {"maximize": maximize, "max_grad_norm": max_grad_norm})
        # Bad options are refused now, although the real engine waits for the first step.
        Engine([Entry("probe", torch.zeros(1))], self._describe(has_values=True))

    def _describe(self, has_values: bool = False) -> dict[str, Any]:
        """Workers must give one description, and a scheduler may have moved a newcomer's values.
        So it only says which are in use, and each step brings them."""
        first = self.param_groups[0]
        description: dict[str, Any] = {"kind": self.kind, "stateType": self._state_type}
        for key in filter(self.defaults.__contains__, _FIXED):
            if any(group[key] != first[key] for group in self.param_groups):
                raise Error(f"'{key}' must be the same in all parameter groups; or use wrap()")
            description[key] = first[key]
        if description.pop("decoupled_weight_decay", False):
            description["decay"] = "decoupled"
        tunables = [_tunables(group, self.defaults) for group in self.param_groups]
        # A stage that is 0 in every group is left out, unless keeping it costs no memory or pass.
        used = {name for values in tunables for name, value in values.items() if value}
        used |= {"lr", "weightDecay"}
        description |= tunables[0] if has_values else {n: 0.5 * (n in used) for n in tunables[0]}
        if "betas" in self.defaults:
            description["betas"] = [description.pop("beta1"), description.pop("beta2")]
        return description | {"variable": sorted(used)}

    def _tune_engine(self, engine: Engine) -> None:
        for index, group in enumerate(self.param_groups):
            try:
                engine.tune(index, _tunables(group, self.defaults))
            except Error as refusal:
                problem, is_left_out, _ = str(refusal).partition("; list it under")
                if not is_left_out:
                    raise
                remedy = "start it above 0, or pass torch.optim's optimizer to rt.wrap"
                raise Error(f"{problem}; {remedy}", "precondition") from None

    def _pass_gradients(self, engine: Engine) -> None:
        self._follow_state()
        engine.bind_gradients()
        engine.set_scaler(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))

    def _step_alone(self) -> None:
        self._need_engine().bind_weights()
        self._take_step(Engine.step_alone)

    def _apply_gradients(self) -> None:
        """They are clipped already, by the norm over all shards."""
        self._need_engine().bind_weights()
        self._take_step(lambda own: own.call_on_device("optimizer_step", own.handle, own.stream))

    def grad_norm(self) -> torch.Tensor:
        if self._is_member:
            return super().grad_norm()
        if not (engine := self._engine):
            return torch.tensor(math.nan)
        address = _abi.function("optimizer_gradient_norm")(engine.handle)
        return _memory.view(address, 1, torch.float32, engine.device, engine)[0].clone()

    def _set_max_grad_norm(self, limit: float) -> None:
        super()._set_max_grad_norm(limit)
        self._retire_engine()

    @property
    def state(self) -> Any:
        """Between engines it waits here, as torch.optim keeps it."""
        if (state := vars(self).get("state")) is None:
            # Lightning's wrapper derives from this class, and then asks the optimizer within it.
            raise AttributeError("state")
        if self._live:
            self._live.show_updated(state)
        return state

    @state.setter
    def state(self, state: Any) -> None:
        if self._live:
            self._live.show_updated(vars(self)["state"])
        vars(self)["state"] = state

    def _follow_state(self) -> None:
        if self._live:
            self._live.take_edits(vars(self)["state"])

    def _show_blank_state(self) -> None:
        self._need_engine()
        assert self._live
        self._follow_state()
        self._live.show_all(vars(self)["state"])

    def _read_state(self) -> Any:
        state = vars(self)["state"]
        return defaultdict(dict, self._live.read(state) if self._live else state)

    def _retire_engine(self) -> None:
        state = self._read_state()
        self._engine = self._live = None
        self.state = state

    def _build_engine(self, entries: list[Entry]) -> Engine:
        self._retire_engine()
        engine = super()._build_engine(entries)
        for index, tensor in enumerate(engine.updated):
            if state := self.state.pop(tensor, None):
                engine.write_state(index, state)
        self._live = LiveState(engine)
        return engine

    def _become_member(self, trained: Mapping[int, Entry]) -> None:
        groups = {id(own.tensor): own.group for own in grouped_entries(self.param_groups)}
        entries = [
            dataclasses.replace(trained[key], group=group)
            for key, group in groups.items()
            if key in trained
        ]
        if self.kind == "lamb" and any(entry.rows for entry in entries):
            raise Error("Lamb needs the norms of whole tensors; under FSDP join with it alone")
        self._build_engine(entries)
        self._is_member = True

    def _leave_job(self) -> None:
        super()._leave_job()
        self._is_member = False

    def _extra_state(self) -> dict[str, Any]:
        if not self._is_member:
            return super()._extra_state()
        assert self._engine
        assert self._live
        self._follow_state()
        return self._state_dict_of(dict(zip(self._engine.updated, self._live.slots, strict=True)))

    def _load_extra_state(self, extra: dict[str, Any]) -> None:
        if "state" in extra:
            self.load_state_dict(extra)
        else:
            super()._load_extra_state(extra)

    def _slots_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """In the engine's own memory. A frozen parameter has none."""
        assert self._live
        return self._live.slots_by_id.get(id(parameter), {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_in_job("add_param_group")
        self._retire_engine()
        super().add_param_group(param_group)

    def _state_dict_of(self, state: Any) -> dict[str, Any]:
        own, live = vars(self)["state"], self._live
        vars(self).update(state=state, _live=None)
        try:
            return super().state_dict()
        finally:
            vars(self).update(state=own, _live=live)

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict_of(self._read_state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch.optim would round moments and masters to their weights' type. So they pass it by,
        between the script's own hooks."""
        given: dict[str, Any] = {}

        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            given.update(saved)
            return saved | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self._load(given), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _load(self, saved: dict[str, Any]) -> None:
        for group in self.param_groups:
            group |= self.defaults | group
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        states = {p: saved["state"].get(key, {}) for key, p in zip(keys, parameters, strict=True)}
        if self._step_in_job and self._engine and self._live:
            for index, tensor in enumerate(self._engine.updated):
                self._live.write(vars(self)["state"], index, states.get(tensor, {}))
            return
        self._engine = self._live = None
        for parameter, state in states.items():
            copies = {k: torch.as_tensor(v).clone() for k, v in state.items() if v is not None}
            if copies:
                self.state[parameter] = copies

    def __getstate__(self) -> dict[str, Any]:
        state = {"defaults": self.defaults, "param_groups": self.param_groups}
        return state | {"state": self._read_state(), "_state_type": self._state_type}


class SGD(Fused):
    kind = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, **options)


class Adam(Fused):
    kind = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults, **options)


class AdamW(Adam):
    kind = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class Lamb(Fused):
    """AdamW, with each tensor's step scaled by min(|weight|, norm_cap) / |step|."""

    kind = "lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        norm_cap: float = 10,
        bias_correction: bool = True,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "norm_cap": norm_cap,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults, **options)


class Adamax(Fused):
    kind = "adamax"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        bias_correction: bool = True,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults, **options)


class Adagrad(Fused):
    kind = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(params, defaults, **options)


class RMSprop(Fused):
    kind = "rmsprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
        }
        super().__init__(params, defaults, **options)


class Adadelta(Fused):
    kind = "adadelta"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)
