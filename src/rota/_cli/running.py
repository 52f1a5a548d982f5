"""`rota run`: submit, connect input and output, and exit with the job's code."""

from __future__ import annotations

import _thread
import os
import signal
from binascii import b2a_base64
from contextlib import closing, suppress

from rota._cli import submitting
from rota._cli.logs import Copier, task_ids
from rota._cli.parser import Parser
from rota._cli.talk import say
from rota._client.client import Client, signed_in
from rota._home.home import Home
from rota._model import credential
from rota._model.errors import RotaError
from rota._model.ids import format_id, parse_id
from rota._model.limits import INPUT_CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_REPLAY_BYTES = 2**24
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Interrupted(BaseException):
    pass


class Feeder:
    """Sends this process's standard input to the job. It keeps the first part, in case the job runs again."""

    def __init__(self, client: Client, job_id: int, resumed: int | None) -> None:
        """The attempt `resumed` may have had some input from an earlier command."""
        self._resumed = resumed
        self._client = client
        self._job_id = job_id
        self._kept = bytearray()
        self._kept_from = 0
        self._ended = False
        self._reading = _thread.allocate_lock()

    def start(self, attempt: int) -> None:
        if self._kept_from:
            self._client.twin().post("/jobs/cancel", ids=[str(self._job_id)])
            raise RotaError(
                f"Job {self._job_id} is cancelled: it had read too much of its input for that to be sent again. "
                "Have it read a file."
            )
        _thread.start_new_thread(self._feed, (attempt,))

    def _feed(self, attempt: int) -> None:
        def send(offset: int, data: bytes, last: bool) -> Any:
            body = {"attempt": attempt, "offset": offset, "data": b2a_base64(data, newline=False).decode()}
            return client.persist(lambda: client.post(f"/jobs/{self._job_id}/input", **body, last=last))

        client, reply = self._client.twin(), {"closed": False, "taken": None if attempt == self._resumed else 0}
        with suppress(RotaError):
            while reply["taken"] is None and not reply["closed"]:
                reply = send(0, b"", last=False)
            before = offset = reply["taken"] or 0
            while not reply["closed"]:
                data = self._chunk_at(offset - before)
                reply = send(offset, data, last=not data)
                offset = reply["taken"] or offset

    def _chunk_at(self, offset: int) -> bytes:
        if offset == self._kept_from + len(self._kept):
            with self._reading:
                if offset == self._kept_from + len(self._kept) and not self._ended:
                    self._read_more(offset)
        at = offset - self._kept_from
        return bytes(self._kept[at : at + INPUT_CHUNK_BYTES])

    def _read_more(self, offset: int) -> None:
        try:
            data = os.read(0, INPUT_CHUNK_BYTES)
        except OSError:  # As for a background process that reads its terminal.
            data = b""
        if offset > _REPLAY_BYTES:
            self._kept_from, self._kept = offset, bytearray()
        self._kept += data
        self._ended = not data


def run(parser: Parser, arguments: list[str]) -> int:
    parser.usage = "rota run [OPTIONS] (-- COMMAND... | SCRIPT [ARGS])"
    parser.add_argument("--pty", action="store_true", help="on a terminal, as in `rota run --pty -- bash`")
    parser.add_argument("--detach", action="store_true", help="print its id, and leave it for `rota attach`")
    inside = parser.add_argument_group("inside a job, where this launches a step")
    inside.add_argument("--overlap", action="store_true", help="share CPUs with other steps, and do not wait for them")
    inside.add_argument("--pipe-to", metavar="STEP", help="its output is the input of that detached step")
    inside.add_argument("--as-job", action="store_true", help="queue a job of its own instead")
    parsed, given, words, is_command = submitting.parse_job(parser, arguments)
    if not is_command and words and words[0].lower().endswith(".toml"):
        parser.error("A file of jobs goes to `rota submit`")
    job = _job(given, words, is_command)
    if _is_in_job() and not parsed.as_job:
        from rota._cli.stepping import run_step

        own = {key: value for key in ("pty", "detach", "overlap", "pipe_to") if (value := getattr(parsed, key))}
        return run_step(given, words, job.get("script"), own)
    if parsed.overlap or parsed.pipe_to:
        parser.error("--overlap and --pipe-to are for the steps of a job. Between jobs, use the shell's |")
    if parsed.pty and parsed.detach:
        parser.error("A job on a terminal ends when nobody is at it. Leave out --pty or --detach")
    is_array = not job.keys().isdisjoint(("array", "each", "parts"))
    takes_input = not (is_array or parsed.pty) and job.get("stdin") != "none" and (parsed.detach or has_input())
    if parsed.pty:
        from rota._cli import terminal

        job["terminal"] = terminal.window()
    client = signed_in(Home())
    request = submitting.request_of([{**job, "attached": True, "takes_input": takes_input}])
    warnings: list[str] = []
    (job_id,) = submitting.deliver(client, request, warnings.append)
    for warning in warnings:
        say(warning)
    if parsed.detach:
        print(job_id)
        return 0

    def follow(copier: Copier) -> list[int]:
        if parsed.pty:
            with terminal.Console(client, job_id):
                reply = copier.copy(str(job_id), 1, onward=False)
            if reply["again"]:  # Someone requeued it, and nobody would be at its terminal.
                client.post("/jobs/cancel", ids=[str(job_id)])
            return [_exit_code(str(job_id), reply, False)]
        stand_in(client, job_id, copier, 1 if takes_input else None)
        ids = task_ids(client, str(job_id), started_only=False) if is_array else [str(job_id)]
        return [_exit_code(each, copier.copy(each, 1), is_array) for each in ids]

    return stay_with(client, job_id, follow, bool(job.get("fetch")), " ".join(warnings))


