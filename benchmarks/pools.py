"""What the benchmarks share: a fresh pool, and timing."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from rota._home import locks
from rota._home.home import Home

ROTA = str(Path(sys.executable).with_name("rota"))
SLOTS = 2  # As many as the peers get.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.


def call(*command, **options):
    options = ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def seconds(action, *arguments, **options):
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def medians(runs, *actions):
    """Of each action's time, taken in turns so that a burst of noise hits all alike."""
    times = [[seconds(action) for action in actions] for _ in range(runs)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def rate(count, action):
    return count / seconds(action, count)


def row(name, figure, unit, remark=""):
    print(f"{name:36}{figure:10,.{0 if figure > 100 else 1}f} {unit:4}{remark}", flush=True)


@contextmanager
def fresh_home():
    """On a real disk, so that each commit pays for its sync."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        os.environ["ROTA_HOME"] = folder
        try:
            yield Home(folder)
        finally:
            call(ROTA, "down", "--kill", env=os.environ | {"ROTA_HOME": folder})


@contextmanager
def fresh_pool():
    with fresh_home() as home:
        call(ROTA, "up", "--cpus", SLOTS)
        yield home


def server_of(home):
    return psutil.Process(locks.holder(home, "server"))
