"""Invitations, and tokens for programs."""

from msgspec import Struct

from rota._protocol.api.fields import (
    Label,
    Name,
    Request,
    Seconds,
)


class Invite(Request):
    user: Name | None = None
    expires_s: Seconds = 86_400
    address: Name | None = None


class NewToken(Request):
    label: Label = ""
    expires_s: Seconds | None = None


class TokenView(Struct):
    """`token`, the secret, is given once, when it is made."""

    id: str
    kind: str
    user: str
    label: str
    created_at: float
    expires_at: float | None
    token: str | None = None


class Tokens(Struct):
    tokens: list[TokenView]
