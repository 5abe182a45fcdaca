"""The named runs of bytes in a safetensors file, and their checksums.

The library writes the file, and parses and validates its header. It can only read a tensor into new
memory or map the whole file, so the bytes are taken here, a block at a time and on several threads:
restoring in place then needs no memory, and nothing that is loaded depends on the file afterwards.
"""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import torch

from emberjit.saving._fields import FileError, dtype_name

T = TypeVar("T")

CHECKSUMS = "emberjit.checksums"
BLOCK = 8 << 20
MAX_HEADER = 100_000_000
_MAX_THREADS = 8
_SHRUNK = "it was truncated while it was being read"
_Block = ctypes.c_char * BLOCK
# Windows reads only at a file's one position.
_position = threading.Lock()

# What every tool that opens safetensors files knows.
CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
    **{torch.bool: "BOOL", torch.complex64: "C64"},
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


class Span(NamedTuple):
    """Bytes of a file."""

    start: int
    size: int

    def blocks(self) -> list[Span]:
        return [Span(self.start + n, min(BLOCK, self.size - n)) for n in range(0, self.size, BLOCK)]


def write_entries(path: Path, entries: Mapping[str, torch.Tensor], labels: dict[str, str]) -> None:
    """Write contiguous CPU tensors with dtypes in `CODES`."""
    import safetensors

    # The library wants an address even for no bytes.
    nothing = ctypes.c_int64()
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype_name(tensor.dtype),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr() or ctypes.addressof(nothing),
            data_len=tensor.nbytes,
        )
        for name, tensor in entries.items()
    }
    try:
        safetensors.serialize_file(specs, path, labels)
    except safetensors.SafetensorError as error:
        found = re.search(r"os error (\d+)|code: (\d+)", str(error))
        raise OSError(int(found[1] or found[2]) if found else errno.EIO, str(error)) from error


class Entries:
    """An open safetensors file. `spans` is in the order of the file."""

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path = path
        self.labels: dict[str, str] = {}
        self.spans: dict[str, Span] = {}
        self.types: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        self._unverified: dict[str | None, list[tuple[Span, int]]] = {}
        # The library opens the path itself, and a save may replace the file in between.
        while True:
            if not stat.S_ISREG(path.stat().st_mode):
                raise FileError(path, "it is a folder" if path.is_dir() else "it is no plain file")
            self.file: BinaryIO = path.open("r+b") if writable else path.open("rb")
            try:
                self._read_header()
                if os.path.samestat(os.fstat(self.file.fileno()), path.stat()):
                    return
            except BaseException:
                self.close()
                raise
            self.close()

    def close(self) -> None:
        self.file.close()

    def _read_header(self) -> None:
        import safetensors

        start = self.file.read(9)
        position = 8 + int.from_bytes(start[:8], "little")
        self.header, self.spans, self.types = Span(0, position), {}, {}
        try:
            opened: Any = safetensors.safe_open(self.path, "numpy", backend="pread")
        except safetensors.SafetensorError as error:
            raise FileError(self.path, _diagnosis(start, error)) from error
        with opened:
            self.labels = opened.metadata() or {}
            for name in opened.offset_keys():
                entry = opened.get_slice(name)
                dtype, shape = _DTYPES.get(entry.get_dtype()), tuple(entry.get_shape())
                if dtype is None:
                    raise FileError(self.path, "it is a safetensors file, but not emberjit's")
                self.types[name] = dtype, shape
                self.spans[name] = Span(position, math.prod(shape) * dtype.itemsize)
                position += self.spans[name].size

    def read(self, span: Span) -> bytes:
        self.file.seek(span.start)
        return self.file.read(span.size)

    def blocks(self) -> list[tuple[str | None, Span]]:
        """What has a checksum, in order: the header, and each block of each entry but theirs."""
        named = [(name, span) for name, span in self.spans.items() if name != CHECKSUMS]
        return [
            (None, self.header),
            *((name, one) for name, span in named for one in span.blocks()),
        ]

    def expect(self, sums: Sequence[int]) -> None:
        """Take the checksum of each block, and verify the header's."""
        blocks = self.blocks()
        if len(sums) != len(blocks):
            raise FileError(self.path, "it is corrupt: it has not one checksum for each block")
        for (name, block), one in zip(blocks, sums):
            self._unverified.setdefault(name, []).append((block, one))
        self.verify([None])

    def verify(self, names: Iterable[str | None]) -> None:
        """Compare those of the entries that are here with their checksums, unless that is done."""
        chosen = [(name, *one) for name in names for one in self._unverified.get(name, ())]
        found = self.checksums([block for _, block, _ in chosen])
        for (name, _, expected), actual in zip(chosen, found):
            if actual != expected:
                what = "its header" if name is None else repr(name)
                raise FileError(self.path, f"it is corrupt: {what} does not match its checksum")
        for name, _, _ in chosen:
            self._unverified.pop(name, None)

    def checksums(self, blocks: Sequence[Span]) -> list[int]:
        """Neighbouring blocks are mapped together, and no more than a block's worth at a time."""
        import xxhash

        # Touching a mapped page past the end of a file would kill the process.
        if blocks and max(map(sum, blocks)) > os.fstat(self.file.fileno()).st_size:
            raise FileError(self.path, _SHRUNK)
        sums = [0] * len(blocks)

        def hash_window(window: list[int]) -> None:
            first, end = blocks[window[0]].start, sum(blocks[window[-1]])
            base = first - first % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(self.file.fileno(), end - base, offset=base, access=mmap.ACCESS_READ)
            with mapped, memoryview(mapped) as data:
                for n in window:
                    start, size = blocks[n]
                    sums[n] = xxhash.xxh3_64_intdigest(data[start - base : start - base + size])

        _share_out(hash_window, _windows(blocks))
        return sums

    def fill(self, targets: Iterable[tuple[Span, torch.Tensor]]) -> None:
        """Copy each span to the memory at which a CPU tensor starts."""
        pairs, blocks, addresses = list(targets), [], []
        for span, tensor in pairs:
            room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
            assert tensor.is_cpu and (span.size <= room or not span.size)
            for block in span.blocks():
                blocks.append(block)
                addresses.append(tensor.data_ptr() + block.start - span.start)

        def read_window(window: list[int]) -> None:
            for n in window:
                start, size = blocks[n]
                memory = memoryview(_Block.from_address(addresses[n])).cast("B")[:size]
                while memory:
                    if not (count := self._read_into(memory, start + size - len(memory))):
                        raise FileError(self.path, _SHRUNK)
                    memory = memory[count:]

        _share_out(read_window, _windows(blocks))

    def _read_into(self, memory: memoryview, start: int) -> int:
        if sys.platform != "win32":
            return os.preadv(self.file.fileno(), [memory], start)
        with _position:
            self.file.seek(start)
            return self.file.readinto(memory)


