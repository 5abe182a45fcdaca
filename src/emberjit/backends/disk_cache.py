"""Machine code for any device, kept on disk from one process to the next.

An entry is a file named after the SHA-256 of its key. It holds a digest of that name and the code,
and then the code. Files appear whole, by a rename, so processes share the folder without a lock.
They are spread over shelves, each of which is kept to its share of the size: a write looks at only
one, and drops from it what was used longest ago.

What is read here is run, so nothing is read that another user could have written.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

LIMIT = 256 << 20  # bytes
SHELVES = 64
_FORMAT = "code-v1"
_DIGEST = 32  # bytes
_BLOCK = 4096  # bytes that the smallest file takes up

_log = logging.getLogger("emberjit")


class Usage(NamedTuple):
    folder: Path
    entries: int
    size: int
    limit: int


class _File(NamedTuple):
    used: int
    size: int
    path: str


def cached(make: Callable[[], bytes], *key: str) -> bytes:
    """What `make` gives, or gave to an earlier process.

    The key is all that decides the code: its whole source text, the compiler's version, its options
    and the target. It then needs no account of the code that wrote the text.
    """
    name = hashlib.sha256(ascii(key).encode()).digest()
    path = folder() / f"{name[0] % SHELVES:02}" / name.hex()
    with contextlib.suppress(OSError):
        entry = _read(path)
        if entry == _entry(name, entry[_DIGEST:]):
            return entry[_DIGEST:]
    code = make()
    try:
        _write(path, _entry(name, code))
    except OSError as error:
        _log.info("compiled code is not kept on disk: %s", error)
    return code


def folder() -> Path:
    """The folder that holds the entries. Whatever else is in its parent is left alone."""
    if chosen := os.environ.get("EMBERJIT_CACHE"):
        return Path(os.path.expanduser(chosen), _FORMAT)
    import platformdirs

    return platformdirs.user_cache_path("emberjit", appauthor=False) / _FORMAT


def usage() -> Usage:
    """What the cache holds. Raises OSError, with the cause, if its folder cannot be used."""
    files = _all_files()
    return Usage(folder(), len(files), sum(file.size for file in files), LIMIT)


def clear() -> None:
    """Remove every entry, or raise OSError. Running processes keep the code that they have."""
    for file in _all_files():
        Path(file.path).unlink(missing_ok=True)


def _entry(name: bytes, code: bytes) -> bytes:
    return hashlib.sha256(name + code).digest() + code


def _require_private(status: os.stat_result, path: Path) -> None:
    """Windows has no owners and modes of this kind, and keeps a user's own folders private."""
    if sys.platform == "win32":
        return
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path} is not private: another user can write to it")


def _read(path: Path) -> bytes:
    root = path.parent.parent
    _require_private(root.lstat(), root)
    with path.open("rb") as file:
        _require_private(os.fstat(file.fileno()), path)
        entry = file.read()
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry


def _write(path: Path, entry: bytes) -> None:
    shelf, root = path.parent, path.parent.parent
    room = LIMIT // SHELVES - max(len(entry), _BLOCK)
    if room < 0:
        return
    root.mkdir(0o700, parents=True, exist_ok=True)
    _require_private(root.lstat(), root)
    shelf.mkdir(0o700, exist_ok=True)
    for old in sorted(_files(shelf), reverse=True):
        room -= old.size
        if room < 0:
            Path(old.path).unlink(missing_ok=True)
    handle, draft = tempfile.mkstemp(dir=shelf)
    try:
        with open(handle, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _files(shelf: Path) -> Iterator[_File]:
    """Drafts count too, so that those of a process that was killed go in their turn."""
    with os.scandir(shelf) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                yield _File(status.st_mtime_ns, max(status.st_size, _BLOCK), entry.path)


def _all_files() -> list[_File]:
    root = folder()
    try:
        _require_private(root.lstat(), root)
    except FileNotFoundError:
        return []
    return [file for shelf in root.glob("[0-9][0-9]") for file in _files(shelf)]
