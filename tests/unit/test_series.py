import random

import pytest

from rota._model.records import Attempt, Credentials, Ending, Tries
from rota._model.resources import Resources
from rota._protocol.looking import SeriesQuery
from rota._server.series import add_up
from rota._server.tallies import Report
from rota._store import spells
from rota._store.codec import encode

NOW = 100_000


def some_attempt(chance, job):
    start = chance.uniform(0, NOW)
    need, who = Resources(chance.randint(1, 8), 0, chance.choice([0, 250, 2000])), Credentials(chance.choice("abc"))
    attempt = Attempt(job, 0, Tries(1), "n", need, (), None, None, start, {}, who, waited_s=chance.uniform(0, 99))
    if (end := start + chance.choice([0, 5, 5000, 50_000])) < NOW:
        attempt.ended_at, attempt.ending = end, Ending("exited", 0)
        attempt.suspended_s = (end - start) * chance.choice([0, 0.3])
    return attempt


@pytest.mark.parametrize("seed", range(5))
def test_each_step_agrees_with_the_usage_report_for_its_span(seed):
    chance = random.Random(seed)
    attempts = [some_attempt(chance, job) for job in range(100)]
    query, steps = SeriesQuery(since=30_000, step_s=9000), 8
    rows = add_up(spells.read([(each.job, encode(each)) for each in attempts], lambda *_: None), query, steps, NOW)
    assert [row.name for row in rows] != []
    for step in range(steps):
        since = query.since + step * query.step_s
        report = Report("user", since, min(since + query.step_s, NOW), NOW)
        for each in attempts:
            report.add(each)
        told = {row.name: row for row in report.finish([], []).rows}
        for row in rows:
            assert row.cpu_hours[step] == pytest.approx(told[row.name].cpu_hours)
            assert row.gpu_hours[step] == pytest.approx(told[row.name].gpu_hours)
            own = [each for each in attempts if each.credentials.user == row.name]
            waits = [each.waited_s for each in own if since <= each.started_at < since + query.step_s]
            assert (row.starts[step], row.waited_s[step]) == (len(waits), pytest.approx(sum(waits)))
