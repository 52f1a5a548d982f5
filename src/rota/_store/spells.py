"""The few figures of attempts that a chart needs. Skipping the rest of each record makes a scan much faster."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import msgspec

from rota._model.records import Attempt, Credentials
from rota._model.resources import Resources
from rota._model.slots import Run
from rota._store.database import Row


class Spell(msgspec.Struct, gc=False):
    """These are fields of `Attempt`."""

    credentials: Credentials
    need: Resources
    started_at: float
    ended_at: float | None = None
    waited_s: float = 0
    suspended_s: float = 0
    suspended_at: float | None = None


def read(rows: Iterable[Row], attempt_of: Callable[[int, int], Attempt | None]) -> Iterator[Spell]:
    """From the job and the record of each attempt."""
    slot_of = lru_cache(1024)(attempt_of)
    whole, short = msgspec.json.Decoder(Spell).decode, msgspec.json.Decoder(Run).decode
    for job, record in rows:
        if not record.startswith(b"["):
            yield whole(record)
        elif slot := slot_of(job, (run := short(record)).slot):
            waited_s = slot.waited_s + max(run.started_at - slot.started_at, 0)
            yield Spell(slot.credentials, slot.need, run.started_at, run.started_at + run.ran_s, waited_s)
