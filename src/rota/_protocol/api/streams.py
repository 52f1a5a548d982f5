"""An attempt's output and input."""

from typing import Annotated

from msgspec import Meta, Struct

from rota._model import limits
from rota._model.states import Cause, Outcome
from rota._protocol.api.fields import Natural, Patience, Positive, Request, Window


class OutputQuery(Request):
    """Offsets count bytes of one attempt's streams. With no `attempt`, it is the latest.

    The wait ends early if the attempt's `notice` is not the one given. With `tail_bytes`, all but so many bytes at
    the end of each stream are skipped.
    """

    attempt: Positive | None = None
    stdout: Natural = 0
    stderr: Natural = 0
    tail_bytes: Positive | None = None
    notice: Annotated[str, Meta(max_length=1000)] | None = None
    wait_s: Patience = 0


class Chunk(Struct, frozen=True):
    data: bytes = b""
    offset: int = 0
    path: str | None = None


class Output(Struct, kw_only=True):
    """`complete`: the attempt is over, and no more of it is to come. `again`: a later attempt is or will be."""

    attempt: int | None = None
    node: str | None = None
    stdout: Chunk = Chunk()
    stderr: Chunk = Chunk()
    complete: bool = False
    again: bool = False
    outcome: Outcome | None = None
    cause: Cause | None = None
    exit_code: int | None = None
    message: str | None = None
    problem: str | None = None
    notice: str | None = None


class Input(Request):
    """With a `window`, it only resizes the job's terminal."""

    attempt: Positive
    offset: Natural
    data: Annotated[bytes, Meta(max_length=limits.INPUT_CHUNK_BYTES)]
    last: bool = False
    window: Window | None = None


class InputTaken(Struct):
    """`taken` is None if the node gave no answer in time: send the same again."""

    taken: int | None
    closed: bool
