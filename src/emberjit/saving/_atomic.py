"""Replacing a file so that a kill or a full disk at any moment leaves the old one whole.

The new file is made in a hidden folder beside the old one, and renamed over it. Its maker holds a
lock meanwhile. The system frees the lock of a process that dies, so the next save to that folder
can tell what is abandoned, and removes it.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_PREFIX = ".emberjit-saving-"


def locate(path: PathLike) -> Path:
    """An absolute path, which a later change of the working directory leaves alone."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, not a {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(os.path.expanduser(path)).absolute()


def require_file_name(path: PathLike) -> None:
    """`locate` drops the slash of "runs/", so writing there would make a file of that name."""
    if not os.path.basename(path):
        raise IsADirectoryError(f"cannot write {path}: it names a folder, and not a file in it")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write, and sync, the file that takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    try:
        with workspace(target.parent) as folder:
            draft = folder / "draft"
            draft.touch()
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            yield draft
            draft.chmod(mode)
            draft.replace(target)
            sync_folder(target.parent)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextlib.contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A new hidden folder in `parent`, which is removed afterwards or by a later call."""
    import filelock

    make_folder(parent)
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        # A lock that is held times out, which is an OSError as another user's lock is.
        with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()
    folder = parent / f"{_PREFIX}{secrets.token_hex(8)}"
    lock = folder.with_name(f"{folder.name}.lock")
    try:
        with filelock.FileLock(lock):
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        with contextlib.suppress(OSError):
            lock.unlink()


def make_folder(folder: Path) -> None:
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder last. Windows cannot open a folder, and journals its renames."""
    if os.name != "nt":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
