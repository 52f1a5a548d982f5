"""The real core and the real agent machine, over a fake clock, network, disk and runners.

A seed chooses the work, the faults and their rates. The invariants are checked after every step, against
what is really running and not only against what the server believes.
"""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec
from fake_gangs import Member
from msgspec.structs import replace

from rota._agent.machine import Discard, Evict, Machine, Renew
from rota._core import control, governing, load, nodes, passes, reservations, results, submit, timers
from rota._core.explain import Outlook
from rota._core.state import State
from rota._model.errors import RotaError
from rota._model.gangs import Gang
from rota._model.leases import lease_length_s
from rota._model.lessons import Lesson
from rota._model.load import GpuLoad, JobLoad, Outsider, Rates, Snapshot
from rota._model.placement import Wishes
from rota._model.records import Attempt, Dependency, Ending, Job, JobSpec, Node, Offer, Size
from rota._model.reservations import Access, Booking, Reservation
from rota._model.resources import Resources
from rota._model.tasks import TaskSet, parse_array
from rota._model.tenure import Tenure
from rota._protocol import wire
from rota._rules.reading import parse_policy
from rota._server import reasons
from rota._store.codec import decode, encode

from fake_series import Series

STEPS = 400
LEASE_S, GRACE_S = 40.0, 3.0
TOP_LINES = [
    ['order = "arrival"', 'order = "weights"', "", ""],
    [f'backfill = "{mode}"' for mode in ("first_fit", "first_fit", "best_fit", "greedy", "preempt", "none")],
    ["", "promise_depth = 3", 'promise_policy = "keep"', 'promise_policy = "never"', 'promise_after_wait = "20s"'],
    [f'preempt_by = "{way}"' for way in ("requeue", "suspend", "checkpoint")],
    ["", 'overrun = "30s"', 'accrue = "while_runnable"', 'defer_time = "5s"\ndefer_count = 2'],
]
TABLES = [
    "[user.default]\nmax_jobs = [2, 3]\nmax_queued = 2",
    "[cluster]\nmax_gpus = 2\nmax_cpus = [3, 9]",
    '[fair_share]\nmetric = "used_cpu"\nwindow = "1m"',
    '[node.a]\naccess = "one_job"\n[node.b]\nmax_jobs = 2\n[node.c]\naccess = "one_user"',
    '[queue.default]\nstrategy = "pack"',
    '[moves]\nafter = "1s"\nrest = "5s"\ngain_percent = 5',
]
ALWAYS = "[resources]\nlicence = 2\n[qos.high]\npreemptor = true\n[qos.low]\npreemptible = true"


def random_policy(rng):
    if rng.random() < 0.2:
        return parse_policy("[resources]\nlicence = 2\n[qos.high]\n[qos.low]")
    tables = [table for table in TABLES if rng.random() < 0.3]
    return parse_policy("\n".join([*map(rng.choice, TOP_LINES), *tables, ALWAYS]))


@dataclass
class Process:
    start: wire.Start
    began: float
    ends_at: float
    ending: Ending
    renewed_at: float | None
    stopped: bool = False
    left_s: float | None = None
    """Set while it is suspended."""
    series: Series | None = None
    """Of a slot. `ends_at` and `ending` are then its running task's."""
    member: Member | None = None


@dataclass
class Connection:
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    dropped: bool = False
    term: int = 0


@dataclass
class Deposed:
    """A leader that has lost the store, and does not know it yet."""

    state: State
    term: int
    tenure: Tenure


