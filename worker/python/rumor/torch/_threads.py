"""RUMOR_THREADS, which takes the place of a worker's share of the cores."""

import os

import torch


def _asked_for() -> int:
    """As the library reads it. 0 if it is not set."""
    text = os.environ.get("RUMOR_THREADS", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 6 else 0


def for_library() -> int:
    return _asked_for() or torch.get_num_threads()


def give_to_torch() -> None:
    """On import, so that a script's own call of set_num_threads comes later."""
    if (threads := _asked_for()) and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads)
