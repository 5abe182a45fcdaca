"""A hash table from ids to row numbers, with open addressing over buckets of one cache line.

A bucket is five ids, five int32 *marks* (a row number plus one, so zeros are an empty table and no
id is special), and a count of the ids that found it full and went on to the next. A search stops at
a count of zero. Removing an id takes it out of the counts again, so there are no tombstones, and a
table is no slower for what was once in it. Which slot an id has may depend on threads; nothing
that is returned does.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from emberjit.backends.cpu.registers import Register, splat
from emberjit.backends.cpu.tables.routines import AHEAD, Array, Code, Place, routine

ABSENT, PADDING = -1, -2
"""What `find` gives in place of a row."""
SLOTS = 5
WORDS = 8
"""The width of an int64 tensor of buckets, which has at least one."""
MOST_ROWS = (1 << 31) - 2

_GRAIN, _BATCH = 4096, 512
# Nobody who supplies ids can choose ones that share a bucket.
SALT = secrets.randbits(63)


def find(buckets: torch.Tensor, ids: torch.Tensor, padding: int | None) -> tuple[torch.Tensor, int]:
    """The row of each id, and how many are ABSENT."""
    rows = torch.empty_like(ids)
    given = buckets, SALT, ids, rows, padding or 0
    return rows, _find(*given, over=ids.numel(), grain=_GRAIN, pads=padding is not None)


def absent_once(ids: torch.Tensor, rows: torch.Tensor, absent: int) -> torch.Tensor:
    """The ids for which `find` gave ABSENT, in the order of their first occurrences."""
    distinct = ids.new_empty(absent)
    # Sparse enough for most probes to end at once, unless that takes much memory.
    size = absent * (4 if absent < 1 << 20 else 2)
    seen = ids.new_zeros(min(size, MOST_ROWS), dtype=torch.int32)
    return distinct[: _absent_once(seen, SALT, ids, rows, distinct, over=min(len(ids), len(rows)))]


def place(buckets: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """Add ids that are distinct and absent, for which the buckets have room."""
    _place(buckets, SALT, ids, rows, over=min(len(ids), len(rows)), grain=_GRAIN)


def move(old: torch.Tensor, buckets: torch.Tensor) -> None:
    """Add all that is in `old`. Both are in the order of hashes, so this streams through them."""
    _move(buckets, SALT, old, over=len(old), grain=_GRAIN // SLOTS)


def remove(buckets: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Take out those of the ids that are present, and give their rows, in order."""
    rows = torch.empty_like(ids)
    return rows[: _remove(buckets, SALT, ids, rows, over=len(ids))]


def _home(table: Array, salt: Register, id_: Register) -> Register:
    """Every bit of the id reaches the high half, which is then scaled to the table's length."""
    mixed = id_ ^ salt
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9
    return (mixed >> 32) * table.length >> 32


def _field(buckets: Array, bucket: Register, slot: Register | int, lanes: int = 1) -> Place:
    """The mark of a slot, or after those the count."""
    return Place(buckets.at(bucket, SLOTS).address + slot * 4, torch.int32, lanes)


@contextmanager
def _probing(
    code: Code, table: Array, first: Register
) -> Iterator[tuple[Register, Callable[[Register], None]]]:
    """Visit each place at most once, from `first` on. Gives the place, and a way to stop."""
    with code.block() as stop_if, code.loop(first, first + table.length) as step:
        yield step.replace(step.compare("sge", table.length), step - table.length), stop_if


def _bits(lanes: Register) -> Register:
    f = lanes.function
    packed = f.emit(f"bitcast {lanes.typed} to i{lanes.lanes}")
    return Register(f, torch.int64, 1, f.emit(f"zext i{lanes.lanes} {packed} to i64"))


def _first_slot(bits: Register) -> Register:
    """Or SLOTS, if no slot's bit is set."""
    arguments = [("i64", (bits | 1 << SLOTS).name), ("i1", "true")]
    return bits.named(bits.function.call("i64", "llvm.cttz.i64", arguments))


def _free_slots(buckets: Array, bucket: Register) -> Register:
    """As bits. The vector ends with the bucket, and so starts two lanes before the marks."""
    return _bits(_field(buckets, bucket, -2, lanes=WORDS).get().compare("eq", 0)) >> 2


def _slot_of(buckets: Array, bucket: Register, id_: Register) -> Register:
    """Or SLOTS. A free slot may hold any id."""
    words = buckets.at(bucket, lanes=WORDS).get()
    wanted = words.named(splat(id_.function, id_.dtype, WORDS, id_.name))
    return _first_slot(_bits(words.compare("eq", wanted)) & ~_free_slots(buckets, bucket))


def _look_in(buckets: Array, bucket: Register, id_: Register) -> tuple[Register, Register]:
    """The id's row or ABSENT, and whether the search must go on. It has no branch to mispredict."""
    slot = _slot_of(buckets, bucket, id_)
    is_missing = slot.compare("eq", SLOTS)
    number = _field(buckets, bucket, slot).get().convert("zext", torch.int64)
    row = number - 1 | is_missing.convert("sext", torch.int64)
    return row, is_missing & number.compare("ne", 0)