@dataclass
class Host:
    name: str
    offer: Offer
    boots: int = 0
    agent: Machine | None = None
    connection: Connection | None = None
    cut: str = ""
    """The ways in which nothing passes: up, down or both."""
    cut_from_peers: bool = False
    renewed_at: float | None = None
    running: dict = field(default_factory=dict)
    slots: dict = field(default_factory=dict)
    series: dict = field(default_factory=dict)


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.now = 1000.0
        self.disk = {"next": 1, "jobs": {}, "attempts": {}, "nodes": {}, "reservations": {}, "lessons": {}}
        self.policy = random_policy(rng)
        self.state = State(self.now, LEASE_S, self.policy)
        self.links, self.unacknowledged = {}, []
        self.term, self.deposed = 0, None
        self.hosts = []
        for name in "abc"[: rng.randint(1, 3)]:
            gpus = tuple(f"{name}{index}" for index in range(rng.randint(0, 2)))
            self.hosts.append(Host(name, Offer(rng.randint(1, 6), 100, gpus, guests=True)))
            nodes.on_join(self.state, name, "ann")
        self.started, self.accepted, self.cancelled, self.forced = {}, set(), {}, set()
        self.seen = Counter()
        self.commit()

    # The server.

    def commit(self, crash_before_sending=False):
        if self.state is None:
            return
        passes.on_pass(self.state)
        facts, commands = self.state.take()
        self.store(facts)
        if crash_before_sending:
            self.crash_server()
            return
        for name, batch in commands.items():
            self.links[name].down += batch
        for acknowledge in self.unacknowledged:
            acknowledge()
        self.unacknowledged = []
        self.check_replay()
        if self.random.random() < 0.05:
            self.check_explanations()

    def check_explanations(self):
        """Every waiting job has a reason, and asking for it changes nothing."""
        state, outlook = self.state, Outlook(self.state)
        for job in state.jobs.values():
            if job.waiting:
                self.seen[reasons.waiting_reason(state, outlook, job, False)[0]] += 1
                assert (outlook.estimate(job).at or math.inf) >= self.now
        assert not state.facts and not state.commands

    def store(self, facts):
        disk = self.disk
        for key, attempt in sorted((facts.attempts | self.runs_of(facts)).items()):
            if key in disk["attempts"]:
                assert decode(disk["attempts"][key], Attempt).ending is None, "an ending changed"
            elif key[1] >= 0:
                assert key[2] == 1 or (*key[:2], key[2] - 1) in disk["attempts"], "attempt numbers skip or repeat"
                was_buffered = attempt.ending is not None
                assert was_buffered or key[1] not in self.cancelled.get(key[0], ()), "a cancelled task started"
            disk["attempts"][key] = encode(attempt)
        for job in facts.jobs.values():
            if job.spec.name == "late" and job.id in disk["jobs"]:
                assert decode(disk["jobs"][job.id], Job).spec.name == "late", "an acknowledged job was overwritten"
        disk["jobs"] |= {job.id: encode(job) for job in facts.jobs.values()}
        disk["nodes"] |= {name: encode(node) for name, node in facts.nodes.items()}
        disk["lessons"] |= {key: encode(lesson) for key, lesson in facts.lessons.items()}
        disk["reservations"] |= {name: encode(each) for name, each in facts.reservations.items()}
        disk["next"] = facts.next_job_id or disk["next"]

    def runs_of(self, facts):
        """The attempts of the tasks that have succeeded in slots."""
        self.seen["buffered"] += len(facts.runs)
        return {key: facts.attempts[key[0], run.slot, 1].of_run(key, run) for key, run in facts.runs.items()}

    def load(self):
        state, disk = State(self.now, LEASE_S, self.policy), self.disk
        jobs = [decode(each, Job) for each in disk["jobs"].values() if b'"ended_at":null' in each]
        live = [decode(each, Attempt) for each in disk["attempts"].values() if b'"ended_at":null' in each]
        booked = [decode(each, Reservation) for each in disk["reservations"].values() if each != b"null"]
        lessons = {key: msgspec.json.decode(each, type=Lesson) for key, each in disk["lessons"].items()}
        state.restore(
            disk["next"], [decode(each, Node) for each in disk["nodes"].values()], jobs, live, booked, lessons
        )
        return state

    def crash_server(self):
        self.state, self.links, self.unacknowledged = None, {}, []
        for host in self.hosts:
            self.hang_up(host)

    def fail_over(self):
        """The old leader keeps its connections."""
        self.deposed, self.term = Deposed(self.state, self.term, Tenure(self.now)), self.term + 1
        self.state, self.links, self.unacknowledged = None, {}, []
        self.start_server()
        self.seen["failed over"] += 1

    def may_commit(self, term):
        return term == self.term

    def wake_deposed(self):
        if old := self.deposed:
            old.state.now = self.now
            submit.on_submit(old.state, "ann", [submit.Submission(JobSpec("late"), False, True)], {})
            if self.may_commit(old.term):
                self.store(old.state.take()[0])
            self.deposed = None

    def deliver_to_deposed(self, host, link):
        if self.deposed and self.deposed.term == link.term and self.deposed.tenure.holds(self.now):
            link.down += [wire.Pong(each.sent_at) for each in link.up if isinstance(each, wire.Ping)]
            link.up.clear()
        elif self.random.random() < 0.3:
            self.hang_up(host)

    def stop_server(self):
        if self.state:
            nodes.on_shutdown(self.state)
            self.commit()
            for host in self.hosts:
                self.deliver_down(host)
            self.crash_server()

    def start_server(self):
        if self.state is None:
            self.state = self.load()
            nodes.on_takeover(self.state) if self.term else None

    def job(self, job_id):
        state = self.state
        return state.jobs.get(job_id) or state.facts.jobs.get(job_id) or decode(self.disk["jobs"][job_id], Job)

    def last_attempts(self, job):
        known = {key: decode(each, Attempt) for key, each in self.disk["attempts"].items() if key[0] == job.id}
        fresh = self.state.facts.attempts | self.runs_of(self.state.facts)
        known |= {key: each for key, each in fresh.items() if key[0] == job.id}
        unsettled = control.unsettled_tasks(self.state, job)
        return {key[1]: known[key] for key in sorted(known) if key[1] >= 0 and key[1] not in unsettled}

    def past(self, after):
        past = {}
        for each in after:
            job = self.job(each.job)
            if each.task is None:
                outcome = job.outcome
            elif each.task in job.dropped:
                outcome = "cancelled"
            else:
                outcome = getattr(self.last_attempts(job).get(each.task), "outcome", None)
            if outcome:
                past[each.job, each.task] = outcome
        return past

    # People.

    def submit(self):
        rng, state = self.random, self.state
        offer = rng.choice(self.hosts).offer
        arrays = ["1-5", "0-12:3%2", "2,5,6", "1-20"]
        array, limit = parse_array(rng.choice(arrays)) if rng.random() < 0.4 else (None, None)
        after = []
        while state.next_job_id > 1 and rng.random() < 0.3:
            parent = self.job(rng.randrange(1, state.next_job_id))
            task = rng.choice([None, *(parent.spec.array or ())])
            after.append(Dependency(parent.id, task, rng.choice(["ok", "ok", "any", "failed"])))
        spec = JobSpec(
            "job",
            cpus=rng.randint(1, offer.cpus),
            memory_bytes=rng.choice([None, 30, 60]),
            gpus=rng.choice([*range(len(offer.gpus) + 1), *[0.4, 0.5] * bool(offer.gpus)]),
            time_s=rng.choice([None, 200.0]),
            grace_s=GRACE_S,
            array=array,
            max_running=limit,
            after=tuple(after),
            retries=rng.choice([0, 0, 2]),
            rerun=rng.random() < 0.85,
            qos=rng.choice(["default", "high", "low", "low"]),
            counted=rng.choice([(), (), (("licence", 1),)]),
            begin_at=rng.choice([None] * 5 + [self.now + 30]),
            deadline_at=rng.choice([None] * 9 + [self.now + 260]),
        )
        if array is None and rng.random() < 0.1:
            spec = replace(spec, cpus=1, time_s=400.0, sizes=(Size(1, 400.0), Size(offer.cpus + 1, 200.0)))
        elif array is None and len(self.hosts) > 1 and rng.random() < 0.15:
            spec = replace(
                spec, cpus=1, gpus=0, memory_bytes=None, array=TaskSet(1, [(0, 1)]), parts=(Resources(1, 0, 0),) * 2
            )
        elif (array is None or len(array) < 6) and rng.random() < 0.25:
            gang = self.some_gang()
            spec = replace(spec, cpus=1, gpus=0, gang=gang, wishes=Wishes(exclusive=gang.ranks == 2 > gang.min_nodes))
        leaders, anchor = [job for job in state.jobs.values() if job.spec.array is None and not job.spec.gang], None
        if leaders and not (spec.parts or spec.gang) and rng.random() < 0.15:
            leader = rng.choice(leaders)
            spec = replace(spec, cpus=1, gpus=0, sizes=(), colocate_with=leader.id)
            anchor = next((each.node for each in state.attempts_of(leader).values()), None)
        elif spec.rerun and not (spec.parts or spec.gang):
            spec = replace(spec, movable=rng.random() < 0.3, command=rng.choice(["", "x"]))
        if spec.rerun and array is None and not (spec.parts or spec.retries) and rng.random() < 0.05:
            spec = replace(spec, continuous=True)
        submission = submit.Submission(spec, rng.random() < 0.1, True, anchor)
        (job,) = submit.on_submit(state, rng.choice(["ann", "bo"]), [submission], self.past(after))
        self.unacknowledged.append(lambda: self.accepted.add(job.id))

    def some_gang(self):
        """One that fits the empty pool, and every policy's limits."""
        rng = self.random
        hosts = rng.sample(self.hosts, rng.randint(1, len(self.hosts)))
        slots = tuple((host.name, rng.randint(1, min(host.offer.cpus, 3))) for host in hosts)
        ranks, count = sum(each for _, each in slots), len(hosts)
        return rng.choice(
            [
                Gang(ranks),
                Gang(ranks + 4, oversubscribe=True),
                Gang(ranks, count, count, even=True),
                Gang(ranks, count, count, slots=slots),
                Gang(ranks, include=(hosts[0].name,)),
            ]
        )

    def reserve(self):
        rng, start = self.random, self.now + self.random.choice([0, 50])
        terms = Booking(
            count=1,
            each=rng.choice([None, Resources(1, 0, 0)]),
            access=(Access("user", "bo"),),
            floating=rng.random() < 0.5,
            owner_preempts=True,
        )
        reservations.on_reserve(self.state, Reservation(f"r{self.now}", "bo", start, start + 100, terms, {}))

    def change_policy(self):
        self.policy = random_policy(self.random)
        governing.on_policy(self.state, self.policy)

    def act_on_a_job(self):
        rng, state = self.random, self.state
        if state.next_job_id == 1:
            return
        job = self.job(rng.randrange(max(1, state.next_job_id - 6), state.next_job_id))
        every = list(job.spec.array or [0])
        wanted = TaskSet(1, [(task := rng.choice(every), task)]) if job.spec.array and rng.random() < 0.5 else None
        tasks, force = set(wanted or every), rng.random() < 0.2
        action = rng.choice(["cancel", "hold", "release", "release", "requeue", "update"])
        if force and action in ("cancel", "requeue"):
            self.forced |= {(job.id, task) for task in tasks}
        if action == "cancel":
            control.on_cancel(state, job, wanted, "ann", force)
            self.unacknowledged.append(lambda: self.cancelled.setdefault(job.id, set()).update(tasks))
        elif action == "requeue":
            self.commit()
            self.cancelled.get(job.id, set()).difference_update(tasks)
            finished = {}
            for task, last in self.last_attempts(job).items():
                finished.setdefault((last.outcome, last.number), job.no_tasks()).add(task, task)
            options = {"failed_only": rng.random() < 0.3 and not force, "force": force, "hold": rng.random() < 0.2}
            control.on_requeue(state, job, wanted, "ann", finished, self.past(job.spec.after), **options)
        elif action == "update":
            control.on_update(state, job, wanted, "ann", rng.choice([{"time_s": 500.0}, {"cpus": 1}]), {})
        else:
            (control.on_hold if action == "hold" else control.on_release)(state, job, wanted, "ann")

    # Nodes.

    def start_agent(self, host):
        if host.agent is None:
            host.agent = Machine(host.offer, f"boot{host.boots}")
            for key, ending in host.slots.items():
                host.agent.on_adopted(key)
                if series := host.series.get(key):
                    series.told = 0
                    series.tell(host.agent, self.now)
                if ending:
                    host.agent.on_ended(wire.Ended(key, ending))
        if host.connection is None and self.state and not host.cut:
            host.connection = Connection(term=self.term)
            host.agent.on_connected(self.now)
            self.perform(host)

    def measure(self, host):
        """Any figures at all. They go stale by themselves."""
        rng = self.random
        if self.state and host.name in self.links:
            foreign = rng.choice([None, 0, 1, host.offer.cpus])
            outsiders = [None, (), (), (Outsider(user="cy"),)]
            snapshot = Snapshot(
                window=Rates(busy=rng.random(), foreign_cpus=foreign, cpu_pressure=rng.choice([None, 0, 0.6])),
                memory_bytes=100,
                memory_available_bytes=rng.choice([None, 10, 100]),
                critically_hot=rng.random() < 0.05,
                gpus=tuple(GpuLoad(uuid=uuid, outsiders=rng.choice(outsiders)) for uuid in host.offer.gpus),
                jobs=tuple(JobLoad(key=key, cpus=rng.choice([None, 0, 3]), gpu_busy=0) for key in host.running),
            )
            load.on_measured(self.state, host.name, snapshot)

    def hang_up(self, host):
        if host.connection and self.links.get(host.name) is host.connection and not host.cut:
            del self.links[host.name]
            nodes.on_disconnect(self.state, host.name)
        host.connection = None
        if host.agent:
            host.agent.on_disconnected()

    def kill_agent(self, host):
        self.hang_up(host)
        host.agent = None

    def reboot(self, host):
        self.kill_agent(host)
        host.boots += 1
        host.running.clear()
        synced = {key: ending for key, ending in host.slots.items() if self.random.random() < 0.7}
        host.slots = {key: ending or Ending("rebooted") for key, ending in synced.items()}
        host.series = {key: series for key, series in host.series.items() if key in synced}

    def partition(self, host):
        host.cut = "" if host.cut else self.random.choice(["up", "down", "up down", "up down"])
        host.cut_from_peers = self.random.random() < 0.5

    def reclaim(self, host):
        if host.agent:
            host.agent.on_reclaim(self.now, 20)
            self.perform(host)

    def deliver_up(self, host):
        link = host.connection
        if link is None or "up" in host.cut:
            return
        if link.term != self.term:
            self.deliver_to_deposed(host, link)
            return
        for _ in range(self.random.randint(1, 9)):
            if not link.up:
                self.hang_up(host) if link.dropped else None
                return
            message = link.up.popleft()
            if isinstance(message, wire.Hello):
                self.links[host.name] = link
                nodes.on_hello(self.state, host.name, message)
            elif self.links.get(host.name) is not link:
                self.hang_up(host)
                return
            elif isinstance(message, wire.Ping):
                nodes.on_ping(self.state, host.name)
                link.down.append(wire.Pong(message.sent_at))
            elif isinstance(message, wire.Occupied):
                load.on_occupied(self.state, host.name, message)
            elif isinstance(message, wire.Finished):
                results.on_finished(self.state, host.name, replace(message, clock=self.now))
            elif isinstance(message, wire.Ended):
                nodes.on_ended(self.state, host.name, message)

    def deliver_down(self, host):
        while host.connection and host.connection.down and "down" not in host.cut and self.random.random() < 0.9:
            host.agent.on_message(host.connection.down.popleft())
            self.perform(host)

    def perform(self, host):
        agent = host.agent
        orders, agent.to_runners = agent.to_runners, []
        for order in orders:
            if isinstance(order, wire.Start):
                self.launch(host, order)
            elif isinstance(order, wire.Stop):
                self.stop(host.running[order.key], order.cause)
            elif isinstance(order, Evict):
                self.stop(host.running[order.key], "reclaimed")
            elif isinstance(order, wire.Suspend | wire.Resume):
                self.set_suspended(host.running[order.key], isinstance(order, wire.Suspend))
            elif isinstance(order, wire.Hand):
                host.series[order.key].hand(order, self.now)
            elif isinstance(order, wire.Recall):
                if host.series[order.key].recall(order) and not (process := host.running[order.key]).stopped:
                    process.ends_at, process.ending = self.now, Ending(order.kill, 143)
                host.series[order.key].tell(agent, self.now)
            elif isinstance(order, Discard):
                host.slots.pop(order.ended.key, None)
                host.series.pop(order.ended.key, None)
            elif isinstance(order, Renew):
                host.renewed_at = order.at
                for process in host.running.values():
                    process.renewed_at = order.at
        if host.connection:
            host.connection.up += agent.to_server
        agent.to_server = []

    def begin(self, key, within):
        """Returns when it will end, and how. What a lost slot had done is unknown, so that may be done again."""
        if (before := self.started.get(key)) is not None:
            lost = decode(self.disk["attempts"][before], Attempt).ending
            is_given_up = lost and (lost.cause in ("node_lost", "rebooted") or key[:2] in self.forced)
            assert before != key and is_given_up, "an attempt ran twice"
        self.started[key], rng = within, self.random
        ending = rng.choices([Ending("exited", 0), Ending("exited", 1), Ending("cannot_start", 127)], [8, 2, 0.3])[0]
        is_short = key[0] % 2 and self.job_is_array(key[0])
        return self.now + rng.choices([0.5, 5, 150], [20, 10, 1] if is_short else None)[0], ending

    def job_is_array(self, job):
        return b'"array":null' not in self.disk["jobs"][job]

    def launch(self, host, start):
        member = Member(start, self.now) if "ROTA_GANG" in start.variables else None
        if member and member.index:
            assert (start.key, host.name) not in self.started, "an attempt ran twice"
            self.started[start.key, host.name] = start.key
            process = Process(start, self.now, math.inf, Ending("exited", 0), host.renewed_at)
        else:
            process = Process(start, self.now, *self.begin(start.key, start.key), host.renewed_at)
        if member and len(member.nodes) > 1:
            process.member = member
            self.seen["spread"] += 1
        if start.hand is not None:
            process.series = host.series[start.key] = Series(start, self.now)
        if self.lease_is_over(process):
            process.ends_at, process.ending, process.stopped = self.now, Ending("lease_ended"), True
        host.running[start.key], host.slots[start.key] = process, None
        self.run_processes(host)

    def lease_is_over(self, process):
        least, renewed = process.start.lease_s, process.renewed_at
        return None not in (least, renewed) and self.now >= renewed + lease_length_s(least, renewed - process.began)

    def set_suspended(self, process, suspended):
        assert not (suspended and process.member), "a gang was suspended in part"
        if suspended and process.left_s is None and not process.stopped:
            process.left_s, process.ends_at = process.ends_at - self.now, math.inf
            self.seen["suspended"] += 1
        elif not suspended and process.left_s is not None and not process.stopped:
            process.left_s, process.ends_at = None, self.now + process.left_s

    def stop(self, process, cause):
        if not process.stopped:
            process.stopped, process.ending = True, Ending(cause, 143)
            process.ends_at = min(process.ends_at, self.now + self.random.choice([0, GRACE_S]))

    def run_processes(self, host):
        for key, process in list(host.running.items()):
            if self.lease_is_over(process):
                self.stop(process, "lease_ended")
            if process.member:
                process.member.review(self, host, process)
            if ending := self.run_series(host, process) if process.series else self.run_one(process):
                del host.running[key]
                host.slots[key] = ending
                if host.agent:
                    host.agent.on_ended(wire.Ended(key, ending))

    def run_one(self, process):
        return replace(process.ending, ran_s=self.now - process.began) if self.now >= process.ends_at else None

    def run_series(self, host, process):
        series = process.series
        if series.task and self.now >= process.ends_at:
            series.conclude(process.ending, self.now)
        if host.agent:
            series.tell(host.agent, self.now)
        if series.task is None:
            if process.stopped or series.is_spent(self.now):
                return process.ending if process.stopped else Ending("spent")
            if series.buffer and process.left_s is None:
                process.ends_at, process.ending = self.begin(series.begin(self.now), process.start.key)
        return None

    def pass_time(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for host in self.hosts:
                self.run_processes(host)
                if host.agent:
                    if self.now % 5 == 0:
                        host.agent.on_heartbeat(self.now)
                        host.agent.review(self.now)
                    self.perform(host)
            if self.state:
                self.state.now = self.now
                for name in nodes.on_tick(self.state):
                    self.links.pop(name).dropped = True
                if self.state.wake_at <= self.now:
                    timers.on_time(self.state)

    # Running it.

    def exchange(self):
        for host in self.hosts:
            self.start_agent(host) if host.agent else None
            self.deliver_up(host)
        self.commit()
        for host in self.hosts:
            self.deliver_down(host)

    def run(self, steps):
        rng = self.random
        on_host = {self.measure: rng.choice([0, 4]), self.start_agent: 6, self.deliver_up: 8, self.deliver_down: 8}
        on_host[self.reclaim] = rng.choice([0, 0, 0.5])
        on_host |= {
            fault: rng.choice([0, 0.3, 1.5]) for fault in (self.kill_agent, self.reboot, self.partition, self.hang_up)
        }
        on_server = {self.submit: 4, self.act_on_a_job: rng.choice([0, 3]), self.commit: 8, self.exchange: 8}
        on_server |= {fault: rng.choice([0, 0.5]) for fault in (self.crash_server, self.stop_server, self.fail_over)}
        on_server[self.wake_deposed] = rng.choice([0, 0.5])
        on_server |= {self.reserve: rng.choice([0, 0.3]), self.change_policy: rng.choice([0, 0.2])}
        on_server[lambda: self.commit(crash_before_sending=True)] = rng.choice([0, 0.5])
        anywhere = {self.start_server: 4, lambda: self.pass_time(rng.choice([1, 1, 3, 25])): 10}
        weights = on_host | on_server | anywhere
        for action in rng.choices(list(weights), list(weights.values()), k=steps):
            try:
                if action in on_host:
                    action(rng.choice(self.hosts))
                elif action in anywhere or self.state:
                    action()
            except RotaError:
                self.seen["refused"] += 1
            self.check()
        self.finish()
        self.seen.update(decode(each, Attempt).ending.cause for each in self.disk["attempts"].values())
        return self

    def finish(self):
        """With the faults over, all work must end and all resources return."""
        self.start_server()
        for host in self.hosts:
            host.cut = ""
            self.start_agent(host)
        for _ in range(20_000):
            for job in list(self.state.jobs.values()):
                control.on_release(self.state, job, None, "ann", operator=True)
                if job.spec.continuous:
                    control.on_cancel(self.state, job, None, "ann")
            self.exchange()
            self.check()
            if not self.state.jobs and not any(host.slots for host in self.hosts):
                break
            self.pass_time(5)
        assert not self.state.jobs, "work is stuck"
        assert not any(host.running or host.slots for host in self.hosts)
        assert (self.state.books.free == self.state.books.total).all()
        assert not any(self.state.books.releases) and not self.state.queue.groups and not self.state.closing
        for job_id in self.disk["jobs"]:
            job = self.job(job_id)
            by_attempts = Counter(each.outcome for each in self.last_attempts(job).values())
            assert +Counter(job.ended) == by_attempts + Counter(cancelled=len(job.dropped))

    def check(self):
        assert self.accepted <= self.disk["jobs"].keys(), "an acknowledged job was lost"
        processes = [each for host in self.hosts for each in host.running.values()]
        keys = [each.series.task if each.series else each.start.key for each in processes if not each.member]
        keys += {each.start.key for each in processes if each.member and each.member.met}
        copies = Counter(key[:2] for key in keys if key and key[:2] not in self.forced)
        assert max(copies.values(), default=0) <= 1, "a task runs twice at once"
        for host in self.hosts:
            starts = [process.start for process in host.running.values()]
            awake = [process.start for process in host.running.values() if process.left_s is None]
            for resource, total in enumerate(host.offer.total):
                assert sum(start.need[resource] for start in (starts if resource else awake)) <= total, (
                    "a node is overfull"
                )
            for gpu in host.offer.gpus:
                assert sum(min(start.need.gpus, 1) for start in starts if gpu in start.gpus) <= 1, "a card is overfull"
            assert all(len(set(start.gpus)) == math.ceil(start.need.gpus) for start in starts)
        if state := self.state:
            assert (state.books.free >= 0).all()
            assert state.scene.holdings.counted["licence"] <= 2
            for job in state.jobs.values():
                live = state.attempts_of(job)
                buffered = [task for _, slot in state.slots_of(job) for task in slot.tasks]
                unfinished = [*job.waiting, *job.held, *buffered, *(task for task in live if task >= 0)]
                assert unfinished or live, "a job with nothing left has not ended"
                assert len({*unfinished, *job.dropped}) == len(unfinished) + len(job.dropped)
                assert len(unfinished) + sum(job.ended.values()) == job.size
                assert len(live) <= (job.spec.max_running or job.size)

    def check_replay(self):
        if self.random.random() < 0.1:
            state, loaded = self.state, self.load()
            for part in ("nodes", "running", "reservations", "next_job_id"):
                assert getattr(loaded, part) == getattr(state, part), f"the store's {part} differ"
            assert (
                loaded.queue.entries.keys() | loaded.gate.parked.keys()
                == state.queue.entries.keys() | state.gate.parked.keys()
            )
            assert state.jobs == {job: decode(self.disk["jobs"][job], Job) for job in loaded.jobs}
            assert loaded.closing == state.closing
            assert (loaded.books.free == state.books.free).all()
