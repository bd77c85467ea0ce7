"""The settings that race, with a first guess at the steps that each needs.

The rivals' settings were chosen on a seed that is not measured.
"""

from typing import Any

from rivals.methods import PowerSGD, Rumor, sync_in_words
from rivals.peers import DiLoCo, why_missing
from rivals.race import Entrant
from rivals.tasks import Task
from rivals.training import ddps

AUTO = "Rumor with no sync"
FIXED = "Rumor"
DDP = "DDP"
BF16 = "DDP in bf16"
POWER_SGD = "PowerSGD"
DILOCO = "torchft's DiLoCo"

# By matrix rank, the guess.
_POWER_SGDS = {4: 1.5, 8: 1.15}
# By interval: the outer momentum, and the guess. Each does best at half of DDP's inner rate, and
# worse with the paper's outer step.
_DILOCOS = {8: (0.6, 1.35), 32: (0.7, 1.75), 128: (0.6, 2.3)}


class Field:
    def __init__(self, task: Task, quick: bool) -> None:
        self._task = task
        self._most = 1 if quick else None
        self._lacks_torchft = why_missing(DiLoCo.MODULE)
        if self._lacks_torchft:
            print(f"\n{DILOCO} {self._lacks_torchft}")

    def auto(self, length: float) -> Entrant:
        return Entrant(AUTO, AUTO, Rumor(), length)

    def fixed(self, length: float, **sync: Any) -> Entrant:
        return Entrant(FIXED, f"{FIXED}, {sync_in_words(sync)}", Rumor(**sync), length)

    def allreduce(self, wire: str) -> Entrant:
        return self.fixed(1, algorithm="allreduce", wire=wire)

    def stream(self, every: int, length: float) -> Entrant:
        return self.fixed(length, algorithm="stream", wire="int4", every=every)

    def gossip(self, length: float, **sync: Any) -> Entrant:
        return self.fixed(length, algorithm="gossip", staleness=8, **sync)

    def ddps(self) -> list[Entrant]:
        """Compression to bf16 is granted DDP's own steps."""
        return [
            Entrant(
                family, f"{family}, buckets of {1024 * ddp.bucket_mb:.0f} KiB", ddp, None, share
            )
            for family, share in ((DDP, 1), (BF16, 1 / 2))
            for ddp in ddps(self._task, bf16=family == BF16)[: self._most]
        ]

    def rivals(self, rank: int, every: int) -> list[Entrant]:
        """With PowerSGD's matrix rank and DiLoCo's interval."""
        name, length = f"{POWER_SGD}, rank {rank}", _POWER_SGDS[rank]
        found = [*self.ddps(), Entrant(POWER_SGD, name, PowerSGD(rank), length, (rank + 1) / 50)]
        if not self._lacks_torchft:
            momentum, length = _DILOCOS[every]
            method = DiLoCo(every, outer_lr=1, outer_momentum=momentum, rate_share=0.5)
            found.append(Entrant(DILOCO, f"{DILOCO}, every {every}", method, length, 1 / every))
        return found