def _prefetch_ahead(buckets: Array, salt: Register, ids: Array, position: Register) -> None:
    home = _home(buckets, salt, ids.ahead_of(position))
    buckets.at(home).prefetch()
    buckets.at(home + 1).prefetch()


@routine
def _find(
    code: Code,
    buckets: Array,
    salt: Register,
    ids: Array,
    rows: Array,
    padding: Register,
    pads: bool,
) -> None:
    """Each batch looks in its home buckets, and then, once they are fetched, in further ones."""
    absent = code.variable(0)
    homes, unsettled = code.scratch(_BATCH + AHEAD), code.scratch(_BATCH)
    with code.loop(code.begin, code.end, _BATCH) as first:
        size, count = (code.end - first).intrinsic("smin", _BATCH), code.variable(0)
        with code.loop(0, size + AHEAD) as j:
            homes[j] = _home(buckets, salt, ids.ahead_of(first, j))
        with code.loop(0, size) as j:
            buckets.at(homes[j + AHEAD]).prefetch()
            rows[first + j], goes_on = _look_in(buckets, homes[j], ids[first + j])
            more = goes_on.convert("zext", torch.int64)
            buckets.at(homes[j] + more).prefetch()
            unsettled[count.get()] = j
            count.set(count.get() + more)
        with code.loop(0, count.get()) as number:
            j = unsettled[number]
            with _probing(code, buckets, homes[j] + 1) as (bucket, stop_if):
                rows[first + j], goes_on = _look_in(buckets, bucket, ids[first + j])
                stop_if(~goes_on)
        with code.loop(first, first + size) as i:
            if pads:
                rows[i] = rows[i].replace(ids[i].compare("eq", padding), PADDING)
            absent.set(absent.get() + rows[i].compare("eq", ABSENT).convert("zext", torch.int64))
    code.report(absent.get())


@routine
def _absent_once(
    code: Code, seen: Array, salt: Register, ids: Array, rows: Array, distinct: Array
) -> None:
    """`seen` has positions in `distinct`, plus one."""
    count = code.variable(0)
    with code.each() as i:
        seen.at(_home(seen, salt, ids.ahead_of(i))).prefetch()
        id_, known = ids[i], count.get()
        with (
            code.when(rows[i].compare("eq", ABSENT) & distinct.holds(known)),
            _probing(code, seen, _home(seen, salt, id_)) as (slot, stop_if),
        ):
            earlier = seen[slot].convert("zext", torch.int64) - 1
            is_free = earlier.compare("uge", known)
            with code.when(is_free):
                distinct[known] = id_
                seen[slot] = (known + 1).convert("trunc", torch.int32)
                count.set(known + 1)
            stop_if(is_free)
            stop_if(distinct[earlier].compare("eq", id_))
    code.report(count.get())


def _put(code: Code, buckets: Array, salt: Register, id_: Register, mark: Register) -> None:
    """Threads claim slots by their marks. None looks at ids meanwhile."""
    with _probing(code, buckets, _home(buckets, salt, id_)) as (bucket, stop_if):
        with code.loop(_first_slot(_free_slots(buckets, bucket)), SLOTS) as slot:
            claimed = _field(buckets, bucket, slot).claim(mark)
            with code.when(claimed):
                buckets.at(bucket, slot).set(id_)
            stop_if(claimed)
        _field(buckets, bucket, SLOTS).add_atomically(1)


@routine
def _place(code: Code, buckets: Array, salt: Register, ids: Array, rows: Array) -> None:
    with code.each() as i:
        _prefetch_ahead(buckets, salt, ids, i)
        _put(code, buckets, salt, ids[i], (rows[i] + 1).convert("trunc", torch.int32))


@routine
def _move(code: Code, buckets: Array, salt: Register, old: Array) -> None:
    with code.each() as bucket, code.loop(0, SLOTS) as slot:
        mark = _field(old, bucket, slot).get()
        with code.when(mark.compare("ne", 0)):
            _put(code, buckets, salt, old.at(bucket, slot).get(), mark)


@routine
def _remove(code: Code, buckets: Array, salt: Register, ids: Array, rows: Array) -> None:
    count = code.variable(0)
    with code.each() as i:
        _prefetch_ahead(buckets, salt, ids, i)
        id_ = ids[i]
        home = _home(buckets, salt, id_)
        with _probing(code, buckets, home) as (bucket, stop_if):
            row, goes_on = _look_in(buckets, bucket, id_)
            with code.when(row.compare("ne", ABSENT)):
                _field(buckets, bucket, _slot_of(buckets, bucket, id_)).set(0)
                with _probing(code, buckets, home) as (passed, arrived_if):
                    arrived_if(passed.compare("eq", bucket))
                    passes = _field(buckets, passed, SLOTS)
                    passes.set(passes.get() - 1)
                rows[count.get()] = row
                count.set(count.get() + 1)
            stop_if(~goes_on)
    code.report(count.get())
