"""Python state as bytes that can be loaded without running code."""

import collections
import io
import mmap
import numbers
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from rumor.errors import Error

_MAPPINGS = (dict, collections.OrderedDict)
_SEQUENCES = (list, tuple)
_ALWAYS_LOADED = (torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None))


def plain(value: Any) -> Any:
    """NumPy's numbers, which schedules often return, would be refused on loading."""
    if type(value) in (dict, collections.defaultdict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def pack(state: Any) -> memoryview:
    packed = io.BytesIO()
    torch.save(plain(state), packed)
    return packed.getbuffer()


def pack_on_disk(state: Any) -> memoryview:
    """For when memory may have no room for a second copy of a wrapped optimizer's state."""
    try:
        with tempfile.TemporaryFile() as file:
            torch.save(plain(state), file)
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0))
    except (OSError, RuntimeError):
        return pack(state)


def _load(packed: bytes | memoryview) -> Any:
    # These bytes come from peers and files, so they may not run code.
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)


def unpack(packed: bytes) -> Any:
    try:
        return _load(packed)
    except pickle.UnpicklingError as refusal:
        raise Error(
            "the job's state holds an object whose class this script has not allowed; pass the "
            f"class to torch.serialization.add_safe_globals before joining: {refusal}"
        ) from refusal


def _unusual_values(value: Any) -> Iterator[Any]:
    if type(value) in _MAPPINGS:
        value = [*value, *value.values()]
    if type(value) in _SEQUENCES:
        for item in value:
            yield from _unusual_values(item)
    elif type(value) not in _ALWAYS_LOADED:
        yield value


def check_loadable(state: Any, what: str) -> None:
    """Tries one value of each unusual type, and so copies no optimizer's moments."""
    for kind, value in {type(value): value for value in _unusual_values(plain(state))}.items():
        try:
            _load(pack(value))
        except (pickle.PickleError, TypeError, AttributeError) as refusal:
            raise Error(
                f"{what} holds a {kind.__name__}, which no heal or checkpoint could load; keep "
                "only tensors, numbers, text and containers of them there, or before joining call "
                f"torch.serialization.add_safe_globals([{kind.__name__}])"
            ) from refusal
