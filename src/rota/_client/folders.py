"""Between a folder on disk and a tree. Nothing here follows a link, so nothing is read or written outside."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from rota._client.transfer import Aborted, Source
from rota._model.errors import RotaError
from rota._model.limits import FILE_CHUNK_BYTES, MAX_LISTING_BYTES
from rota._model.trees import Entry, Tree, check_size, is_inner_link, is_inner_path


class Damaged(OSError):
    pass


def walk(root: str, enters: Callable[[str], bool]) -> Iterator[tuple[str, os.stat_result]]:
    """Paths from `root`. A folder comes before what is in it, and `enters` is asked in between."""
    folders = [""]
    while folders:
        with os.scandir(f"{root}/{(prefix := folders.pop())}") as found:
            for each in found:
                yield (path := prefix + each.name), (status := each.stat(follow_symlinks=False))
                if stat.S_ISDIR(status.st_mode) and enters(path):
                    folders.append(f"{path}/")


def is_unchanged(entry: Entry, status: os.stat_result, place: str) -> bool:
    """Since `Folder.put`. That sets a time of whole seconds, which no write leaves standing."""
    if entry.is_file:
        is_same_kind = stat.S_ISREG(status.st_mode) and _kind(status) == entry.kind
        return is_same_kind and (status.st_size, status.st_mtime_ns) == (entry.size, entry.changed_at * 10**9)
    if entry.kind == "link":
        return stat.S_ISLNK(status.st_mode) and os.readlink(place) == entry.value
    return stat.S_ISDIR(status.st_mode)


def _kind(status: os.stat_result) -> Literal["file", "program"]:
    return "program" if status.st_mode & stat.S_IXUSR else "file"


def chunks_of(place: str, abort: threading.Event | None = None) -> Iterator[bytes]:
    with open(place, "rb", buffering=0) as file:
        while data := file.read(FILE_CHUNK_BYTES // 8):
            if abort is not None and abort.is_set():
                raise Aborted
            yield data


def digest_of(place: str, abort: threading.Event | None = None) -> str:
    hasher = hashlib.sha256()
    for data in chunks_of(place, abort):
        hasher.update(data)
    return hasher.hexdigest()


class Parcel:
    """Files on their way to the server. The limits are checked as they are added, before any is read."""

    def __init__(self, what: str, cure: str) -> None:
        self.notes: list[str] = []
        self.places: dict[str, str] = {}
        self._words = what, cure
        self._entries: dict[str, Entry] = {}
        self._size_bytes = 0

    def add(self, path: str, place: str, status: os.stat_result) -> None:
        if not is_inner_path(path):
            raise RotaError(f"The path of {place[:200]} is too long to be sent.")
        if path in self.places:
            if not os.path.samestat(status, os.lstat(self.places[path])):
                raise RotaError(f"{self.places[path]} and {place} would both arrive as {path}. Rename one.")
            return
        if stat.S_ISDIR(status.st_mode):
            entry = Entry(path, "folder")
        elif stat.S_ISREG(status.st_mode):
            entry = Entry(path, _kind(status), "", status.st_size, min(max(int(status.st_mtime), 0), 2**32))
        elif not stat.S_ISLNK(status.st_mode):
            self.notes.append(f"{path} is left out: it is not a file, a folder or a link")
            return
        elif (target := _inner_target(path, place)) is None:
            self.notes.append(f"{path} is left out: it is a link that leads out of the folder")
            return
        else:
            entry = Entry(path, "link", target)
        self._entries[path], self.places[path] = entry, place
        self._size_bytes += entry.size
        check_size(len(self._entries), self._size_bytes, *self._words)

    def seal(self, abort: threading.Event | None = None) -> tuple[str, dict[str, Source]]:
        """The digest of its list, and all that the server needs, with the list last."""
        entries, sources = [], {}
        for path, entry in self._entries.items():
            if entry.is_file:
                entry = entry._replace(value=digest_of(self.places[path], abort))
                sources[entry.value] = Source(entry.size, self.places[path])
            entries.append(entry)
        if len(listing := Tree(entries, self.notes).dump()) > MAX_LISTING_BYTES:
            raise RotaError(f"{self._words[0]} has more than {MAX_LISTING_BYTES >> 20} MiB of names. {self._words[1]}")
        sources[digest := hashlib.sha256(listing).hexdigest()] = Source(len(listing), listing)
        return digest, sources


def _inner_target(path: str, place: str) -> str | None:
    """As it is written if that is safe, and otherwise by where it leads."""
    if is_inner_link(path, target := os.readlink(place)):
        return target
    target = os.path.relpath(os.path.realpath(place), os.path.realpath(os.path.dirname(place)))
    return target if is_inner_link(path, target) else None


class Folder:
    def __init__(self, root: str) -> None:
        self.root = root

    @contextmanager
    def _opened(self, names: list[str]) -> Iterator[int]:
        """A folder below the root, which is made if need be."""
        fd = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for at, name in enumerate(names):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
                try:
                    below = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                except OSError as error:
                    if error.errno not in (errno.ENOTDIR, errno.ELOOP):
                        raise
                    raise OSError(error.errno, f"{'/'.join(names[: at + 1])} is a link or a file") from None
                os.close(fd)
                fd = below
            yield fd
        finally:
            os.close(fd)

    def put(self, entry: Entry, source: str = "", abort: threading.Event | None = None) -> None:
        """It takes the place of what was there, whole or not at all. A file is copied, and its digest checked."""
        *above, name = names = entry.path.split("/")
        with self._opened(names if entry.kind == "folder" else above) as fd:
            if entry.kind == "folder":
                return
            draft = f".rota-{os.urandom(6).hex()}"
            try:
                if entry.kind == "link":
                    os.symlink(entry.value, draft, dir_fd=fd)
                else:
                    _copy(entry, source, draft, fd, abort)
                os.replace(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=fd)
                raise


def _copy(entry: Entry, source: str, name: str, folder_fd: int, abort: threading.Event | None) -> None:
    mode, hasher = 0o777 if entry.kind == "program" else 0o666, hashlib.sha256()
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder_fd), "wb") as file:
        for data in chunks_of(source, abort):
            hasher.update(data)
            file.write(data)
        file.flush()
        os.utime(file.fileno(), (entry.changed_at, entry.changed_at))
    if hasher.hexdigest() != entry.value:
        raise Damaged(errno.EIO, "its copy on this machine is damaged")
