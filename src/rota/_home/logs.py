"""A daemon's log stays short: past 8 MiB, it replaces the one older file."""

import os
import shutil
import threading
import time
from contextlib import suppress

from rota._home.home import Home

MOST_BYTES = 2**23
_EVERY_S = 60


def trim(path: str) -> None:
    """By copying, since runners that outlive the daemon hold the same file open."""
    with suppress(OSError):
        if os.path.getsize(path) > MOST_BYTES:
            with suppress(OSError):
                shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)


def keep_short(home: Home, daemon: str) -> None:
    def watch() -> None:
        while True:
            trim(home.log(daemon))
            time.sleep(_EVERY_S)

    threading.Thread(target=watch, name="log", daemon=True).start()
