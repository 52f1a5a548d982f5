"""The invariants hold under seeded faults, and the checks fail when a safeguard is taken away."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from rota._core import nodes
from rota._model.tenure import Tenure

from world import STEPS, World

SEEDS = int(os.environ.get("ROTA_TEST_SEEDS", 40))


@pytest.mark.timeout(8 * SEEDS)
def test_invariants_hold_and_all_work_ends():
    seen = Counter()
    for seed in range(SEEDS):
        try:
            seen += World(seed).run(STEPS).seen
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    causes = {"exited", "cannot_start", "cancelled", "requeued", "rebooted", "lease_ended", "node_lost"}
    causes |= {"spread", "slots", "reclaimed", "failed over"}
    assert (
        causes | {"preempted", "suspended", "part_ended", "limit", "reserved", "resource", "buffered", "spent"}
        <= seen.keys()
    )


def test_a_task_runs_again_when_its_silent_slot_is_requeued_by_force():
    assert World(361).run(STEPS).forced


def test_a_seed_reproduces_its_run_whatever_the_hashes():
    code = "import world; print([world.World(seed).run(world.STEPS).disk for seed in range(4)])"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [subprocess.check_output([sys.executable, "-c", code], env=variables | {"PYTHONHASHSEED": n}) for n in "12"]
    assert runs[0] == runs[1] and len(runs[0]) > 10_000


def run_seeds():
    for seed in range(60):
        World(seed).run(STEPS)


def test_reissuing_before_the_lease_ends_is_caught(monkeypatch):
    monkeypatch.setattr(nodes, "reissue_at", lambda state, attempt: attempt.lease_s and 0)
    with pytest.raises(AssertionError, match="twice at once"):
        run_seeds()


def test_answering_before_the_commit_is_caught(monkeypatch):
    crash = World.crash_server

    def crash_having_answered(world):
        for acknowledge in world.unacknowledged:
            acknowledge()
        crash(world)

    monkeypatch.setattr(World, "crash_server", crash_having_answered)
    with pytest.raises(AssertionError, match=r"acknowledged job was lost|cancelled task started"):
        run_seeds()


def test_an_agent_that_forgets_its_runners_is_caught(monkeypatch):
    kill = World.kill_agent

    def kill_and_forget(world, host):
        kill(world, host)
        host.slots.clear()

    monkeypatch.setattr(World, "kill_agent", kill_and_forget)
    with pytest.raises(AssertionError, match="an attempt ran twice"):
        run_seeds()


def test_a_deposed_leader_that_can_commit_is_caught(monkeypatch):
    monkeypatch.setattr(World, "may_commit", lambda world, term: True)
    with pytest.raises(AssertionError, match=r"overwritten|an ending changed"):
        run_seeds()


def test_a_deposed_leader_that_renews_leases_is_caught(monkeypatch):
    monkeypatch.setattr(Tenure, "holds", lambda tenure, now: True)
    with pytest.raises(AssertionError, match="work is stuck"):
        run_seeds()
    with pytest.raises(AssertionError, match="twice at once"):
        World(487).run(STEPS)  # Rarely, one node stays with it while another follows the new leader.
