"""What goes into one commit: the core's facts, and the things that the core never looks at."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from rota._model.deeds import Deed
from rota._model.events import PoolEvent
from rota._model.ids import Key
from rota._model.records import Facts

TokenKind = Literal["person", "node", "job", "machine_invitation", "person_invitation", "sign_in"]
LINES_PER_CHUNK = 1000


class Token(Struct, frozen=True):
    id: str
    digest: str
    kind: TokenKind
    user: str
    label: str
    """For a node's token, the node."""
    created_at: float
    expires_at: float | None = None
    grants_until: float | None = None
    """Of a code for signing in: when the token that it is traded for expires."""


class StoredProgram(Struct, frozen=True):
    program: bytes
    environment: bytes
    lines: list[bytes] = []


class StoredCalls(Struct, frozen=True):
    job: int
    first: int
    functions: list[bytes]
    calls: list[tuple[int, bytes]]


class KeptOutput(Struct, frozen=True):
    """The size of a stream, and its end. Where that is all of it, the node keeps no copy."""

    size: int
    tail: bytes


class StoredFigures(NamedTuple):
    step_s: int
    at: int
    node: str
    body: bytes


class Changes(Struct):
    facts: Facts = field(default_factory=Facts)
    programs: dict[int, StoredProgram] = {}
    calls: list[StoredCalls] = []
    outputs: dict[tuple[Key, int], KeptOutput] = {}
    steps: dict[tuple[Key, int], bytes] = {}
    tokens: dict[str, Token | None] = {}
    settings: dict[str, str] = {}
    uptimes: dict[tuple[str, float], float] = {}
    """Until when a node has been connected, by node and the time that it connected."""
    events: list[PoolEvent] = []
    events_expired: int = 0
    """The cursor up to which events may go."""
    figures: list[StoredFigures] = []
    figures_expired: dict[int, int] = {}
    """By step, the time before which figures go."""
    forgotten: list[int] = []
    """Finished jobs to drop."""
    sweep: bool = False
    """Whether to delete some of the rows that those have left."""
    deeds: list[Deed] = []
    expired_at: float = 0
    """The time before which uptimes and deeds go."""

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in self.__struct_fields__)