def _windows(blocks: Sequence[Span]) -> list[list[int]]:
    """The numbers of the blocks, in the order of the file, in runs that span a block at most."""
    windows: list[list[int]] = []
    for n in sorted(range(len(blocks)), key=blocks.__getitem__):
        if not windows or sum(blocks[n]) - blocks[windows[-1][0]].start > BLOCK:
            windows.append([])
        windows[-1].append(n)
    return windows


def _share_out(work: Callable[[T], None], items: Sequence[T]) -> None:
    """The threads take the items in turn, so a disk is read from start to end."""
    waiting = iter(items)
    threads = min(torch.get_num_threads(), _MAX_THREADS, len(items))
    together([lambda: list(map(work, waiting))] * threads)


def together(jobs: Sequence[Callable[[], object]]) -> None:
    """Run jobs at once, and wait for all. An executor would refuse a save as Python exits."""
    errors: list[BaseException] = []

    def guarded(job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:
            errors.append(error)

    threads = []
    for job in jobs[1:]:
        thread = threading.Thread(target=guarded, args=(job,))
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # from Python 3.12 on, no thread starts during shutdown
            guarded(job)
    for job in jobs[:1]:
        guarded(job)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _diagnosis(start: bytes, error: Exception) -> str:
    if not start:
        return "it is empty"
    if start[8:] != b"{":
        if start.startswith((b"PK\x03\x04", b"\x80")):
            return "it is a zip or pickle file, such as torch.save writes, and not emberjit's"
        if start.startswith(b"version h"):
            return "it is a Git LFS pointer, and not the file itself"
        return "it is truncated" if len(start) < 9 else "it is not a safetensors file"
    if (length := int.from_bytes(start[:8], "little")) > MAX_HEADER:
        return f"it is corrupt, or its header of {length:,} bytes is over the limit, {MAX_HEADER:,}"
    return f"it is truncated or corrupt ({error})"
