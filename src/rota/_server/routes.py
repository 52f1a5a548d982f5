"""The API's routes, and who may call each. A route that names nobody is open to nobody."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, get_type_hints

from rota._server import (
    accounting,
    audit,
    calling,
    controlling,
    events,
    failures,
    files,
    governing,
    launching,
    lending,
    membership,
    overview,
    people,
    pilots,
    records,
    reporting,
    reserving,
    series,
    signing_in,
    streams,
    submitting,
    timeline,
    tokens,
)
from rota._server.pool import Call
from rota._store.changes import TokenKind

PREFIX = "/api/v1"
INVITED: tuple[TokenKind, ...] = ("person", "machine_invitation", "person_invitation")
NODES: tuple[TokenKind, ...] = ("node",)


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[[Call, Any], Awaitable[Any]]
    summary: str
    callers: tuple[TokenKind, ...] = ("person",)

    @property
    def name(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def is_deed(self) -> bool:
        """Whether it goes into the record of who did what. What only looks, or carries a job's data, does not."""
        carries = self.method == "POST" and self.path.startswith(("/jobs/{id}/", "/files/", "/pilots/"))
        return self.method != "GET" and not carries and self.path not in ("/jobs/wait", "/jobs/records")

    @property
    def for_viewers(self) -> bool:
        return (
            self.method == "GET"
            or self.path.startswith(("/tokens", "/jobs/wait", "/jobs/records"))
            or self.callers == NODES
        )

    @property
    def for_jobs(self) -> bool:
        """A job's token can look, and work with jobs. `Call.check_own` says with which."""
        looks = self.method == "GET" and self.path not in ("/tokens", "/audit")
        return "job" in self.callers or (
            "person" in self.callers and (looks or self.path.startswith(("/jobs", "/files")))
        )

    def types(self) -> tuple[Any, Any]:
        """What it takes (the body of a POST, otherwise the query) and what it returns."""
        _, takes, returns = get_type_hints(self.handler).values()
        return takes, returns


