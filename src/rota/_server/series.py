"""Use and waits over time, by user or account."""

import math
from collections.abc import Iterable

from rota._core.state import State
from rota._model.errors import RotaError
from rota._model.limits import MAX_PAGE
from rota._protocol import looking
from rota._server.pool import Call
from rota._store.spells import Spell

_HOUR_S = 3600


async def usage_series(call: Call, query: looking.SeriesQuery) -> looking.Series:
    await call.ledger.durable()
    now, store = call.ledger.read().now, call.ledger.store
    steps = math.floor((now - query.since) / query.step_s) + 1
    if not 1 <= steps <= MAX_PAGE:
        raise RotaError(f"A series begins in the past, and has up to {MAX_PAGE:,} steps. Change since or step_s.")
    rows = await call.in_thread(lambda: add_up(store.spells(query.since), query, steps, now))
    _set_targets(call.ledger.read(), query, rows)
    return looking.Series([query.since + step * query.step_s for step in range(steps)], query.step_s, rows)


def add_up(spells: Iterable[Spell], query: looking.SeriesQuery, steps: int, now: float) -> list[looking.SeriesRow]:
    since, step_s, by_user = query.since, query.step_s, query.by == "user"
    rows: dict[str | None, looking.SeriesRow] = {}
    for spell in spells:
        start, end = spell.started_at, spell.suspended_at or spell.ended_at or now
        if start > now or end < since:
            continue
        name = spell.credentials.user if by_user else spell.credentials.account
        if (row := rows.get(name)) is None:
            row = rows[name] = looking.SeriesRow(name, None, [0] * steps, [0] * steps, [0] * steps, [0] * steps)
        # As in `rota usage`, suspended time is spread over the attempt's life.
        running = max(1 - spell.suspended_s / (end - start), 0) if end > start else 0
        cpus, gpus = spell.need.cpus * running / _HOUR_S, spell.need.gpus * running / _HOUR_S
        step = int((start - since) // step_s)
        if step >= 0:
            row.starts[step] += 1
            row.waited_s[step] += spell.waited_s
        else:
            step, start = 0, since
        while start < end and step < steps:
            until = min(since + (step + 1) * step_s, end)
            row.cpu_hours[step] += cpus * (until - start)
            row.gpu_hours[step] += gpus * (until - start)
            step, start = step + 1, until
    return sorted(rows.values(), key=lambda row: (-sum(row.cpu_hours), row.name or ""))


def _set_targets(state: State, query: looking.SeriesQuery, rows: list[looking.SeriesRow]) -> None:
    """The default order shares among those who use the pool. Another has only the targets that its file gives."""
    policy, rules = state.policy, state.scene.rules
    if query.by == "user" and policy.order == "learned":
        shares = [rules.share(row.name or "") for row in rows]
        for row, share in zip(rows, shares, strict=True):
            row.target = share / sum(shares)
        return
    tables = getattr(policy, query.by)
    for row in rows:
        if row.name is not None and (table := tables.get(row.name) or tables.get("default")) and table.target:
            row.target = table.target / 100
