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

from emberjit.saving._atomic import PathLike, locate, replacing, require_file_name
from emberjit.saving._entries import BLOCK, CHECKSUMS, Entries, together, write_entries
from emberjit.saving._fields import FileError, Malformed, blaming, field
from emberjit.saving._packing import Packed, pack
from emberjit.saving._unpacking import Placement, Record, Tensors

MAX_DOCUMENT = 512 << 20

DOCUMENT = "emberjit.document"


def write(
    path: PathLike, kind: str, version: int, document: Any, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Replace a file atomically. The document is strict JSON, such as `_values.encode` gives."""
    located = locate(path)
    require_file_name(path)
    commit(located, kind, version, prepare(document, pack(tensors)))


def prepare(document: Any, packed: Packed) -> dict[str, torch.Tensor]:
    """All the entries of a file, with room for the checksums."""
    whole = {"content": document, "memories": packed.memories, "tensors": packed.tensors}
    whole["torch"] = str(torch.__version__)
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
            file, blocks = written.file, [block for _, block in written.blocks()]
            sums: list[int] = []
            # Hashing takes the processor while syncing waits for the disk.
            together([lambda: sums.extend(written.checksums(blocks)), lambda: os.fsync(file)])
            file.seek(written.spans[CHECKSUMS].start)
            file.write(struct.pack(f"<{len(sums)}Q", *sums))
            file.flush()
            os.fsync(file)


def check_label(path: Path, label: str, newest: Mapping[str, int]) -> tuple[str, int]:
    """The kind and the version that a label gives, if this emberjit can read those."""
    kind, _, version = label.partition(" ")
    is_number = version.isascii() and version.isdigit() and len(version) < 10
    if not (kind.isalpha() and is_number and int(version)):
        raise Malformed(f"its label is {reprlib.repr(label)}")
    if kind not in newest:
        raise FileError(path, f"it is an emberjit {kind[:40]}, and not a {' or a '.join(newest)}")
    if int(version) > newest[kind]:
        raise FileError(
            path,
            f"its format is version {version}, and this emberjit reads up to {newest[kind]}: "
            "upgrade emberjit",
        )
    return kind, int(version)


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"its document is not JSON: {error}") from error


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
                if (label := self._entries.labels.get("emberjit")) is None:
                    raise FileError(self.path, "it is a safetensors file, but not emberjit's")
                self.kind, self.version = check_label(self.path, label, newest)
                whole = self._read_document()
                memories, records = field(whole, "memories", list), field(whole, "tensors", dict)
                self.tensors = Tensors(self._entries, memories, records)
        except BaseException:
            self.close()
            raise
        self.document: Any = whole.get("content")
        self.torch_version: object = whole.get("torch")
        self.records: dict[str, Record] = self.tensors.records

    def _read_document(self) -> Any:
        spans = self._entries.spans
        if DOCUMENT not in spans or CHECKSUMS not in spans:
            raise FileError(self.path, "it is corrupt: its document or its checksums are missing")
        if (size := spans[DOCUMENT].size) > MAX_DOCUMENT:
            raise FileError(
                self.path, f"its document has {size:,} bytes, and the limit is {MAX_DOCUMENT:,}"
            )
        sums = self._entries.read(spans[CHECKSUMS])
        self._entries.expect(struct.unpack_from(f"<{len(sums) // 8}Q", sums))
        self._entries.verify([DOCUMENT])
        return parse_json(self._entries.read(spans[DOCUMENT]))

    def load(
        self, names: Iterable[str] | None = None, device: Placement | None = None
    ) -> dict[str, torch.Tensor]:
        """Tensors, by default all and on the CPU.

        Those of one call share memory, and are one object, as they were when they were saved.
        """
        with blaming(self.path):
            chosen = self.records if names is None else names
            return self.tensors.load(chosen, device or torch.device("cpu"))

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
