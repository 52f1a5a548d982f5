"""Invitations and tokens."""

from msgspec.structs import replace

from rota._home.addresses import fingerprint, join_address, pack_invitation, split_address
from rota._model.errors import RotaError, quoted
from rota._model.ids import check_name
from rota._protocol import access, api
from rota._server import auth
from rota._server.pool import Call, Pool
from rota._server.texts import printable
from rota._store.changes import Token, TokenKind


async def invite(call: Call, request: api.Invite) -> api.TokenView:
    pool, caller = call.pool, call.caller
    port = pool.open_port()
    if caller.expires_at is not None:
        raise RotaError("A token that expires cannot invite, since what it let in would outlast it.", "forbidden")
    user = caller.user if request.user is None else check_name(request.user, "person")
    if not caller.may_read(user):
        raise RotaError(f"Only the administrator, {pool.admin}, can invite other people.", "forbidden")
    addresses = list(dict.fromkeys([*port.whereabouts.own, *port.whereabouts.servers]))
    if request.address is not None:
        addresses = [join_address(*split_address(request.address))]
    if call.ledger.has_expired(user):
        call.ledger.set_expiry(user, None)
    kind: TokenKind = "machine_invitation" if request.user is None else "person_invitation"
    token, text = auth.issue(call.ledger, kind, user, expires_s=request.expires_s)
    return token_view(token, pack_invitation(addresses, fingerprint(port.ca), text))


async def create_token(call: Call, request: api.NewToken) -> api.TokenView:
    if call.caller.kind == "machine_invitation":
        raise RotaError(
            "That token adds a machine, with `rota join`. To sign in, get one from `rota invite --user NAME`.",
            "forbidden",
        )
    label = printable(request.label, "label")
    return token_view(*auth.issue(call.ledger, "person", call.caller.user, label, lasting(call, request.expires_s)))


def lasting(call: Call, wanted_s: float | None) -> float | None:
    """What a token makes does not outlast it. An invitation is the exception: it is meant to be traded in."""
    if call.caller.kind != "person" or call.caller.expires_at is None:
        return wanted_s
    left_s = call.caller.expires_at - call.ledger.clock()
    return min(wanted_s or left_s, left_s)


async def list_tokens(call: Call, _: api.Request) -> api.Tokens:
    tokens = [token for token in call.ledger.tokens() if call.caller.may_read(token.user)]
    return api.Tokens([token_view(token) for token in sorted(tokens, key=lambda token: token.created_at)])


def _named(call: Call) -> Token:
    if (token := call.ledger.token(call.subject)) is None or not call.caller.may_read(token.user):
        raise RotaError(f"You have no token with the id {quoted(call.subject)}. See `rota token list`.", "not_found")
    return token


def revoke(pool: Pool, token: Token) -> None:
    """A node's jobs are not taken to be dead: its agent stops them when it is refused, or their leases do."""
    pool.ledger.change()
    pool.ledger.changes.tokens[token.id] = None
    if token.kind == "node":
        pool.links.shut_out(token.label)


async def revoke_token(call: Call, _: api.Request) -> api.Done:
    revoke(call.pool, _named(call))
    return api.Done()


async def expire_token(call: Call, request: access.Expiry) -> api.TokenView:
    token = _named(call)
    is_later = token.expires_at is not None and (request.at is None or request.at > token.expires_at)
    if is_later and (call.caller.expires_at is not None or not call.caller.admin):
        raise RotaError("Only an administrator, with a token that does not expire, can extend a token.", "forbidden")
    call.ledger.change()
    call.ledger.changes.tokens[token.id] = token = replace(token, expires_at=request.at)
    if token.kind == "node":
        call.pool.links.shut_out(token.label)
    return token_view(token)


def token_view(token: Token, text: str | None = None) -> api.TokenView:
    return api.TokenView(token.id, token.kind, token.user, token.label, token.created_at, token.expires_at, text)
