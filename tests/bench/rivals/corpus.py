"""Real text: WordNet's definitions and examples, from Debian's dict-wn."""

import functools
import gzip
import random
from pathlib import Path

import torch
from torch import Tensor

_PATH = Path("/usr/share/dictd/wn.dict.dz")
_BLOCK = 4096
_TRAINING_BLOCKS = 2000
_HELD_OUT_BLOCKS = 200


@functools.cache
def blocks() -> tuple[list[bytes], list[bytes]]:
    """8 MB to train on and 0.8 MB held out. They are drawn at random, since the file is sorted."""
    if not _PATH.exists():
        raise SystemExit(f"{_PATH} is missing: run deploy/install-deps bench")
    # The indentation would be a fifth of the text, and is learned at once.
    text = b" ".join(gzip.decompress(_PATH.read_bytes()).split())
    starts = range(0, len(text) - _BLOCK, _BLOCK)
    drawn = random.Random(0).sample(starts, _TRAINING_BLOCKS + _HELD_OUT_BLOCKS)
    found = [text[start : start + _BLOCK] for start in drawn]
    return found[:_TRAINING_BLOCKS], found[_TRAINING_BLOCKS:]


@functools.cache
def characters(context: int) -> tuple[int, Tensor, Tensor]:
    """The alphabet's size, the samples at every offset, and 15 samples of each held-out block."""
    training, held_out = blocks()
    text = torch.frombuffer(bytearray(b"".join(training + held_out)), dtype=torch.uint8).long()
    is_used = text.bincount() > 0
    tokens = (is_used.cumsum(0) - 1)[text].view(-1, _BLOCK)
    return (
        int(is_used.sum()),
        tokens[: len(training)].flatten().unfold(0, context + 1, 1),
        tokens[len(training) :].unfold(1, context + 1, _BLOCK // 15).flatten(0, 1),
    )
