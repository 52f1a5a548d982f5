"""A folder of files named by the SHA-256 of their content, filled piece by piece.

A file gets its name only when it is whole and its digest is right. A piece may come twice, and a transfer that
was broken off goes on where it stopped.
"""

import hashlib
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from rota._model.errors import RotaError
from rota._model.limits import FILE_CHUNK_BYTES, MAX_LISTING_BYTES, MAX_PIECES, MAX_TREE_BYTES
from rota._model.trees import Tree, is_digest, parse_tree

_HEAD = struct.Struct("!32sQQI")
_SYNC_BYTES = 2**25
"""Unsynced data is kept below this, since syncing much of it at once would hold up the store's commits."""
_LOCKS = [threading.Lock() for _ in range(256)]
_SYNCERS = ThreadPoolExecutor(16, "sync")
_hashed: dict[str, tuple[int, Any]] = {}
"""How far each unfinished file has been hashed."""


class Piece(NamedTuple):
    digest: str
    size: int
    offset: int
    data: bytes


def pack(pieces: Iterable[Piece]) -> bytes:
    return b"".join(
        part for each in pieces for part in (_HEAD.pack(bytes.fromhex(each[0]), *each[1:3], len(each.data)), each.data)
    )


def unpack(body: bytes) -> list[Piece]:
    pieces: list[Piece] = []
    at = 0
    while at + _HEAD.size <= len(body) and len(pieces) < MAX_PIECES:
        digest, size, offset, length = _HEAD.unpack_from(body, at)
        if not offset + length <= size <= MAX_TREE_BYTES:
            break
        at += _HEAD.size + length
        pieces.append(Piece(digest.hex(), size, offset, body[at - length : at]))
    if at != len(body):
        raise RotaError("The body is not a series of pieces of files.")
    return pieces


class Blobs:
    def __init__(self, folder: str, durable: bool = False, writer: str = "") -> None:
        """Each `writer` has unfinished files of its own, so that none can spoil another's."""
        self.folder = folder
        self._durable = durable
        self._writer = writer

    def path(self, digest: str) -> str:
        if not is_digest(digest):
            raise RotaError("A file's digest is 64 hexadecimal digits.")
        return f"{self.folder}/{digest}"

    def size(self, digest: str) -> int | None:
        """Of a whole file, which counts as used just now."""
        try:
            os.utime(path := self.path(digest))
            return os.stat(path).st_size
        except FileNotFoundError:
            return None

    def missing(self, digests: Iterable[str]) -> dict[str, int]:
        """Those that are not whole, each with the offset to go on from."""
        return {each: _size(self._part(each)) for each in digests if self.size(each) is None}

    def tree(self, digest: str) -> Tree:
        with open(self.path(digest), "rb") as file:
            return parse_tree(file.read(MAX_LISTING_BYTES + 1))

    def pieces(self, wanted: Iterable[tuple[str, int]]) -> Iterator[Piece]:
        """One chunk's worth, from these offsets on."""
        room = FILE_CHUNK_BYTES
        for digest, offset in wanted:
            with open(self.path(digest), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                yield (piece := Piece(digest, size, min(offset, size), os.pread(file.fileno(), room, offset)))
            if not (room := room - len(piece.data)):
                return

    def take(self, pieces: Iterable[Piece]) -> None:
        self._make_folder()
        drafts: dict[str, str] = {}
        try:
            for piece in pieces:
                if len(piece.data) < piece.size:
                    with _LOCKS[int(piece.digest[:2], 16)]:
                        self._extend(piece)
                elif self.size(piece.digest) is None:
                    _check(hashlib.sha256(piece.data), piece)
                    drafts[piece.digest] = f"{self.path(piece.digest)}.{threading.get_native_id()}.new"
                    with open(drafts[piece.digest], "wb") as file:
                        file.write(piece.data)
            if self._durable:  # Together, so that the disk's journal is written once for many.
                list(_SYNCERS.map(sync, drafts.values()))
            for digest in list(drafts):
                os.replace(drafts.pop(digest), self.path(digest))
        finally:
            for draft in drafts.values():
                with suppress(OSError):
                    os.unlink(draft)
        if self._durable:
            sync(self.folder)

    def _make_folder(self) -> None:
        if not os.path.isdir(self.folder):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            for above in ("..", "../..", "../../..") if self._durable else ():
                sync(f"{self.folder}/{above}")

    def _part(self, digest: str) -> str:
        return f"{self.path(digest)}.{self._writer}.part"

    def _extend(self, piece: Piece) -> None:
        if self.size(piece.digest) is not None:
            return
        with open(part := self._part(piece.digest), "a+b") as file:
            if piece.offset > (held := file.tell()):
                raise RotaError("A piece of a file came before the one ahead of it.", "conflict")
            upto, hasher = _hashed.pop(part, (0, hashlib.sha256()))
            if upto != held:
                file.seek(0)
                hasher = hashlib.file_digest(file, "sha256")
            hasher.update(new := piece.data[held - piece.offset :])
            file.write(new)
        end = held + len(new)
        if self._durable and (end >= piece.size or end // _SYNC_BYTES > held // _SYNC_BYTES):
            sync(part)
        if end < piece.size:
            if len(_hashed) > MAX_PIECES:
                _hashed.clear()
            _hashed[part] = end, hasher
            return
        try:
            _check(hasher, piece)
        except RotaError:
            os.unlink(part)
            raise
        os.replace(part, self.path(piece.digest))


def _check(hasher: Any, piece: Piece) -> None:
    if hasher.hexdigest() != piece.digest:
        raise RotaError("A file changed while it was being sent. Try again when nothing writes to it.", "conflict")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
