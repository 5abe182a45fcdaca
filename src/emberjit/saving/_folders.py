"""A checkpoint as a folder: safetensors files of shards, and a JSON index that says what they hold.

Each save gives its files new names, so replacing the index is the commit.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from emberjit.saving._atomic import sync_folder, workspace
from emberjit.saving._container import MAX_DOCUMENT, check_label, parse_json
from emberjit.saving._entries import Entries, Span
from emberjit.saving._fields import FileError, Malformed, blaming, expect, field
from emberjit.saving._sources import KIND, VERSION, Source
from emberjit.saving._unpacking import Tensors

INDEX = "emberjit.index.json"
_LOCK = ".emberjit.lock"
_SHARD = re.compile(r"rank[0-9]+-[0-9]+-[0-9a-f]{16}\.safetensors")


def shard_name(rank: int, number: int, token: str) -> str:
    return f"rank{rank:05}-{number:03}-{token}.safetensors"


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A new folder, on the same file system, for the files of the next checkpoint at `path`."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise FileExistsError(
            f"cannot write {path}: it is a file, and the ranks of a process group write a folder, "
            "which cannot replace it atomically"
        )
    with workspace(target if target.exists() else target.parent) as folder:
        (draft := folder / "draft").mkdir()
        yield draft


def commit(path: Path, draft: Path, index: dict[str, Any]) -> None:
    """The draft has the files, synced. A kill leaves either checkpoint, and never a mixture."""
    import filelock
    import xxhash

    body = json.dumps(index, allow_nan=False, separators=(",", ":"))
    checksum = xxhash.xxh3_64_hexdigest(body.encode())
    text = f'{{"emberjit":"{KIND} {VERSION}","checksum":"{checksum}","index":{body}}}'
    if len(text) > MAX_DOCUMENT:
        raise ValueError(f"the index takes {len(text):,} bytes, and the limit is {MAX_DOCUMENT:,}")
    with (draft / INDEX).open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file)
    sync_folder(draft)
    target = Path(os.path.realpath(path))
    if not target.exists():
        draft.rename(target)
        return sync_folder(target.parent)
    # Another job that saves here would take these files for stale ones.
    with filelock.FileLock(target / _LOCK):
        for name in index["files"]:
            (draft / name).rename(target / name)
        sync_folder(target)
        (draft / INDEX).replace(target / INDEX)
        sync_folder(target)
        for stale in target.iterdir():
            if _SHARD.fullmatch(stale.name) and stale.name not in index["files"]:
                with contextlib.suppress(OSError):
                    stale.unlink()
    return None


class Shards:
    """The entries of several files, as if those were one. Only what is read is verified."""

    def __init__(self, files: list[Entries]) -> None:
        self._files, self._starts = files, [0]
        self.spans: dict[str, Span] = {}
        for file in files:
            start = self._starts[-1]
            self.spans |= {name: Span(start + at, size) for name, (at, size) in file.spans.items()}
            self._starts.append(start + max(map(sum, [file.header, *file.spans.values()])))

    def verify(self, names: Iterable[str | None]) -> None:
        wanted = set(names)
        for file in self._files:
            file.verify(wanted)

    def fill(self, targets: Iterable[tuple[Span, torch.Tensor]]) -> None:
        shares = collections.defaultdict(list)
        for span, target in targets:
            if span.size:
                n = bisect.bisect_right(self._starts, span.start) - 1
                shares[n].append((Span(span.start - self._starts[n], span.size), target))
        for n, share in shares.items():
            self._files[n].fill(share)


def open_folder(path: Path, stack: contextlib.ExitStack) -> tuple[int, list[tuple[Any, Tensors]]]:
    """Its version, and each rank's document and tensors. The stack closes the files."""
    if not (path / INDEX).is_file():
        raise FileError(path, f"it is a folder with no {INDEX}, and so no checkpoint")
    with blaming(path / INDEX):
        version, index = _read_index(path / INDEX)
        return version, _open_ranks(path, path, index, stack)


def require_complete(path: Path, draft: Path, index: Any) -> None:
    """Read a draft as a restore will, so that it replaces nothing unless every shard is in it."""
    with contextlib.ExitStack() as stack, blaming(path):
        gaps = Source(_open_ranks(path, draft, index, stack)).incomplete()
    if gaps:
        listed = ", ".join(f"'{box}' of {name!r}" for name, box in gaps.items())
        raise ValueError(f"cannot write {path}: no rank has the slice {listed}")


def _open_ranks(
    path: Path, folder: Path, index: Any, stack: contextlib.ExitStack
) -> list[tuple[Any, Tensors]]:
    listed = field(index, "files", dict)
    if strays := [name for name in listed if not _SHARD.fullmatch(name)]:
        raise Malformed(f"{reprlib.repr(strays[0])} is not the name of a file of shards")
    if missing := [name for name in listed if not (folder / name).exists()]:
        raise FileError(path, f"these files of shards are missing: {', '.join(missing)}")
    files = [stack.enter_context(contextlib.closing(Entries(folder / name))) for name in listed]
    for file, record in zip(files, listed.values()):
        texts = [expect(one, str, "a checksum") for one in field(record, "checksums", list)]
        if not all(re.fullmatch("[0-9a-f]{16}", text) for text in texts):
            raise Malformed("a checksum is not 16 hexadecimal digits")
        file.expect([int(text, 16) for text in texts])
    shards, ranks = Shards(files), []
    for one in field(index, "ranks", list):
        tensors = Tensors(shards, field(one, "memories", list), field(one, "tensors", dict))
        ranks.append((one.get("content"), tensors))
    if not ranks:
        raise Malformed("it lists no rank")
    return ranks


def _read_index(path: Path) -> tuple[int, Any]:
    import xxhash

    if (size := path.stat().st_size) > MAX_DOCUMENT:
        raise FileError(path, f"it has {size:,} bytes, and the limit is {MAX_DOCUMENT:,}")
    text = path.read_bytes()
    whole = parse_json(text)
    _, version = check_label(path, field(whole, "emberjit", str), {KIND: VERSION})
    body = text.rstrip().partition(b',"index":')[2][:-1]
    if xxhash.xxh3_64_hexdigest(body) != whole.get("checksum"):
        raise FileError(path, "it is corrupt: it does not match its checksum")
    return version, whole.get("index")
