"""Lightning's entry point for callbacks. Every Trainer loads it, so it imports little."""

from typing import Any

from rumor._worker import is_in_job


def make_callbacks() -> list[Any]:
    if not is_in_job():
        return []
    from rumor.lightning._refusals import RequireStrategy

    return [RequireStrategy()]
