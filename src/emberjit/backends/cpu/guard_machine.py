"""A native interpreter of guards, which does with CPython's C API what generated Python would.

It is compiled once. Each segment's guards are then only a table, of instructions of four words:

    operation + 16 * (number of the guard), detail, first operand, second operand

An operand is an object's address, or `2 * n + 1` for the nth result so far; result 0 is the site's
state. The machine holds a reference to each result until it returns.

| Operation | Detail | |
|---|---|---|
| FETCH | a C function | The result is `detail(first, second, NULL)`. |
| WALK | | Runs the walk (`guard_walker`) whose code and cells are the operands. |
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
from collections.abc import Callable, Sequence
from typing import Any

from emberjit.backends.cpu import guard_walker
from emberjit.backends.cpu.builtins import ONE_ARGUMENT, builtin

FETCH, CALL, PACK, HOLDS, FAILS, SAME, TYPED, RETURN, WALK = range(9)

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
  %at = phi ptr [%start, %begin], [%after, %passed], [%following, %keep], [%after, %walk]
  %count = phi i64 [1, %begin], [%count, %passed], [%more, %keep], [%reached, %walk]
  %head = load i64, ptr %at
  %operation = and i64 %head, 15
  %current = lshr i64 %head, 4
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
    i64 5, label %same  i64 6, label %typed  i64 7, label %return  i64 8, label %walk
  ]

fetch:
  %fetched = call ptr %function(ptr %first, ptr %second, ptr null)
  br label %made
walk:
  %reached = call i64 @walk(ptr %first, ptr %second, ptr %results, i64 %count)
  %stopped = icmp slt i64 %reached, 0
  br i1 %stopped, label %why, label %next
why:
  %unsure = icmp eq i64 %reached, UNSURE
  %culprit = xor i64 %reached, -1
  br i1 %unsure, label %retry, label %raised
retry:
  %otherwise = call ptr $PyTuple_GetItem(ptr %own, i64 1)
  %retried = call ptr $PyObject_CallOneArg(ptr %otherwise, ptr %state)
  br label %release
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
  %result = phi ptr [%fetched, %fetch], [%returned, %invoke], [%tuple, %fill]
  %following = phi ptr [%after, %fetch], [%item_at, %invoke], [%item_at, %fill]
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
  %raiser = phi i64 [%culprit, %why], [%current, %pack], [%current, %made], [%current, %ask]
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
  %number = phi i64 [%raiser, %raised], [%raiser, %forget], [%current, %answered],
    [%current, %same], [%current, %typed]
  %failure = call ptr $PyLong_FromSsize_t(i64 %number)
  br label %release
return:
  call void $Py_IncRef(ptr %first)
  br label %release
release:
  %outcome = phi ptr [null, %classify], [%failure, %failed], [%first, %return],
    [%retried, %retry], [%outcome, %lower], [%outcome, %let_go]
  %held = phi i64 [%count, %classify], [%count, %failed], [%count, %return],
    [%count, %retry], [%last, %lower], [%last, %let_go]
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
    text = re.sub(r"OPERAND\((\w+), (%\w+)\)", _OPERAND, _TEXT + guard_walker.text())
    for name, number in guard_walker.NUMBERS.items():
        text = text.replace(name, str(number))
    return text


def function_for(
    words: Sequence[int], room: int, objects: Sequence[object], otherwise: Callable[[Any], Any]
) -> Callable[..., Any]:
    """`room` counts the results and the operands of a call; `objects` are those in the table.

    Where a walk is unsure, the answer is what `otherwise` says of the state.
    """
    table = bytearray(struct.pack(f"{1 + len(words)}Q", 8 * room, *words))
    return builtin(_module_text(), "run_guards", ONE_ARGUMENT, (table, otherwise, tuple(objects)))
