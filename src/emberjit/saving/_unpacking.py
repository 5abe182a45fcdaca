"""From a file's records back to tensors. No record is trusted, and each tensor owns its memory."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from emberjit.ir import torch_private
from emberjit.saving._entries import Span
from emberjit.saving._fields import Malformed, dtype_named, expect, field, natural, sizes
from emberjit.saving._packing import (
    COMPRESSED,
    QUANTIZED,
    as_bits,
    extent,
    keeps_gaps,
    may_overlap_itself,
)

_FLAGS = "conj", "neg", "requires_grad", "parameter"
_SIGNED = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_SIGNED |= {torch.int16, torch.int8}
# Nothing copies these, and so nothing changes one in place.
SUB_BYTE = {dtype for dtype, (count, _) in QUANTIZED.items() if count > 1}
_CPU = torch.device("cpu")

# A device, or what gives one for the device that a tensor was saved on.
Placement = torch.device | Callable[[torch.device], torch.device]


class Store(Protocol):
    """The entries of a file, or of a folder of files."""

    spans: dict[str, Span]

    def verify(self, names: Iterable[str | None]) -> None: ...
    def fill(self, targets: Iterable[tuple[Span, torch.Tensor]]) -> None: ...


class _Layout(NamedTuple):
    extent: int
    is_row_major: bool
    may_be_alone: bool


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> _Layout:
    """A model has many tensors, and few shapes."""
    lengths = [max(size, 1) for size in shape]
    if len(strides) != len(shape) or (math.prod(lengths) | extent(shape, strides)) >> 58:
        raise Malformed(f"no dense tensor has the shape {shape} and the strides {strides}")
    return _Layout(
        extent(shape, strides),
        all(stride == math.prod(lengths[n + 1 :]) for n, stride in enumerate(strides)),
        keeps_gaps(shape, strides) and not may_overlap_itself(shape, strides),
    )


class Record(NamedTuple):
    """A stored tensor. It has a memory, or parts, or is a meta tensor and has neither."""

    kind: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    strides: tuple[int, ...]
    memory: int | None
    # In elements. None if the memory is this tensor's alone, in row-major order.
    offset: int | None
    parts: dict[str, Record]
    json: dict[str, Any]

    def flag(self, name: str) -> bool:
        return field(self.json, name, bool, False)

    @property
    def has_flags(self) -> bool:
        return not self.json.keys().isdisjoint(_FLAGS)

    @property
    def is_plain(self) -> bool:
        """Whether it is what `torch.empty` makes, and shares its memory with no other."""
        if self.memory is None or self.offset is not None or self.has_flags:
            return False
        return _layout(self.shape, self.strides).is_row_major

    def dense_parts(self) -> Iterator[Record]:
        return iter(self.parts.values() if self.parts else (self,))


class Tensors:
    """The tensors of an open file. Names of one tensor have one record."""

    def __init__(self, entries: Store, memories: list[Any], records: dict[str, Any]) -> None:
        self.entries = entries
        self.spans = [self._span(memory) for memory in memories]
        self._entry_names = [memory[0] for memory in memories]
        ordered = sorted(span for span in self.spans if span.size)
        if any(sum(one) > following.start for one, following in itertools.pairwise(ordered)):
            raise Malformed("two of its memories overlap")
        self._users: dict[int, list[Record]] = collections.defaultdict(list)
        self.records: dict[str, Record] = {}
        for name, json in records.items():
            try:
                self.records[name] = self._parse(json, is_part=False)
            except Malformed as error:
                raise Malformed(f"the tensor {name!r}: {error}") from error.__cause__

    def _span(self, memory: object) -> Span:
        listed = expect(memory, list, "a memory")
        if len(listed) != 3 or expect(listed[0], str, "an entry's name") not in self.entries.spans:
            raise Malformed(f"the memory {reprlib.repr(memory)} is in no entry")
        entry = self.entries.spans[listed[0]]
        start, size = natural(listed[1], "a memory's start"), natural(listed[2], "a memory's size")
        if start + size > entry.size:
            raise Malformed(f"a memory leaves the entry {listed[0]!r}")
        return Span(entry.start + start, size)

    def _parse(self, json: Any, is_part: bool) -> Record:
        if "same" in expect(json, dict, "its record") and not is_part:
            if (same := self.records.get(field(json, "same", str))) is None:
                raise Malformed("it is the same as a tensor that is not there")
            return same
        kind, dtype = field(json, "kind", str, "dense"), dtype_named(json.get("dtype"))
        shape = () if kind in ("nested", "jagged") else sizes(json, "shape")
        if kind not in ("dense", "sparse_coo") and math.prod(max(n, 1) for n in shape) >> 58:
            raise Malformed(f"its shape {shape} is too large")
        try:
            device = torch.device(field(json, "device", str)) if "device" in json else _CPU
        except (RuntimeError, UnicodeError) as error:
            raise Malformed(f"it is on an unknown device: {error}") from error
        if not json.keys().isdisjoint(_FLAGS):
            _check_flags(json, dtype)
        if kind != "dense":
            if is_part or kind not in _BUILDERS:
                raise Malformed(f"it is of the unknown kind {reprlib.repr(kind)}")
            parts = {n: self._parse(one, True) for n, one in field(json, "parts", dict).items()}
            return Record(kind, dtype, shape, device, (), None, None, parts, json)
        strides = sizes(json, "strides")
        layout = _layout(shape, strides)
        if dtype in QUANTIZED:
            raise Malformed(f"no dense tensor is of {dtype}")
        if device.type == "meta":
            return Record(kind, dtype, shape, device, strides, None, None, {}, json)
        memory = natural(json.get("memory"), "its memory")
        offset = natural(json["offset"], "its offset") if "offset" in json else None
        record = Record(kind, dtype, shape, device, strides, memory, offset, {}, json)
        self._check_place(record, layout, memory)
        return record

    def _check_place(self, record: Record, layout: _Layout, memory: int) -> None:
        if memory >= len(self.spans):
            raise Malformed("its memory is not there")
        shape, strides, size = record.shape, record.strides, self.spans[memory].size
        users = self._users[memory]
        if record.offset is None:
            fits = math.prod(shape) * record.dtype.itemsize == size and not users
            fits = fits and layout.may_be_alone
        else:
            fits = (record.offset + layout.extent) * record.dtype.itemsize <= size
            if users:
                fits = fits and users[0].offset is not None and users[0].device == record.device
        if not fits:
            raise Malformed(f"the shape {shape} and strides {strides} do not fit its {size} bytes")
        users.append(record)

    def verify(self, names: Iterable[str]) -> None:
        parts = (part for name in names for part in self.records[name].dense_parts())
        held = (self._entry_names[part.memory] for part in parts if part.memory is not None)
        self.entries.verify(dict.fromkeys(held))

    def load(
        self,
        names: Iterable[str],
        device: Placement = _CPU,
        memories: dict[int, torch.Tensor] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Calls that share `memories` give shared tensors."""
        records = {name: self.records[name] for name in names}
        self.verify(records)
        memories = {} if memories is None else memories
        parts = [part for record in records.values() for part in record.dense_parts()]
        with torch.inference_mode(False), torch.no_grad(), torch_private.DisableOverrides():
            new = {
                n: torch.empty(self.spans[n].size, dtype=torch.uint8, device="cpu")
                for n in dict.fromkeys(part.memory for part in parts)
                if n is not None and n not in memories
            }
            self.entries.fill((self.spans[n], memory) for n, memory in new.items())
            for n, memory in new.items():
                # torch counts on a bool being 0 or 1, when it sizes a masked selection for one.
                if all(user.dtype is torch.bool for user in self._users[n]):
                    memory.clamp_(max=1)
                saved_on = self._users[n][0].device
                memories[n] = memory.to(device(saved_on) if callable(device) else device)
            made: dict[int, torch.Tensor] = {}
            for name, record in records.items():
                if id(record) not in made:
                    made[id(record)] = _make(name, record, memories)
        return {name: made[id(record)] for name, record in records.items()}

    def load_part(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        """A box of a dense tensor, for which only its rows are read if they lie together."""
        record = self.records[name]
        if not record.is_plain or record.memory is None or record.dtype is torch.bool:
            return self.load([name])[name].detach()[index]
        self.verify([name])
        first, shape = index[0].start, (index[0].stop - index[0].start, *record.shape[1:])
        rows = torch.empty(shape, dtype=record.dtype, device="cpu")
        start = self.spans[record.memory].start + first * (rows.nbytes // len(rows))
        self.entries.fill([(Span(start, rows.nbytes), rows)])
        return rows[:, *index[1:]]

    def copy_into(self, targets: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Overwrite dense tensors that have the stored shapes, mostly with no memory in between."""
        self.verify(name for name, _ in targets)
        direct = []
        with torch.inference_mode(), torch_private.DisableOverrides():
            for name, target in targets:
                if (span := self._direct_span(self.records[name], target)) is not None:
                    direct.append((span, target))
                else:
                    overwrite(target, self.load([name])[name])
            # Tied tensors would be copied once for each name.
            unique = {(span, target.data_ptr()): (span, target) for span, target in direct}
            self.entries.fill(unique.values())
            torch_private.increment_versions([one for _, one in direct if not one.is_inference()])

    def _direct_span(self, record: Record, target: torch.Tensor) -> Span | None:
        """The bytes of the file that are just what the target's memory should hold."""
        if (
            record.memory is None
            or (record.dtype, record.shape) != (target.dtype, target.shape)
            or not (target.is_cpu and target.layout is torch.strided and target.is_contiguous())
            or (target.is_conj() or target.is_neg() or target.dtype is torch.bool)
        ):
            return None
        span = self.spans[record.memory]
        if record.offset is None:
            return span
        if record.strides != target.stride() or record.flag("conj") or record.flag("neg"):
            return None
        return Span(span.start + record.offset * target.itemsize, target.nbytes)


def _check_flags(json: Any, dtype: torch.dtype) -> None:
    has_sign = dtype.is_complex or dtype in _SIGNED
    allowed = dtype.is_complex, has_sign, dtype.is_complex or dtype.is_floating_point, True
    for flag, is_allowed in zip(_FLAGS, allowed):
        if field(json, flag, bool, False) and not is_allowed:
            raise Malformed(f"a tensor of {dtype} cannot have {flag!r}")


def overwrite(target: torch.Tensor, value: torch.Tensor) -> None:
    """`copy_`, also for an expanded target and for the dtypes that it does not know."""
    if target.dtype in SUB_BYTE:
        target.data = value
        return
    if target.layout is torch.strided and not target.is_quantized and not target.is_nested:
        if 0 in target.stride():
            index = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            target, value = target[index], value[index]
        if target.dtype is value.dtype and not target.is_conj() and not target.is_neg():
            target, value = as_bits(target), as_bits(value.resolve_conj().resolve_neg())
    elif target.layout in COMPRESSED:
        target.resize_as_sparse_(value)
    target.copy_(value)


def usable(device: torch.device) -> torch.device:
    """The device if this machine has it, or else the CPU."""
    present = None if device.type == "cpu" else torch.accelerator.current_accelerator(True)
    if present is None or present.type != device.type:
        return torch.device("cpu")
    return device if (device.index or 0) < torch.accelerator.device_count() else present


def _make(name: str, record: Record, memories: Mapping[int, torch.Tensor]) -> torch.Tensor:
    try:
        if record.kind == "dense":
            tensor = _dense(record, memories)
        else:
            parts = {key: _dense(part, memories) for key, part in record.parts.items()}
            if any(part.is_meta for part in parts.values()):
                raise ValueError("a part of it has no data")
            # torch calls several of these kinds prototypes, which is no news to who saved one.
            with warnings.catch_warnings(action="ignore"):
                tensor = _BUILDERS[record.kind](record, parts)
            if tensor.dtype != record.dtype or (
                not tensor.is_nested and tensor.shape != record.shape
            ):
                raise ValueError("its parts are of another dtype or shape")
        if record.flag("parameter"):
            return torch.nn.Parameter(tensor, record.flag("requires_grad"))
        return tensor.requires_grad_() if record.flag("requires_grad") else tensor
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        raise Malformed(f"the tensor {name!r} cannot be made: {error}") from error


def _dense(record: Record, memories: Mapping[int, torch.Tensor]) -> torch.Tensor:
    shape, strides, dtype = record.shape, record.strides, record.dtype
    if record.memory is None:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    memory = memories[record.memory]
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    if record.offset is not None:
        tensor.set_(memory.untyped_storage(), record.offset, shape, strides)
        return _lazily(record, tensor)
    tensor.set_(memory.untyped_storage(), 0, shape)  # type: ignore[call-overload]
    if tensor.is_contiguous() and strides == tensor.stride() and not _is_lazy(record):
        return tensor
    laid_out = _lazily(
        record, torch.empty_strided(shape, strides, dtype=dtype, device=memory.device)
    )
    overwrite(laid_out, tensor)
    return laid_out


def _is_lazy(record: Record) -> bool:
    return record.flag("conj") or record.flag("neg")


def _lazily(record: Record, tensor: torch.Tensor) -> torch.Tensor:
    if record.flag("conj"):
        tensor = tensor.conj().detach()
    return torch_private.negated_view(tensor).detach() if record.flag("neg") else tensor


def _coordinates(record: Record, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        _bounded(parts["indices"]),
        parts["values"],
        record.shape,
        device=parts["values"].device,
        is_coalesced=record.flag("coalesced"),
        check_invariants=True,
    )


def _compressed(record: Record, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        _bounded(parts["compressed"]),
        _bounded(parts["plain"]),
        parts["values"],
        record.shape,
        layout=getattr(torch, record.kind),
        device=parts["values"].device,
        check_invariants=True,
    )


def _bounded(part: torch.Tensor) -> torch.Tensor:
    """A part that is read now. Expanded, a few bytes of a file could ask for any amount of work."""
    if part.numel() > 1024 * part.untyped_storage().nbytes() + (1 << 20):
        raise ValueError(f"a part of it is expanded to {part.numel()} elements")
    return part


def _quantized(record: Record, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    values, scales, zeros = (_bounded(parts[key]) for key in ("values", "scales", "zero_points"))
    count, integers = QUANTIZED[record.dtype]
    if values.dtype != integers or values.numel() != -(-math.prod(record.shape) // count):
        raise ValueError("its integers do not fit its shape")
    axis = natural(record.json["axis"], "its axis") if "axis" in record.json else None
    if axis is not None and not scales.shape == zeros.shape == (record.shape[axis],):
        raise ValueError("it has not one scale and one zero point for each channel")
    tensor = torch_private.empty_quantized(record.shape, record.dtype, scales, zeros, axis)
    room = torch.empty(0, dtype=integers, device=scales.device).set_(tensor.untyped_storage())
    room[: values.numel()] = values.reshape(-1)
    return tensor


def _jagged(record: Record, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    values, offsets, lengths = parts["values"], _bounded(parts["offsets"]), parts.get("lengths")
    axis = natural(record.json.get("jagged_dim"), "its jagged dimension")
    if not 0 < axis <= values.dim() or offsets.dim() != 1 or offsets.is_floating_point():
        raise ValueError("its offsets do not fit its values")
    rows, spans = values.shape[axis - 1], offsets.diff() if lengths is None else lengths
    if spans.shape != (len(offsets) - 1,) or not all(
        bool(((numbers >= 0) & (numbers <= rows)).all())
        for numbers in (offsets, spans, offsets[:-1] + spans)
    ):
        raise ValueError("its offsets leave its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, axis)


def _nested(record: Record, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    pieces = list(map(_bounded, parts.values()))
    return torch.nested.nested_tensor(pieces, dtype=record.dtype)


_BUILDERS: dict[str, Callable[[Record, dict[str, torch.Tensor]], torch.Tensor]] = {
    "sparse_coo": _coordinates,
    **{str(layout).removeprefix("torch."): _compressed for layout in COMPRESSED},
    "quantized": _quantized,
    "jagged": _jagged,
    "nested": _nested,
    "mkldnn": lambda _, parts: _bounded(parts["values"]).to_mkldnn(),
}
