"""The processes that save or restore one checkpoint together, and their writing of its folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from emberjit.saving import _folders
from emberjit.saving._entries import Entries, write_entries
from emberjit.saving._packing import Packed

T = TypeVar("T")

# torch's writer has a whole file in memory, twice.
_FILE_SIZE = 512 << 20

# For each default group, another of the same ranks.
_background_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Ranks:
    """Those of the default process group, or just this process.

    A background save talks over a group of its own, since training goes on using the others.
    """

    def __init__(self, background: bool = False) -> None:
        self.are_grouped = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (
            (dist.get_rank(), dist.get_world_size()) if self.are_grouped else (0, 1)
        )
        self.group = None
        if self.are_grouped and background:
            if dist.group.WORLD not in _background_groups:
                _background_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
            self.group = _background_groups[dist.group.WORLD]

    def each(self, work: Callable[[], T]) -> list[T]:
        """The result of each rank. If any fails all raise, so that none waits for the others."""
        if not self.are_grouped:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            mine: tuple[Any, Any] = work(), None
        except Exception as error:
            dist.all_gather_object(outcomes, (None, _portable(error)), self.group)
            raise
        dist.all_gather_object(outcomes, mine, self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                failure.add_note(f"This happened on rank {rank}.")
                raise failure
        return [result for result, _ in outcomes]

    def all(self, work: Callable[[], T]) -> T:
        """This rank's result, once every rank has one."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """The result of work that only the first rank does."""
        result: Any = self.each(lambda: work() if self.rank == 0 else None)[0]
        return result  # type: ignore[no-any-return]


def _portable(error: Exception) -> Exception:
    """It must survive the trip to other ranks, and one with unusual arguments may not."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def write_folder(ranks: Ranks, path: Path, document: Any, packed: Packed) -> None:
    """Bytes that several ranks have under one name, as replicas do, are written by one of them."""
    digests = ranks.each(lambda: {name: _digest(one) for name, one in packed.entries.items()})
    names: dict[str, str] = {}
    for name, digest in digests[ranks.rank].items():
        first = next(n for n, theirs in enumerate(digests) if theirs.get(name) == digest)
        is_first_use = not any(name in theirs for theirs in digests[:first])
        names[name] = name if is_first_use else f"emberjit.rank{first}/{name}"
    entries = {names[name]: tensor for name, tensor in packed.entries.items()}
    memories = [[names[name], *place] for name, *place in packed.memories]
    record = {"content": document, "memories": memories, "tensors": packed.tensors}
    with contextlib.ExitStack() as stack:
        draft, token = ranks.first(
            lambda: (stack.enter_context(_folders.drafting(path)), secrets.token_hex(8))
        )
        own = draft / str(ranks.rank)
        ranks.all(lambda: _make_own_folder(own, path))
        _write_shards(ranks, own, entries)
        results = ranks.each(lambda: (_collect(own, ranks.rank, token), record))
        files = {name: file for listed, _ in results for name, file in listed.items()}

        def commit() -> None:
            index: dict[str, Any] = {"files": files, "ranks": [one for _, one in results]}
            index["torch"] = str(torch.__version__)
            _folders.require_complete(path, draft, index)
            _folders.commit(path, draft, index)
            stack.close()

        ranks.first(commit)


def _digest(tensor: torch.Tensor) -> tuple[Any, ...]:
    import xxhash

    flat = tensor.as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8).numpy().data if tensor.numel() else b""
    return str(tensor.dtype), tuple(tensor.shape), xxhash.xxh3_128_digest(data)


def _make_own_folder(folder: Path, path: Path) -> None:
    if not folder.parent.is_dir():
        raise OSError(f"cannot write {path}: it must be on a file system that all ranks share")
    folder.mkdir()


def _write_shards(ranks: Ranks, folder: Path, entries: Mapping[str, torch.Tensor]) -> None:
    if not ranks.are_grouped:
        return write_entries(folder / "all.safetensors", entries, {"format": "pt"})
    from torch.distributed.checkpoint import api, hf_storage, state_dict_saver

    # Each rank's entries are spread over files by number. Those that ranks share agree on theirs.
    numbers: dict[str, int] = {}
    for sizes in ranks.each(lambda: {name: one.nbytes for name, one in entries.items()}):
        total = 0
        for name, size in sizes.items():
            numbers.setdefault(name, 1 + total // _FILE_SIZE)
            total += size
    writer = hf_storage.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    try:
        state_dict_saver.save(dict(entries), storage_writer=writer, process_group=ranks.group)
    except api.CheckpointException as failure:
        # That class is no Exception, and hides the cause from `except OSError`.
        rank, (error, _) = min(failure.failures.items())
        error.add_note(f"This happened on rank {rank}.")
        raise error from None
    return None


def _collect(folder: Path, rank: int, token: str) -> dict[str, Any]:
    """Sync a rank's files, and move them up under their final names."""
    files = {}
    for n, written in enumerate(sorted(folder.glob("*.safetensors"))):
        name = _folders.shard_name(rank, n, token)
        with contextlib.closing(Entries(written, writable=True)) as entries:
            os.fsync(entries.file)
            sums = entries.checksums([block for _, block in entries.blocks()])
        files[name] = {"checksums": [f"{one:016x}" for one in sums]}
        written.chmod(folder.stat().st_mode & 0o666)
        written.rename(folder.parent / name)
    folder.rmdir()
    return files
