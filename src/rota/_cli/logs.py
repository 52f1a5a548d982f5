"""`rota logs`, and the copying of output that `rota run` shares with it."""

from __future__ import annotations

import os
import select
import sys
from binascii import a2b_base64

from rota._cli.parser import Parser, positive_number, typed
from rota._cli.talk import print_json, say
from rota._client.client import Client, signed_in
from rota._home.home import Home
from rota._model.errors import RotaError
from rota._model.ids import format_id, parse_target
from rota._model.tasks import parse_array

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_POLL_S = 20.0
_STREAMS = ("stdout", "stderr")


def _write(stream: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(stream + 1, view) :]
        except BlockingIOError:
            select.select([], [stream + 1], [])


class Copier:
    """Copies output to this process's own streams, byte for byte."""

    def __init__(self, client: Client, follow: bool, write: Callable[[int, bytes], None] = _write) -> None:
        self.client = client
        self.follow = follow
        self.write = write
        self.incomplete = False
        self.tail: int | None = None
        """Of what an attempt has written so far, only so many last lines of each stream."""
        self._held: list[bytes] | None = None
        self._notice: str | None = None
        self.on_attempt: Callable[[int], None] = lambda number: None
        self.on_delay: Callable[[str], None] = lambda task_id: None
        self._copied: dict[str, int] = {}
        """Of files that attempts or tasks share, so that nothing is shown twice."""

    def copy(self, task_id: str, attempt: int | None = None, onward: bool = True) -> dict[str, Any]:
        """Copy one attempt, the latest by default, and when following, later ones. Returns the last reply."""
        self._held = [b"", b""] if self.tail else None
        while True:
            reply = self._copy_attempt(task_id, attempt)
            if not (self.follow and onward and reply["again"]):
                return reply
            say(f"Job {task_id}: attempt {reply['attempt']} {reply['message'] or 'ended'}. It runs again.")
            attempt = reply["attempt"] + 1
            self.on_attempt(attempt)

    def _copy_attempt(self, task_id: str, attempt: int | None) -> dict[str, Any]:
        offsets, wait_s = [0, 0], 2.0 if self.follow else 0
        said = self._notice = None
        while True:
            reply = self._fetch(task_id, attempt, offsets, 0 if self._held else wait_s)
            attempt = reply["attempt"] or attempt
            moved = [self._take(reply, stream, offsets) for stream in (0, 1)]
            if self._held and (reply["complete"] or not any(moved)):
                for stream, data in enumerate(self._held):
                    self.write(stream, data)
                self._held = None
            if reply["notice"] != self._notice:
                self._notice = reply["notice"]
                if self._notice or (reply["attempt"] and not reply["complete"]):
                    say(f"Job {task_id} {self._notice or 'goes on as usual'}.")
            if reply["problem"] and reply["problem"] != said:
                said = reply["problem"]
                say(f"Job {task_id}: {said}." + (" Only its end is shown." if any(moved) else ""))
                self.incomplete = self.incomplete or reply["complete"] or not self.follow
            if reply["complete"] or not (self.follow or any(moved)):
                return reply
            if self.follow and reply["attempt"] is None and wait_s < _POLL_S:
                self.on_delay(task_id)
            wait_s = _POLL_S if self.follow else 0

    def _fetch(self, task_id: str, attempt: int | None, offsets: list[int], wait_s: float) -> dict[str, Any]:
        def get() -> Any:
            path = f"/jobs/{task_id}/output"
            place = {"attempt": attempt, "stdout": offsets[0], "stderr": offsets[1]}
            return self.client.get(path, wait_s + 30, wait_s=wait_s, notice=self._notice, **place)

        reply: dict[str, Any] = self.client.persist(get, notice=say) if self.follow else get()
        return reply

    def _take(self, reply: dict[str, Any], stream: int, offsets: list[int]) -> bool:
        chunk = reply[_STREAMS[stream]]
        if not (data := a2b_base64(chunk["data"])):
            return False
        offsets[stream] = end = chunk["offset"] + len(data)
        if chunk["path"] is not None:
            file = f"{reply['node']}:{chunk['path']}"
            data = data[max(self._copied.get(file, 0) - chunk["offset"], 0) :]
            offsets[stream] = self._copied[file] = max(end, self._copied.get(file, 0))
        if self._held and self.tail:
            self._held[stream] = _last_lines(self._held[stream] + data, self.tail)
        else:
            self.write(stream, data)
        return True


