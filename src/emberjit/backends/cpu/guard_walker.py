"""The guard machine's walks: reads and tests during which no Python code can run.

Nothing can change the heap meanwhile, so a walk counts no references. It keeps addresses in
*cells*, which last from one call to the next. What follows from a dict's entries alone is a
*block*. That is skipped while the dict is unchanged, since the cells that it filled are then still
right.

An instruction is three words: `operation + 16 * (number of the guard)` below a target, the first
cell below the second, and a detail.

| Operation | |
|---|---|
| LEND | `target` is the machine's result of the number `detail`. |
| KEEP | `first` is the machine's next result. |
| TYPED, EQUAL | `type(first) is second`, or `first == second`, must be true. |
| SAME | `first is second` must be `detail`. |
| SIZED, FILLED | The length of `first` must be `detail`, or more than 0. |
| BORROW | `target` is what the C function `detail(first, second)` lends, or None for nothing. |
| GET | `target` is `detail(second, first, NULL)`, an object that `first` holds. |
| ENTRY, LACKS | `target` is `first[second]`, or that must be missing. |
| UNCHANGED | Go to the word `target`, unless `first` is `second` at the version `detail`. |
| SETTLE | End the block of the UNCHANGED at the word `target`. |
| WARM | Prefetch the structure whose address is `detail` bytes into `first`. |
| WARM_PARTS | The same for what that structure's third and fourth words point to. |
| END | Give the number of the machine's results. |

A failed test gives `~number`. A walk gives `UNSURE` where going on could run code after all.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys

LEND, KEEP, TYPED, EQUAL, SAME, SIZED, FILLED, BORROW = range(8)
GET, ENTRY, LACKS, UNCHANGED, SETTLE, WARM, WARM_PARTS, END = range(8, 16)
WORDS = 3
# After its weights have passed through the cache, a model's objects are all misses.
AHEAD = 12  # instructions
NO_VERSION = (1 << 64) - 1

_HEADER = object.__basicsize__
_KEYS_OFFSET, _KIND_OFFSET = _HEADER + 16, 10
NUMBERS = {
    "UNSURE": -(1 << 63),
    "TYPE_OFFSET": _HEADER - 8,
    "LENGTH_OFFSET": _HEADER,
    "VERSION_OFFSET": _HEADER + 8,
    "KEYS_OFFSET": _KEYS_OFFSET,
    "KIND_OFFSET": _KIND_OFFSET,
    "AHEAD_WORD": AHEAD * WORDS + 1,
}


@functools.cache
def can_walk() -> bool:
    """Whether a dict shows, where it is expected to, that all its keys are exactly strings."""

    def kind(entries: dict[object, None]) -> int:
        keys = ctypes.c_size_t.from_address(id(entries) + _KEYS_OFFSET).value
        return ctypes.c_uint8.from_address(keys + _KIND_OFFSET).value

    text = type("Text", (str,), {})
    return kind({"a": None}) == 1 and kind({"a": None, text("b"): None}) == kind({1: None}) == 0


_TEXT = """
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define internal i64 @walk(ptr %code, ptr %cells, ptr %results, i64 %given) nounwind {
entry:
  ; An instance's dict may have to be made, which must not set off a collection.
  %collecting = call i32 $PyGC_Disable()
  br label %next

passed:
  br label %next
next:
  %at = phi ptr [%code, %entry], [%after, %passed], [%after, %keep], [%place, %enter],
    [%resumed, %settle]
  %count = phi i64 [%given, %entry], [%count, %passed], [%more, %keep], [%count, %enter],
    [%count, %settle]
  %after = getelementptr i64, ptr %at, i64 3
  %head = load i64, ptr %at
  %operation = and i64 %head, 15
  %target = lshr i64 %head, 32
  %place = getelementptr i64, ptr %code, i64 %target
  %at1 = getelementptr i64, ptr %at, i64 1
  %at2 = getelementptr i64, ptr %at, i64 2
  %pair = load i64, ptr %at1
  %detail = load i64, ptr %at2
  %function = inttoptr i64 %detail to ptr
  %first_cell = and i64 %pair, 4294967295
  %second_cell = lshr i64 %pair, 32
  %first_at = getelementptr ptr, ptr %cells, i64 %first_cell
  %second_at = getelementptr ptr, ptr %cells, i64 %second_cell
  %first = load ptr, ptr %first_at
  %second = load ptr, ptr %second_at
  %soon_at = getelementptr i64, ptr %at, i64 AHEAD_WORD
  %soon_pair = load i64, ptr %soon_at
  %soon_cell = and i64 %soon_pair, 4294967295
  %soon_place = getelementptr ptr, ptr %cells, i64 %soon_cell
  %soon = load ptr, ptr %soon_place
  PREFETCH(soon, 16)
  switch i64 %operation, label %leave [
    i64 0, label %lend  i64 1, label %keep  i64 2, label %typed  i64 3, label %equal
    i64 4, label %same  i64 5, label %sized  i64 6, label %filled  i64 7, label %borrow
    i64 8, label %get  i64 9, label %search  i64 10, label %lacks  i64 11, label %compare
    i64 12, label %settle  i64 13, label %warm  i64 14, label %warm
  ]

lend:
  %result_at = getelementptr ptr, ptr %results, i64 %detail
  %result = load ptr, ptr %result_at
  br label %found
keep:
  ; A count that is negative as 32 bits belongs to an immortal object, and stays as it is.
  %references = load i32, ptr %first
  %mortal = icmp sge i32 %references, 0
  %step = zext i1 %mortal to i32
  %increased = add i32 %references, %step
  store i32 %increased, ptr %first
  %free = getelementptr ptr, ptr %results, i64 %count
  store ptr %first, ptr %free
  %more = add i64 %count, 1
  br label %next

typed:
  %type_at = getelementptr i8, ptr %first, i64 TYPE_OFFSET
  %type = load ptr, ptr %type_at
  %fits = icmp eq ptr %type, %second
  br i1 %fits, label %passed, label %failed
equal:
  %answer = call i32 $PyObject_RichCompareBool(ptr %first, ptr %second, i32 2)
  %yes = icmp eq i32 %answer, 1
  br i1 %yes, label %passed, label %failed
same:
  %identical = icmp eq ptr %first, %second
  %wants_same = trunc i64 %detail to i1
  %matches = icmp eq i1 %identical, %wants_same
  br i1 %matches, label %passed, label %failed
sized:
  %length_at = getelementptr i8, ptr %first, i64 LENGTH_OFFSET
  %length = load i64, ptr %length_at
  %as_long = icmp eq i64 %length, %detail
  br i1 %as_long, label %passed, label %failed
filled:
  %items_at = getelementptr i8, ptr %first, i64 LENGTH_OFFSET
  %items = load i64, ptr %items_at
  %empty = icmp eq i64 %items, 0
  br i1 %empty, label %failed, label %passed

borrow:
  %borrowed = call ptr %function(ptr %first, ptr %second)
  %unlent = icmp eq ptr %borrowed, null
  br i1 %unlent, label %nothing, label %found
nothing:
  %error = call ptr $PyErr_Occurred()
  %silent = icmp eq ptr %error, null
  br i1 %silent, label %found, label %failed
get:
  %got = call ptr %function(ptr %second, ptr %first, ptr null)
  %raised = icmp eq ptr %got, null
  br i1 %raised, label %failed, label %owned
owned:
  %owners = load i32, ptr %got
  %new = icmp eq i32 %owners, 1
  br i1 %new, label %discard, label %lower
discard:
  call void $Py_DecRef(ptr %got)
  br label %leave
lower:
  %counted = icmp sgt i32 %owners, 0
  %less = zext i1 %counted to i32
  %decreased = sub i32 %owners, %less
  store i32 %decreased, ptr %got
  br label %found
search:
  %stored = call ptr $PyDict_GetItemWithError(ptr %first, ptr %second)
  %missing = icmp eq ptr %stored, null
  br i1 %missing, label %failed, label %found
lacks:
  %unwanted = call ptr $PyDict_GetItemWithError(ptr %first, ptr %second)
  %absent = icmp eq ptr %unwanted, null
  br i1 %absent, label %passed, label %failed
found:
  %value = phi ptr [%result, %lend], [%borrowed, %borrow], [$_Py_NoneStruct, %nothing],
    [%got, %lower], [%stored, %search]
  %target_at = getelementptr ptr, ptr %cells, i64 %target
  store ptr %value, ptr %target_at
  br label %passed

compare:
  VERSION(version)
  %is_known = icmp eq ptr %first, %second
  %is_current = icmp eq i64 %version, %detail
  %unchanged = and i1 %is_known, %is_current
  br i1 %unchanged, label %passed, label %enter
enter:
  store i64 -1, ptr %at2
  store ptr %first, ptr %second_at
  ; A key that is no string could be compared by its own `__eq__`.
  %keys_at = getelementptr i8, ptr %first, i64 KEYS_OFFSET
  %keys = load ptr, ptr %keys_at
  %kind_at = getelementptr i8, ptr %keys, i64 KIND_OFFSET
  %kind = load i8, ptr %kind_at
  %general = icmp eq i8 %kind, 0
  br i1 %general, label %leave, label %next
settle:
  VERSION(present)
  %watched = call i1 @watch(ptr %first)
  %settled = select i1 %watched, i64 %present, i64 -1
  %settled_at = getelementptr i64, ptr %place, i64 2
  store i64 %settled, ptr %settled_at
  %resumed = getelementptr i64, ptr %place, i64 3
  br label %next

warm:
  %body_at = getelementptr i8, ptr %first, i64 %detail
  %body = load ptr, ptr %body_at
  PREFETCH(body, 0)  PREFETCH(body, 64)  PREFETCH(body, 128)  PREFETCH(body, 192)
  %deeper = icmp eq i64 %operation, 14
  %is_there = icmp ne ptr %body, null
  %follows = and i1 %deeper, %is_there
  br i1 %follows, label %warm_parts, label %passed
warm_parts:
  %third_at = getelementptr ptr, ptr %body, i64 2
  %fourth_at = getelementptr ptr, ptr %body, i64 3
  %third = load ptr, ptr %third_at
  %fourth = load ptr, ptr %fourth_at
  PREFETCH(third, 16)  PREFETCH(third, 80)  PREFETCH(fourth, 0)  PREFETCH(fourth, 128)
  br label %passed

failed:
  %low = and i64 %head, 4294967295
  %number = lshr i64 %low, 4
  %failure = xor i64 %number, -1
  br label %leave
leave:
  %outcome = phi i64 [%count, %next], [%failure, %failed], [UNSURE, %discard], [UNSURE, %enter]
  %was_off = icmp eq i32 %collecting, 0
  br i1 %was_off, label %return, label %restore
restore:
  %off = call i32 $PyGC_Enable()
  br label %return
return:
  ret i64 %outcome
}
"""

_PREFETCH = r"""%\1.\2 = getelementptr i8, ptr %\1, i64 \2
  call void @llvm.prefetch.p0(ptr %\1.\2, i32 0, i32 3, i32 1)"""

# Until 3.12 every change gives a dict a version that no dict has had.
_TAG = r"""%\1.at = getelementptr i8, ptr %first, i64 VERSION_OFFSET
  %\1 = load i64, ptr %\1.at"""
_FIXED_WATCH = "define internal i1 @watch(ptr %dict) nounwind {{ ret i1 {} }}"

# Later a watcher counts its changes and its death, in a counter that it may share with others.
_COUNTER = r"""%\1.address = ptrtoint ptr %first to i64
  %\1.mixed = mul i64 %\1.address, -7046029254386353131
  %\1.index = lshr i64 %\1.mixed, 52
  %\1.at = getelementptr i64, ptr @changes, i64 %\1.index
  %\1 = load i64, ptr %\1.at"""
_WATCH = """
@changes = internal global [4096 x i64] zeroinitializer
@watcher = internal global i32 -2