def attach(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("id", metavar="ID", help="a job, or a step of one that runs on this machine (7.0)")
    text, _, step = parser.parse(arguments).id.partition(".")
    job_id, task = parse_id(text)
    if step:
        from rota._cli.stepping import attach

        return attach(format_id(job_id, task), step)
    client = signed_in(Home())
    job = client.get(f"/jobs/{job_id}")
    if job["array"] is not None:
        raise RotaError(f"Job {job_id} is an array. Follow it with `rota logs -f {text}`.")
    latest = max((each["number"] for each in job["attempts"]), default=0)
    attempt = latest + (job["state"] in ("waiting", "held")) or 1

    def follow(copier: Copier) -> list[int]:
        stand_in(client, job_id, copier, attempt, resumes=True)
        return [_exit_code(str(job_id), copier.copy(str(job_id), attempt), False)]

    return stay_with(client, job_id, follow, bool(job["fetch"]))


def _is_in_job() -> bool:
    """A script that has changed ROTA_HOME means another pool."""
    inside = "ROTA_JOB_ID" in os.environ and "ROTA_RUNNER" in os.environ
    return inside and os.environ.get("ROTA_HOME", "") == os.environ.get(credential.HOME)


def stay_with(client: Client, job_id: int, follow: Callable[[Copier], list[int]], fetches: bool, said: str = "") -> int:
    def interrupt(number: int, _: object) -> None:
        raise _Interrupted(number)

    copier = Copier(client, follow=True)
    copier.on_delay = lambda task_id: _explain_delay(client, task_id, said)
    try:
        for number in (*_STOP_SIGNALS, signal.SIGQUIT):
            _heed(number, interrupt)
        codes = follow(copier)
        if fetches:
            from rota._cli.fetching import after_run

            codes.append(after_run(client, job_id, failed=any(codes)))
        return next(filter(None, codes), 0)
    except (_Interrupted, BrokenPipeError) as error:
        number = error.args[0] if isinstance(error, _Interrupted) else signal.SIGPIPE
        if number != signal.SIGQUIT:
            return _give_up(client.twin(), job_id, number)
        say(f"Job {job_id} runs on. Come back to it with `rota attach {job_id}`.")
        return 128 + signal.SIGQUIT


def _heed(number: int, handler: Callable[[int, object], None]) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, handler)


def stand_in(client: Client, job_id: int, copier: Copier, fed_attempt: int | None, resumes: bool = False) -> None:
    """From now on, what this process is sent goes to the job."""

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGTSTP:
            pass_on(signal.SIGSTOP, None)
            os.kill(os.getpid(), signal.SIGSTOP)
            number = signal.SIGCONT
        with suppress(RotaError), closing(client.twin()) as twin:  # It may not run just now.
            twin.post("/jobs/signal", ids=[str(job_id)], signal=signal.Signals(number).name)

    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):
        _heed(number, pass_on)
    if fed_attempt is not None:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        copier.on_attempt = Feeder(client, job_id, fed_attempt if resumes else None).start
        copier.on_attempt(fed_attempt)


def _job(given: dict[str, Any], words: list[str], is_command: bool) -> dict[str, Any]:
    """With no --, the first word is a script if it is a text file, and otherwise a command."""
    try:
        return submitting.job_of(given, words, is_command)
    except RotaError as error:
        if error.code not in ("unreadable", "binary"):
            raise
        return submitting.job_of(given, words, True)


def has_input() -> bool:
    try:
        return not os.path.samestat(os.fstat(0), os.stat(os.devnull))
    except OSError:
        return False


def _explain_delay(client: Client, task_id: str, said: str) -> None:
    with suppress(RotaError):
        why = client.get(f"/jobs/{task_id}/why")
        if why["state"] in ("waiting", "held") and why["reason_text"] not in said:
            say(f"Job {task_id} {why['reason_text']}.")


def _exit_code(task_id: str, reply: dict[str, Any], name_failures: bool) -> int:
    if reply["outcome"] == "succeeded":
        return 0
    was_said = reply["cause"] == "signalled" and (reply["message"] or "").startswith("rank ")  # By its host.
    if (reply["cause"] != "exited" and not was_said) or name_failures:
        say(f"Job {task_id}: {reply['message'] or reply['outcome']}.")
    return int(reply["exit_code"] or 1)


def _give_up(client: Client, job_id: int, number: int) -> int:
    """Cancel the job and see it gone. A second signal ends this process at once."""
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    try:
        client.post("/jobs/cancel", ids=[str(job_id)])
    except RotaError as error:
        raise RotaError(f"{error} Job {job_id} is not cancelled yet: run `rota cancel {job_id}` then.") from None
    if number == signal.SIGINT:
        say(f"Job {job_id} is cancelled.")
    while (progress := client.post("/jobs/wait", ids=[str(job_id)], wait_s=1))["tasks"].get("stopping"):
        pass
    if not progress["ended"]:
        say(f"Its node is silent. See `rota why {job_id}`.")
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    return 128 + number
