"""When each record of a workload ran. Arrays have one row for each record; times are seconds since 1970."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
STRETCH = np.dtype([("row", np.int32), ("node", np.int32), ("start", np.float64), ("end", np.float64)])
"""An unbroken time for which a record ran on a node. One that was preempted has several."""


@dataclass
class Schedule:
    waits: Floats
    """All the time from arrival to end in which it was not running."""
    ended_at: Floats
    """NaN if it was refused, or never finished."""
    stretches: NDArray[np.void]
    refused: Counter[str] = field(default_factory=Counter)
    preemptions: int = 0
    outside_slowdown: float | None = None
    """What load outside the queue would have got done with no jobs, over what it did. None if there was none."""

    @property
    def finished(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.ended_at)
