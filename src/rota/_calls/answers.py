"""An answer, as its caller gets it. This unpickles, so it is only for the jobs of this process's own user."""

import json
import linecache
import pickle
import re
from binascii import a2b_base64
from typing import Any

from rota._calls.execute import summary
from rota._model.errors import RotaError


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised."""

    def __init__(self, tb: str) -> None:
        super().__init__(tb)
        self.tb = tb

    def __str__(self) -> str:
        return f'\n"""\n{self.tb}"""'


_ADVICE = {
    r"\b([Aa]dd) --wait-for-node\b": r"\1 wait_for_node=True",
    r"\badd `--send \.`": 'add send="."',
    r"\btry --memory ([\d.]+[A-Z])": r'try memory="\1"',
}


def in_keywords(message: str) -> str:
    """The server and the nodes give their advice in the command line's words."""
    for flag, keyword in _ADVICE.items():
        message = re.sub(flag, keyword, message)
    return message


def unpack(job_id: int | None, answer: list[Any]) -> tuple[Any, BaseException | None]:
    """The result, or the exception."""
    if len(answer) < 3 or answer[2] is None:
        try:
            return pickle.loads(a2b_base64(answer[1])), None
        except BaseException as error:
            return None, _unreadable("result", error)
    task, value, cause, message = [*answer, ""][:4]
    if cause != "exited" or not value:
        return None, _lost(f"{job_id}_{task}", cause, message)
    data, text = json.loads(a2b_base64(value))
    try:
        raised: BaseException = pickle.loads(a2b_base64(data))
    except BaseException as error:
        raised = _unreadable("exception", error)
    if text:
        raised.__cause__ = RemoteTraceback(_with_source(text))
    return None, raised


def _unreadable(what: str, error: BaseException) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        raise error
    problem = RotaError(f"The call's {what} cannot be unpickled here: {summary(error)}.")
    problem.__cause__ = error
    return problem


def _lost(call_id: str, cause: str, message: str) -> RotaError:
    what = in_keywords(message or cause).rstrip(".")
    return RotaError(f"Call {call_id} failed: {what}. See `rota logs {call_id}`.", cause)


def _with_source(text: str) -> str:
    """Only this process has the lines of a notebook's cells."""

    def filled(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip() if frame[1] in linecache.cache else ""
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return re.sub(r'(?m)^  File "(.*)", line (\d+), in .*\n(?!    )', filled, text)
