"""The file of a checkpoint or a program: safetensors that hold a JSON document and named tensors.

`docs/file-format.md` has the layout. Checksums cover every byte, and are of the file as it was
written rather than of the tensors, which another thread may be changing.
"""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from emberjit.saving._atomic import PathLike, locate, replacing
from emberjit.saving._entries import BLOCK, Entries, Span, together, write_entries
from emberjit.saving._fields import FileError, Malformed, blaming, field
from emberjit.saving._packing import Packed, pack
from emberjit.saving._unpacking import Record, Tensors

MAX_DOCUMENT = 512 << 20

DOCUMENT, CHECKSUMS = "emberjit.document", "emberjit.checksums"


def write(
    path: PathLike, kind: str, version: int, document: Any, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Replace a file atomically. The document is strict JSON, such as `_values.encode` gives."""
    commit(locate(path), kind, version, prepare(document, pack(tensors)))


def prepare(document: Any, packed: Packed) -> dict[str, torch.Tensor]:
    """All the entries of a file, with room for the checksums."""
    whole = {"content": document, "memories": packed.memories, "tensors": packed.tensors}
    text = bytearray(json.dumps(whole, allow_nan=False, separators=(",", ":")), "ascii")
    if len(text) > MAX_DOCUMENT:
        raise ValueError(
            f"what is not in tensors takes {len(text):,} bytes, and the limit is {MAX_DOCUMENT:,}"
        )
    entries = packed.entries | {DOCUMENT: torch.frombuffer(text, dtype=torch.uint8)}
    count = 1 + sum(-(-tensor.nbytes // BLOCK) for tensor in entries.values())
    return entries | {CHECKSUMS: torch.zeros(count, dtype=torch.int64, device="cpu")}


def commit(path: Path, kind: str, version: int, entries: Mapping[str, torch.Tensor]) -> None:
    with replacing(path) as draft:
        write_entries(draft, entries, {"format": "pt", "emberjit": f"{kind} {version}"})
        with contextlib.closing(Entries(draft, writable=True)) as written:
            file, blocks = written.file, [block for _, block in _blocks(written)]
            sums: list[int] = []
            # Hashing takes the processor while syncing waits for the disk.
            together([lambda: sums.extend(written.checksums(blocks)), lambda: os.fsync(file)])
            file.seek(written.spans[CHECKSUMS].start)
            file.write(struct.pack(f"<{len(sums)}Q", *sums))
            file.flush()
            os.fsync(file)


def _blocks(entries: Entries) -> list[tuple[str | None, Span]]:
    """What has a checksum, in order: the header, and each block of each other entry."""
    named = [(name, span) for name, span in entries.spans.items() if name != CHECKSUMS]
    return [(None, entries.header), *((name, one) for name, span in named for one in span.blocks())]


class Reader:
    """An open file whose header and document are sound. `newest` has the kinds to accept.

    `kind`, `version`, `document` and `records` cost no reading of tensors. Whatever is wrong with
    the file raises `FileError`, and so does `Malformed` inside a `with` block on the reader.
    """

    def __init__(self, path: PathLike, newest: Mapping[str, int]) -> None:
        self.path = locate(path)
        self._entries = Entries(self.path)
        try:
            with blaming(self.path):
                self.kind, self.version = self._identify(newest)
                whole = self._read_document()
                memories, records = field(whole, "memories", list), field(whole, "tensors", dict)
                self._tensors = Tensors(self._entries, memories, records)
        except BaseException:
            self.close()
            raise
        self.document: Any = whole.get("content")
        self.records: dict[str, Record] = self._tensors.records

    def _identify(self, newest: Mapping[str, int]) -> tuple[str, int]:
        if (label := self._entries.labels.get("emberjit")) is None:
            raise FileError(self.path, "it is a safetensors file, but not emberjit's")
        kind, _, version = label.partition(" ")
        if not (version.isascii() and version.isdigit() and len(version) < 10 and int(version)):
            raise Malformed(f"its label is {reprlib.repr(label)}")
        if kind not in newest:
            wanted = " or a ".join(newest)
            raise FileError(self.path, f"it is an emberjit {kind[:40]}, and not a {wanted}")
        if int(version) > newest[kind]:
            raise FileError(
                self.path,
                f"its format is version {version}, and this emberjit reads up to {newest[kind]}: "
                "upgrade emberjit",
            )
        return kind, int(version)

    def _read_document(self) -> Any:
        spans = self._entries.spans
        if DOCUMENT not in spans or CHECKSUMS not in spans:
            raise FileError(self.path, "it is corrupt: its document or its checksums are missing")
        if (size := spans[DOCUMENT].size) > MAX_DOCUMENT:
            raise FileError(
                self.path, f"its document has {size:,} bytes, and the limit is {MAX_DOCUMENT:,}"
            )
        blocks = _blocks(self._entries)
        if spans[CHECKSUMS].size != 8 * len(blocks):
            raise FileError(self.path, "it is corrupt: it has not one checksum for each block")
        sums = struct.unpack(f"<{len(blocks)}Q", self._entries.read(spans[CHECKSUMS]))
        self._unchecked = [(name, block, one) for (name, block), one in zip(blocks, sums)]
        self._check({None, DOCUMENT})
        try:
            return json.loads(self._entries.read(spans[DOCUMENT]), parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"its document is not JSON: {error}") from error

    def verify(self) -> None:
        """Compare all that has not yet been compared with its checksum."""
        self._check({name for name, _, _ in self._unchecked})

    def _check(self, names: set[str | None]) -> None:
        chosen = [one for one in self._unchecked if one[0] in names]
        found = self._entries.checksums([block for _, block, _ in chosen])
        for (name, _, expected), actual in zip(chosen, found):
            if actual != expected:
                what = "its header" if name is None else repr(name)
                raise FileError(self.path, f"it is corrupt: {what} does not match its checksum")
        self._unchecked = [one for one in self._unchecked if one[0] not in names]

    def load(
        self, names: Iterable[str] | None = None, *, on_saved_devices: bool = False
    ) -> dict[str, torch.Tensor]:
        """Tensors, by default all, on the CPU or on their own devices where the machine has those.

        Those of one call share memory, and are one object, as they were when they were saved.
        """
        self.verify()
        with blaming(self.path):
            return self._tensors.load(self.records if names is None else names, on_saved_devices)

    def copy_into(self, targets: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Overwrite tensors that have the stored shapes, mostly with no memory in between."""
        self.verify()
        with blaming(self.path):
            self._tensors.copy_into(targets)

    def close(self) -> None:
        self._entries.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, Malformed):
            with blaming(self.path):
                raise error


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds {constant}")
