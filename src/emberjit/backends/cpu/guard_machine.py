"""A native interpreter of guards, which does with CPython's C API what generated Python would.

It is compiled once. Each segment's guards are then only a table, of instructions of four words:

    operation + 16 * (number of the guard), detail, first operand, second operand

An operand is an object's address, or `2 * n + 1` for the nth result so far; result 0 is the site's
state. The machine holds a reference to each result until it returns.

| Operation | Detail | |
|---|---|---|
| FETCH | a C function | The result is `detail(first, second, NULL)`. |
| BORROW | a C function | The same, where the function gives a borrowed reference. |
| ENTRY, LACKS | a version | `first[second]` is the result, or must be missing. `first` is a dict, |
| | | and is not searched while it has that version. A word for the entry follows. |
| CALL | a count | The result is `first` called on as many operands, which follow in the table, |
| | | with the names in the tuple `second`, if any, for the last ones. |
| PACK | a count | The result is a tuple of as many operands, which follow. |
| HOLDS, FAILS | a C predicate | `detail(first, second)` must be true, or false. |
| SAME | 1 or 0 | `first is second` must be true, or false. |
| TYPED | | `type(first) is second` must be true. |
| RETURN | | The machine returns `first`. |

Where a test fails, a result is missing or an `Exception` is raised, it returns the guard's number.
"""

from __future__ import annotations

import functools
import re
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from emberjit.backends.cpu.builtins import ONE_ARGUMENT, builtin

FETCH, CALL, PACK, HOLDS, FAILS, SAME, TYPED, RETURN, BORROW, ENTRY, LACKS = range(11)
# Until 3.12 every change gives a dict a version that no dict has had. It follows the length.
HAS_DICT_VERSIONS = sys.version_info < (3, 13)

_NUMBERS = {
    "TYPE_OFFSET": object.__basicsize__ - 8,
    "VERSION_OFFSET": object.__basicsize__ + 8,
}

