"""A worker's random generators, which no two workers may go on from alike."""

import functools
import hashlib
import json
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _of_torch(generator: torch.Generator) -> _Generator:
    return _Generator(
        lambda: bytes(generator.get_state().tolist()).hex(),
        lambda text: generator.set_state(
            torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
        ),
        generator.manual_seed,
    )


def _of_python(generator: Any) -> _Generator:
    return _Generator(
        generator.getstate,
        lambda state: generator.setstate((state[0], tuple(state[1]), state[2])),
        generator.seed,
    )


def _of_legacy_numpy(generator: Any) -> _Generator:
    return _Generator(
        lambda: generator.get_state(legacy=False),
        generator.set_state,
        lambda seed: generator.seed(divmod(seed, 2**32)),
    )


def _of_numpy(generator: Any) -> _Generator:
    bits = generator.bit_generator
    set_state = functools.partial(setattr, bits, "state")
    return _Generator(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))


def _adapt(value: Any) -> _Generator | None:
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Generator):
        return _of_torch(value)
    if isinstance(value, random.Random):
        return _of_python(value)
    if numpy and isinstance(value, numpy.random.RandomState):
        return _of_legacy_numpy(value)
    return _of_numpy(value) if numpy and isinstance(value, numpy.random.Generator) else None


def is_generator(value: Any) -> bool:
    return _adapt(value) is not None


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Generators:
    def __init__(self, state: Mapping[str, Any], device: torch.device, rank: int) -> None:
        self._rank = rank
        self._all = {"torch": _of_torch(torch.default_generator), "python": _of_python(random)}
        if device.type == "cuda":
            self._all["cuda"] = _of_torch(torch.cuda.default_generators[device.index])
        if numpy := sys.modules.get("numpy"):
            self._all["numpy"] = _of_legacy_numpy(numpy.random)
        for name, value in state.items():
            if generator := _adapt(value):
                # A state does not fit a generator on another kind of device.
                kind = value.device.type if isinstance(value, torch.Generator) else "host"
                self._all[f"state[{name}] on {kind}"] = generator
        self._waiting: str | None = None

    def save(self) -> str:
        if self._waiting:
            return self._waiting
        states = {name: generator.get_state() for name, generator in self._all.items()}
        saved = {"states": states, "rank": self._rank}
        return json.dumps(saved, default=lambda array: array.tolist())

    def restore(self, saved: str) -> None:
        self._waiting = saved

    def derive(self, saved: str, step: int) -> None:
        """From another rank's, which other workers may have been given too."""
        self._waiting = json.dumps({"states": {}, "seed": _digest(saved, self._rank, step)})

    def begin_step(self) -> None:
        """Only now, since what a script does between joining and its loop may seed them or draw."""
        if not self._waiting:
            return
        saved, self._waiting = self._waiting, None
        states = json.loads(saved)["states"]
        for name, generator in self._all.items():
            if name in states:
                generator.set_state(states[name])
            else:
                generator.seed(_digest(saved, name))
