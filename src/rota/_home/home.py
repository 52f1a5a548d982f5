"""Where things lie in a home, and its small JSON files."""

from __future__ import annotations

import json
import os

from rota._model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    Document = Literal[
        "server",  # The settings of that daemon.
        "agent",
        "server-status",  # Whether it leads.
        "agent-status",  # Whether it is connected.
        "node",  # The credential of the agent,
        "own-node",  # of a private pool that is set aside,
        "login",  # of the person,
        "peers",  # and of the server's account, where a pool has several servers.
        "tenancy",  # Whether the machine's owner has asked for it.
        "web",  # Where the web page's relay is.
        "pools",
        "usage",  # What each of those has used.
        "pilots",
        "service",  # The names of its systemd units.
    ]

FORMAT = 1


class Home:
    def __init__(self, path: str | None = None) -> None:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("ROTA_HOME") or f"{state}/rota"))
        self.socket = f"{self.path}/server.sock"
        self.desk = f"{self.path}/agent.sock"
        self.store = f"{self.path}/pool.db"
        self.policy = f"{self.path}/policy.toml"
        self.files = f"{self.path}/files"
        self.ca = f"{self.path}/ca.pem"

    def create(self) -> None:
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        if os.stat(self.path).st_uid != os.geteuid():
            raise RotaError(f"{self.path} belongs to another account. Set ROTA_HOME to a folder of your own.")
        os.chmod(self.path, 0o700)

    def log(self, daemon: str) -> str:
        return f"{self.path}/{daemon}.log"

    def node_folder(self, node: dict[str, Any]) -> str:
        """The agent's files. Each membership has its own, since job ids repeat from pool to pool."""
        return f"{self.path}/nodes/{node['id']}"

    def read(self, name: Document) -> dict[str, Any] | None:
        path = f"{self.path}/{name}.json"
        try:
            with open(path, "rb") as file:
                document: dict[str, Any] = json.load(file)
            newer = document.pop("format") > FORMAT
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RotaError(f"{path} is damaged. Restore it, or delete it and set this machine up again.") from None
        if newer:
            raise RotaError(f"{path} was written by a newer rota. Upgrade rota on this machine.")
        return document

    def write(self, name: Document, document: dict[str, Any]) -> None:
        write_private(f"{self.path}/{name}.json", json.dumps({"format": FORMAT, **document}, indent=2).encode())

    def delete(self, name: Document) -> None:
        if os.path.exists(path := f"{self.path}/{name}.json"):
            os.unlink(path)


def write_private(path: str, data: bytes) -> None:
    """Replace a file whole or not at all, readable by its owner alone."""
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        if os.path.exists(draft):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, path) from None


class SocketPath:
    """Gives a name for a Unix socket that fits the kernel's 108 bytes, however deep its folder lies."""

    def __init__(self, path: str) -> None:
        self._folder, self._name = os.path.split(path)

    def __enter__(self) -> str:
        self._fd = os.open(self._folder, os.O_RDONLY)
        return f"/proc/self/fd/{self._fd}/{self._name}"

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)