_TEXT = """
define ptr @run_guards(ptr %own, ptr %state) nounwind {
entry:
  %bytes = call ptr $PyTuple_GetItem(ptr %own, i64 0)
  %table = call ptr $PyByteArray_AsString(ptr %bytes)
  %room = load i64, ptr %table
  %start = getelementptr i64, ptr %table, i64 1
  %results = call ptr $PyMem_Malloc(i64 %room)
  %refused = icmp eq ptr %results, null
  br i1 %refused, label %no_memory, label %begin
no_memory:
  %nothing = call ptr $PyErr_NoMemory()
  ret ptr null
begin:
  store ptr %state, ptr %results
  br label %next

next:
  %at = phi ptr [%start, %begin], [%after, %passed], [%following, %keep], [%beyond, %lacks]
  %count = phi i64 [1, %begin], [%count, %passed], [%more, %keep], [%count, %lacks]
  %head = load i64, ptr %at
  %operation = and i64 %head, 15
  %at1 = getelementptr i64, ptr %at, i64 1
  %at2 = getelementptr i64, ptr %at, i64 2
  %at3 = getelementptr i64, ptr %at, i64 3
  %after = getelementptr i64, ptr %at, i64 4
  %detail = load i64, ptr %at1
  %function = inttoptr i64 %detail to ptr
  %free = getelementptr ptr, ptr %results, i64 %count
  OPERAND(first, %at2)
  OPERAND(second, %at3)
  switch i64 %operation, label %fetch [
    i64 1, label %gather  i64 2, label %gather  i64 3, label %ask  i64 4, label %ask
    i64 5, label %same  i64 6, label %typed  i64 7, label %return  i64 8, label %borrow
    i64 9, label %search  i64 10, label %search
  ]

fetch:
  %fetched = call ptr %function(ptr %first, ptr %second, ptr null)
  br label %made
borrow:
  %borrowed = call ptr %function(ptr %first, ptr %second, ptr null)
  %unlent = icmp eq ptr %borrowed, null
  br i1 %unlent, label %raised, label %retain
search:
  %beyond = getelementptr i64, ptr %after, i64 1
  %version_at = getelementptr i8, ptr %first, i64 VERSION_OFFSET
  %version = load i64, ptr %version_at
  %unchanged = icmp eq i64 %version, %detail
  br i1 %unchanged, label %recall, label %look
look:
  %looked = call ptr $PyDict_GetItemWithError(ptr %first, ptr %second)
  %trouble = call ptr $PyErr_Occurred()
  %untroubled = icmp eq ptr %trouble, null
  br i1 %untroubled, label %remember, label %raised
remember:
  store i64 %version, ptr %at1
  store ptr %looked, ptr %after
  br label %recall
recall:
  %value = load ptr, ptr %after
  %missing = icmp eq ptr %value, null
  %must_lack = icmp eq i64 %operation, 10
  br i1 %must_lack, label %lacks, label %has
lacks:
  br i1 %missing, label %next, label %failed
has:
  br i1 %missing, label %failed, label %retain
retain:
  %lent = phi ptr [%borrowed, %borrow], [%value, %has]
  %resumed = phi ptr [%after, %borrow], [%beyond, %has]
  ; A count that is negative as 32 bits belongs to an immortal object, and stays as it is.
  %references = load i32, ptr %lent
  %mortal = icmp sge i32 %references, 0
  %step = zext i1 %mortal to i32
  %increased = add i32 %references, %step
  store i32 %increased, ptr %lent
  br label %made
gather:
  %k = phi i64 [0, %next], [0, %next], [%k1, %copy]
  %item_at = getelementptr i64, ptr %after, i64 %k
  %gathered = icmp eq i64 %k, %detail
  br i1 %gathered, label %use, label %copy
copy:
  OPERAND(item, %item_at)
  %place = getelementptr ptr, ptr %free, i64 %k
  store ptr %item, ptr %place
  %k1 = add i64 %k, 1
  br label %gather
use:
  %calls = icmp eq i64 %operation, 1
  br i1 %calls, label %call, label %pack
call:
  %named = icmp ne ptr %second, null
  br i1 %named, label %names, label %invoke
names:
  %length = call i64 $PyTuple_Size(ptr %second)
  br label %invoke
invoke:
  %keywords = phi i64 [0, %call], [%length, %names]
  %positional = sub i64 %detail, %keywords
  %returned = call ptr $PyObject_Vectorcall(ptr %first, ptr %free, i64 %positional, ptr %second)
  br label %made
pack:
  %tuple = call ptr $PyTuple_New(i64 %detail)
  %lacking = icmp eq ptr %tuple, null
  br i1 %lacking, label %raised, label %fill
fill:
  %j = phi i64 [0, %pack], [%j1, %put]
  %filled = icmp eq i64 %j, %detail
  br i1 %filled, label %made, label %put
put:
  %part_at = getelementptr ptr, ptr %free, i64 %j
  %part = load ptr, ptr %part_at
  call void $Py_IncRef(ptr %part)
  %set = call i32 $PyTuple_SetItem(ptr %tuple, i64 %j, ptr %part)
  %j1 = add i64 %j, 1
  br label %fill
made:
  %result = phi ptr [%fetched, %fetch], [%lent, %retain], [%returned, %invoke], [%tuple, %fill]
  %following = phi ptr [%after, %fetch], [%resumed, %retain], [%item_at, %invoke], [%item_at, %fill]
  %absent = icmp eq ptr %result, null
  br i1 %absent, label %raised, label %keep
keep:
  store ptr %result, ptr %free
  %more = add i64 %count, 1
  br label %next

ask:
  %answer = call i32 %function(ptr %first, ptr %second)
  %wrong = icmp slt i32 %answer, 0
  br i1 %wrong, label %raised, label %answered
answered:
  %yes = icmp ne i32 %answer, 0
  %wants_yes = icmp eq i64 %operation, 3
  %agrees = icmp eq i1 %yes, %wants_yes
  br i1 %agrees, label %passed, label %failed
same:
  %identical = icmp eq ptr %first, %second
  %wants_same = icmp ne i64 %detail, 0
  %matches = icmp eq i1 %identical, %wants_same
  br i1 %matches, label %passed, label %failed
typed:
  %type_at = getelementptr i8, ptr %first, i64 TYPE_OFFSET
  %type = load ptr, ptr %type_at
  %fits = icmp eq ptr %type, %second
  br i1 %fits, label %passed, label %failed
passed:
  br label %next

raised:
  %error = call ptr $PyErr_Occurred()
  %silent = icmp eq ptr %error, null
  br i1 %silent, label %failed, label %classify
classify:
  %exception = load ptr, ptr $PyExc_Exception
  %ordinary = call i32 $PyErr_ExceptionMatches(ptr %exception)
  %interrupted = icmp eq i32 %ordinary, 0
  br i1 %interrupted, label %release, label %forget
forget:
  call void $PyErr_Clear()
  br label %failed
failed:
  %number = lshr i64 %head, 4
  %failure = call ptr $PyLong_FromSsize_t(i64 %number)
  br label %release
return:
  call void $Py_IncRef(ptr %first)
  br label %release
release:
  %outcome = phi ptr [null, %classify], [%failure, %failed], [%first, %return],
    [%outcome, %lower], [%outcome, %let_go]
  %held = phi i64 [%count, %classify], [%count, %failed], [%count, %return],
    [%last, %lower], [%last, %let_go]
  %last = sub i64 %held, 1
  %released = icmp eq i64 %last, 0
  br i1 %released, label %leave, label %drop
drop:
  %last_at = getelementptr ptr, ptr %results, i64 %last
  %dropped = load ptr, ptr %last_at
  %owners = load i32, ptr %dropped
  %shared = icmp sgt i32 %owners, 1
  br i1 %shared, label %lower, label %let_go
lower:
  %decreased = sub i32 %owners, 1
  store i32 %decreased, ptr %dropped
  br label %release
let_go:
  call void $Py_DecRef(ptr %dropped)
  br label %release
leave:
  call void $PyMem_Free(ptr %results)
  ret ptr %outcome
}
"""

# An odd word is turned into the address of a result, and any other is where it lies: no branch.
_OPERAND = r"""%\1.word = load i64, ptr \2
  %\1.odd = trunc i64 %\1.word to i1
  %\1.index = lshr i64 %\1.word, 1
  %\1.result = getelementptr ptr, ptr %results, i64 %\1.index
  %\1.place = select i1 %\1.odd, ptr %\1.result, ptr \2
  %\1 = load ptr, ptr %\1.place"""


@functools.cache
def _module_text() -> str:
    text = re.sub(r"OPERAND\((\w+), (%\w+)\)", _OPERAND, _TEXT)
    for name, number in _NUMBERS.items():
        text = text.replace(name, str(number))
    return text


def function_for(words: Sequence[int], room: int, objects: Sequence[object]) -> Callable[..., Any]:
    """`room` counts the results and the operands of a call; `objects` are those in the table."""
    table = bytearray(struct.pack(f"{1 + len(words)}Q", 8 * room, *words))
    return builtin(_module_text(), "run_guards", ONE_ARGUMENT, (table, tuple(objects)))
