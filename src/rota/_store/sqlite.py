"""The store in SQLite: WAL mode, every commit synced, and a connection for each thread."""

import os
import sqlite3
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from rota._model.errors import RotaError
from rota._store import schema
from rota._store.database import Batch, CommitFailed, Row, newer_format


def damaged(name: str, error: object) -> RotaError:
    return RotaError(
        f"{name} is damaged ({error}), and was left as it is. "
        "Use `rota restore` with a backup, or move it away to begin an empty pool."
    )


class Sqlite:
    is_shared = False

    def __init__(self, path: str) -> None:
        self.name = path
        self._local = threading.local()
        if not os.path.exists(path):  # Closing a file that is in use would drop SQLite's locks on it.
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        try:
            self._migrate()
        except sqlite3.OperationalError as error:
            raise RotaError(f"Cannot open {path}: {error}. Check that its disk has free space.") from None
        except sqlite3.DatabaseError as error:
            raise damaged(path, error) from None

    @property
    def _db(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            self._local.db = sqlite3.connect(self.name, isolation_level=None)
            self._local.db.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216;")
        db: sqlite3.Connection = self._local.db
        return db

    def _migrate(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > schema.FORMAT:
            raise newer_format(self.name, found, schema.FORMAT)
        self._db.execute("PRAGMA journal_mode = WAL")
        for number, script in enumerate(schema.MIGRATIONS[found:], found + 1):
            marks = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {number};"
            self._db.executescript(f"BEGIN; {script} {marks} COMMIT;")

    def rows(self, query: str, *values: object) -> list[Row]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_CORRUPT:
                raise damaged(self.name, error) from None
            raise

    def scan(self, query: str, *values: object) -> Generator[Row, None, None]:
        with closing(self._db.execute(query, values)) as rows:
            yield from rows

    def commit(self, batch: Batch) -> None:
        db = self._db
        try:
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement, rows in batch:
                    db.executemany(statement, rows)
        except sqlite3.OperationalError as error:
            raise CommitFailed(str(error)) from None

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN")
            yield

    def size_bytes(self) -> int:
        return os.path.getsize(self.name)

    def close(self) -> None:
        self._db.close()
        del self._local.db
