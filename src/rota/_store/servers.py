"""The servers of a pool in PostgreSQL. Each signs in here by itself, whether it leads or not."""

from msgspec import Struct

from rota._store.changes import Token
from rota._store.codec import decode, encode
from rota._store.database import Database

_FORGOTTEN_S = 30 * 86_400


class Server(Struct, frozen=True):
    id: str
    host: str
    addresses: list[str]
    version: str


def announce(db: Database, server: Server) -> None:
    query = (
        "INSERT INTO servers VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record, seen_at = now()"
        " RETURNING id"
    )
    db.rows(query, server.id, encode(server))


def known(db: Database) -> dict[str, tuple[Server, float]]:
    """By id, each with the seconds since it last spoke, by the database's clock."""
    query = "SELECT id, record, CAST(extract(epoch FROM now() - seen_at) AS FLOAT8) FROM servers ORDER BY id"
    return {key: (decode(each, Server), silent_s) for key, each, silent_s in db.rows(query) if silent_s < _FORGOTTEN_S}


def add_token(db: Database, token: Token) -> None:
    """The one by which a server's own machine reaches the leader."""
    db.rows("INSERT INTO tokens VALUES (?, ?) RETURNING id", token.id, encode(token))