ROUTES = (
    Route("GET", "/status", membership.status, "The server, and who you are"),
    Route("GET", "/overview", overview.overview, "The whole pool in sums: nodes by state, CPUs, GPUs and people"),
    Route("GET", "/timeline", timeline.timeline, "Running jobs, expected starts and reservations, by node"),
    Route("POST", "/jobs", submitting.submit_jobs, "Submit jobs, all or none"),
    Route("GET", "/jobs", reporting.list_queue, "Unfinished jobs, oldest first"),
    Route("GET", "/history", reporting.list_history, "Finished jobs, newest first"),
    Route("POST", "/jobs/records", records.list_records, "Many jobs at once, task by task"),
    Route("POST", "/jobs/wait", reporting.wait, "Count tasks by state, once all have ended or wait_s is up"),
    Route("POST", "/jobs/cancel", controlling.cancel, "Cancel jobs or tasks"),
    Route("POST", "/jobs/hold", controlling.hold, "Keep jobs or tasks from starting"),
    Route("POST", "/jobs/release", controlling.release, "Let held jobs or tasks start"),
    Route("POST", "/jobs/requeue", controlling.requeue, "Run jobs or tasks again"),
    Route("POST", "/jobs/signal", controlling.send_signal, "Signal running jobs or tasks"),
    Route("POST", "/jobs/update", controlling.update, "Change what jobs ask for"),
    Route("GET", "/jobs/{id}", reporting.show, "One job or task in full"),
    Route("GET", "/jobs/{id}/attempts", reporting.list_attempts, "Its attempts, by task and number"),
    Route("GET", "/jobs/{id}/steps", launching.list_steps, "An attempt's steps, with their nodes and ranks"),
    Route("GET", "/jobs/{id}/failures", failures.list_failures, "Its failed tasks, grouped by cause"),
    Route("GET", "/jobs/{id}/why", reporting.why, "Why it waits, or why it runs where it does"),
    Route("GET", "/jobs/{id}/output", streams.read_output, "The next piece of its output"),
    Route("POST", "/jobs/{id}/input", streams.write_input, "The next piece of its standard input"),
    Route("POST", "/jobs/{id}/calls", calling.add_calls, "Add Python calls to your job of calls"),
    Route("GET", "/jobs/{id}/answers", calling.read_answers, "The next answers of its calls"),
    Route("POST", "/jobs/{id}/withdraw", calling.withdraw, "Cancel those of some calls that have not begun"),
    Route("POST", "/files/missing", files.missing_files, "Which of these files you have yet to upload"),
    Route("POST", "/files/upload", files.upload_files, "Pieces of files, for jobs to name"),
    Route("POST", "/jobs/{id}/sent/download", files.download_sent, "Pieces of what was sent with it", NODES),
    Route("POST", "/jobs/{id}/results/missing", files.missing_results, "Which results are yet to upload", NODES),
    Route("POST", "/jobs/{id}/results/upload", files.upload_results, "Pieces of its results, from a node", NODES),
    Route("POST", "/jobs/{id}/results/download", files.download_results, "Pieces of its results"),
    Route("GET", "/events", events.list_events, "What has happened since a cursor, once there is something"),
    Route("GET", "/figures", membership.show_figures, "The history of a node's load, or of the pool's"),
    Route("GET", "/usage", accounting.usage, "What was used, by whom, and how well"),
    Route("GET", "/usage/series", series.usage_series, "Use and waits over time, with the policy's targets"),
    Route("GET", "/workload", accounting.workload, "Past work and today's nodes, for a simulation"),
    Route("GET", "/policy", governing.show_policy, "The policy in force"),
    Route("POST", "/policy", governing.load_policy, "Check a policy, or put it in force"),
    Route("POST", "/policy/mode", governing.set_mode, "Pause, resume, or only log decisions"),
    Route("POST", "/policy/step", governing.step, "Make one pass while paused"),
    Route("GET", "/shares", governing.show_shares, "Fair share as it stands, and budgets"),
    Route("GET", "/fits", governing.what_fits, "What would start now, and for how long"),
    Route("GET", "/reservations", reserving.list_reservations, "The reservations, by start"),
    Route("POST", "/reservations", reserving.reserve, "Make a reservation"),
    Route("DELETE", "/reservations/{id}", reserving.unreserve, "Give up a reservation"),
    Route("GET", "/nodes", membership.list_nodes, "The nodes, by name"),
    Route("POST", "/nodes", membership.join, "Add a node, and get its agent's token", INVITED),
    Route("GET", "/nodes/{id}", membership.show_node, "One node"),
    Route("POST", "/nodes/{id}/reclaim", lending.reclaim, "Take your machine back from others' jobs"),
    Route("POST", "/nodes/{id}/lend", lending.lend, "Let them use it again"),
    Route("POST", "/nodes/{id}/drain", membership.drain, "Give a node no new work"),
    Route("POST", "/nodes/{id}/resume", membership.resume, "Give a node work again"),
    Route("DELETE", "/nodes/{id}", membership.remove_node, "Remove a node", ("person", "node")),
    Route("GET", "/pilots", pilots.list_lenders, "The sources of pilots"),
    Route("POST", "/pilots/{id}", pilots.lend, "Offer to start pilots, and hear how many are wanted"),
    Route("DELETE", "/pilots/{id}", pilots.withdraw, "Withdraw your offer of that name"),
    Route("POST", "/invitations", tokens.invite, "Invite a machine or a person"),
    Route("POST", "/tokens", tokens.create_token, "Make a token that acts as you", INVITED),
    Route("POST", "/tokens/sign-in", signing_in.make_code, "Make a code that signs one browser in as you"),
    Route("POST", "/tokens/redeem", signing_in.redeem_code, "Trade that code for a token, once", ("sign_in",)),
    Route("GET", "/tokens", tokens.list_tokens, "Your tokens and invitations, and your nodes' tokens"),
    Route("DELETE", "/tokens/{id}", tokens.revoke_token, "Revoke a token or an invitation"),
    Route("POST", "/tokens/{id}/expiry", tokens.expire_token, "Set when a token expires"),
    Route("GET", "/people", people.list_people, "Who is in the pool"),
    Route("POST", "/people/{id}/expiry", people.expire, "Set when a person can no longer sign in"),
    Route("DELETE", "/people/{id}", people.remove, "Revoke a person's tokens and nodes, and cancel their jobs"),
    Route("GET", "/audit", audit.list_deeds, "Who did what, newest first"),
    Route("GET", "/servers", membership.list_servers, "The pool's servers, its store and its certificate"),
    Route("POST", "/servers/renew", membership.renew_certificate, "Replace the pool's certificates and keys"),
)