define internal i32 @notice(i32 %event, ptr %first, ptr %key, ptr %value) nounwind {
  VERSION(before)
  %now = add i64 %before, 1
  store i64 %now, ptr %before.at
  ret i32 0
}

define internal i1 @watch(ptr %dict) nounwind {
entry:
  %known = load i32, ptr @watcher
  %unasked = icmp eq i32 %known, -2
  br i1 %unasked, label %ask, label %use
ask:
  ; A process has only a few watchers. If they are all taken, no block is ever skipped.
  %added = call i32 $PyDict_AddWatcher(ptr @notice)
  call void $PyErr_Clear()
  store i32 %added, ptr @watcher
  br label %use
use:
  %watcher = phi i32 [%known, %entry], [%added, %ask]
  %exists = icmp sge i32 %watcher, 0
  br i1 %exists, label %start, label %refuse
start:
  %status = call i32 $PyDict_Watch(i32 %watcher, ptr %dict)
  %started = icmp eq i32 %status, 0
  ret i1 %started
refuse:
  ret i1 false
}
"""


def text() -> str:
    """The function `walk`, with the names in `NUMBERS` still in it."""
    watch, version = _WATCH, _COUNTER
    if sys.version_info < (3, 13, 1):
        # 3.13.0 has no versions, and does not tell watchers when an attribute is set.
        watch, version = _FIXED_WATCH.format(str(sys.version_info < (3, 13)).lower()), _TAG
    expanded = re.sub(r"VERSION\((\w+)\)", version, _TEXT + watch)
    return re.sub(r"PREFETCH\((\w+), (\d+)\)", _PREFETCH, expanded)
