"""rota as the kit of peers asks for it. `peers.py` puts this file into a copy of that kit."""

import os
import sys
from importlib import metadata
from pathlib import Path

from adapters import nothing
from harness import TRUE, Peer, run, wait_until

BIN = Path(sys.prefix).parent / "bare/bin"
"""The kit's environment for start-up times."""


def rota(*words):
    return run(BIN / "rota", *map(str, words))


class Rota(Peer):
    """Its defaults, with the TLS port open."""

    roles = {"server": r"rota\S* server", "worker": r"rota\S* agent"}
    array_tasks = call_tasks = 10_000
    queue_jobs = 1_000

    def version(self):
        return metadata.version("rota")

    def start(self, slots):
        os.environ["ROTA_HOME"] = str(Path("home").resolve())
        os.environ.pop("PYTHONPATH")
        rota("up", "--listen", "127.0.0.1:0", "--cpus", slots or 1)
        if not slots:
            rota("submit", "--", "sleep", "1d")
            wait_until(lambda: " running " in rota("queue"))

    def stop(self):
        rota("down", "--kill")

    def run_array(self, tasks):
        rota("wait", self.submit_array(tasks))

    def run_one(self):
        rota("run", "--", TRUE)

    def submit_one(self):
        rota("submit", "--", TRUE)

    def submit_array(self, tasks):
        return rota("submit", "--array", f"1-{tasks}", "--", TRUE).strip()

    def list_queue(self):
        return rota("queue").count(" waiting ")


class RotaAsSlurm(Rota):
    def start(self, slots):
        super().start(slots)
        rota("slurm", "link", "linked")

    def run_one(self):
        run("linked/srun", "--quiet", TRUE)

    def submit_one(self):
        run("linked/sbatch", "--output=/dev/null", f"--wrap={TRUE}")

    def list_queue(self):
        return run("linked/squeue").count(" PD ")


class RotaCalls(Rota):
    via = "api"

    def start(self, slots):
        from rota import Executor

        super().start(slots)
        self.executor = Executor()

    def stop(self):
        self.executor.shutdown()
        super().stop()

    def run_calls(self, tasks):
        for future in [self.executor.submit(nothing, number) for number in range(tasks)]:
            future.result()

    def run_one(self):
        from adapters import true

        self.executor.submit(true, 0).result()


OURS = {"rota": Rota, "rota-as-slurm": RotaAsSlurm, "rota-calls": RotaCalls}
