"""The server's status, and the replies that any route may give."""

from msgspec import Struct


class Status(Struct):
    version: str
    pid: int
    url: str
    user: str
    admin: bool
    role: str
    mode: str
    nodes: int
    nodes_connected: int
    jobs: int
    running: int
    lease_s: float
    problem: str | None


class Problem(Struct):
    """`code` is for programs, and `message` for people."""

    code: str
    message: str


class Refused(Struct):
    error: Problem


class Done(Struct):
    pass