def _last_lines(data: bytes, count: int) -> bytes:
    before, *lines = data.removesuffix(b"\n").rsplit(b"\n", count)
    return data[len(before) + 1 :] if len(lines) == count else data


def _failed_ids(client: Client, text: str) -> list[str]:
    job_id, wanted = parse_target(text)
    job = client.get(f"/jobs/{job_id}")
    if job["array"] is None and wanted is None:
        return [str(job_id)] * (job["state"] == "failed")
    spans = job["failed_tasks"].split(",") if job["failed_tasks"] else ()  # More, perhaps, than an array may have.
    return [format_id(job_id, task) for span in spans for task in parse_array(span)[0].take(wanted)]


def task_ids(client: Client, text: str, started_only: bool) -> Iterator[str]:
    """The job itself, or the tasks that `text` means if it is an array."""
    job_id, wanted = parse_target(text)
    if wanted is not None and len(wanted) == 1:
        client.get(f"/jobs/{format_id(job_id, task := wanted.pop())}/attempts", limit=1)
        yield format_id(job_id, task)
        return
    job = client.get(f"/jobs/{job_id}")
    if job["array"] is None and wanted is None:
        yield str(job_id)
        return
    if job["array"] is None or not (tasks := parse_array(job["array"])[0].take(wanted)):
        raise RotaError(f"Job {job_id} has no such tasks. See `rota show {job_id}`.")
    if not started_only:
        yield from (format_id(job_id, task) for task in tasks)
        return
    page, last = {"attempts": job["attempts"], "next": job["attempts_next"]}, None
    while True:
        for attempt in page["attempts"]:
            if attempt["task"] != last and attempt["task"] in tasks:
                yield format_id(job_id, last := attempt["task"])
        if page["next"] is None:
            return
        page = client.get(f"/jobs/{job_id}/attempts", after=page["next"])


def logs(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("id", metavar="ID", help="a job, a task (7_3) or some tasks (7_1-5)")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it has ended")
    parser.add_argument("--attempt", type=typed(positive_number), metavar="N", help="not the latest, but this one")
    parser.add_argument("--failed", action="store_true", help="only the tasks that have failed")
    parser.add_argument(
        "-n", "--tail", type=typed(positive_number), metavar="N", help="only the last N lines of each task and stream"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    if parsed.failed and parsed.follow:
        parser.error("A task that has failed writes no more, so leave out --follow")
    client = signed_in(Home())
    copier = Copier(client, parsed.follow)
    copier.tail = parsed.tail
    ids = _failed_ids(client, parsed.id) if parsed.failed else task_ids(client, parsed.id, not parsed.follow)
    records, shown = [], False
    for task_id in ids:
        shown, streams = True, (bytearray(), bytearray())
        if parsed.json:
            copier.write = lambda stream, data, streams=streams: streams[stream].extend(data)  # type: ignore[misc]
        elif task_id != parsed.id and "_" in task_id and (parsed.failed or parsed.tail or sys.stdout.isatty()):
            print(f"==> {task_id} <==", file=sys.stderr)
        reply = copier.copy(task_id, parsed.attempt, onward=parsed.attempt is None)
        if parsed.json:
            texts = {name: data.decode(errors="replace") for name, data in zip(_STREAMS, streams, strict=True)}
            records.append({"id": task_id, "attempt": reply["attempt"], "node": reply["node"], **texts})
        elif task_id == parsed.id or (parsed.failed and parsed.attempt is None):
            _remark(task_id, reply, parsed.attempt, parsed.follow)
    if parsed.json:
        print_json(records)
    elif not shown and parsed.failed:
        say(f"Nothing of job {parsed.id} has failed.")
    elif not shown:
        say(f"No task of job {parsed.id} has started. See `rota why {parsed.id}`.")
    return int(copier.incomplete)


def _remark(task_id: str, reply: dict[str, Any], attempt: int | None, followed: bool) -> None:
    if reply["attempt"] is None and attempt is not None:
        raise RotaError(f"Job {task_id} has no attempt {attempt}. See `rota show {task_id}`.")
    if reply["attempt"] is None:
        say(f"Job {task_id} " + ("never ran." if reply["complete"] else f"has not started. See `rota why {task_id}`."))
    elif reply["cause"] == "cannot_start":
        say(f"Job {task_id} {reply['message']}.")
    elif reply["attempt"] > 1 and attempt is None and not followed:
        say(f"That was attempt {reply['attempt']}. For an earlier one, add --attempt N.")
