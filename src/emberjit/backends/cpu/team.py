"""One parallel region for a whole batch of kernels, whose loops then start no region of their own.

The region is one call of `torch_parallel_for`. The calling thread *leads*: it runs the batch. Each
of the others waits at a *desk*, a cache line on which the leader lays a part of a loop. Having
done its own part, the leader takes back those that nobody has taken, so it never waits for a
thread that is asleep or was never started.

Kernels know nothing of this. They call what is in the cell of `threads`, which becomes `share`,
and that finds the team of the calling thread in thread-local storage.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

from emberjit.backends.cpu import integers, threads
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.builtins import api_address

SHARE, RUN = "team.share", "team.run"

DESKS = 256  # further threads stay idle
SPINS = 1 << 10  # looks at a word before each further look yields the processor
YIELDS = 1 << 13  # and before each sleeps

_WORDS = 16  # of a desk: processors fetch lines in pairs
_SEATS = 1 << 30  # the range of the region, from whose parts threads learn their numbers
# The words of a team, which lies before its desks, and of a desk.
_SEAT, _BATCH, _CONTEXT, _SIZE, _LOOPS = 0, 1, 2, 8, 9
_STATE, _BODY, _BEGIN, _END, _BLOCK = range(5)
_IDLE, _TAKEN, _OFFERED, _DISMISSED = range(4)

_RANGE = [("i64", "%begin"), ("i64", "%end")]
_KEY = "ptr @team.key"


@functools.cache
def symbols() -> dict[str, int]:
    """The addresses that the code of `emit_team` names."""
    key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(api_address("PyThread_tss_alloc"))()
    if not key or ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(
        api_address("PyThread_tss_create")
    )(key):
        raise MemoryError("no thread-local storage is left")
    is_windows = sys.platform == "win32"
    system = ctypes.CDLL("kernel32" if is_windows else None)
    names = ("SwitchToThread", "Sleep") if is_windows else ("sched_yield", "usleep")
    give_way, sleep = (ctypes.cast(system[name], ctypes.c_void_p).value or 0 for name in names)
    return {
        "team.key": key,
        "team.get": api_address("PyThread_tss_get"),
        "team.set": api_address("PyThread_tss_set"),
        "team.yield": give_way,
        "team.sleep": sleep,
    }


def emit_team(module: Module) -> None:
    """`SHARE`, which has the signature of `torch_parallel_for`, and
    `void RUN(ptr batch, ptr context, ptr loops)`, which calls `batch(context)`.

    `loops` is a word that remembers how many loops the batch shared out when it last ran. Only
    for several does a region pay.
    """
    module.declare("@team.key = external global i8")
    module.declare("declare ptr @team.get(ptr)")
    module.declare("declare i32 @team.set(ptr, ptr)")
    _emit_share(module)
    _emit_member(module)
    f = module.function(RUN, "void", [("ptr", "%batch"), ("ptr", "%context"), ("ptr", "%loops")])
    team = f.alloca("i64", _WORDS * DESKS, 8 * _WORDS)
    for word, value in (_SEAT, "i64 0"), (_BATCH, "ptr %batch"), (_CONTEXT, "ptr %context"):
        _store(f, team, word, value)
    for word in _SIZE, _LOOPS:
        _store(f, team, word, "i64 0")
    pays = f.emit(f"icmp sgt i64 {_load(f, '%loops', 0)}, 1")
    torchs = threads.torchs_own(f)

    def together() -> None:
        f.emit(f"call i32 {torchs}(i64 0, i64 {_SEATS}, i64 1, ptr @team.member, ptr {team})")

    is_there = f.emit(f"icmp ne ptr {torchs}, null")
    f.if_else(f.emit(f"and i1 {pays}, {is_there}"), together, lambda: _lead(f, team))
    _store(f, "%loops", 0, f"i64 {_load(f, team, _LOOPS)}")


def _lead(f: Function, team: str) -> None:
    f.emit(f"call i32 @team.set({_KEY}, ptr {team})")
    f.do(f"call void {_load(f, team, _BATCH, 'ptr')}(ptr {_load(f, team, _CONTEXT, 'ptr')})")
    f.emit(f"call i32 @team.set({_KEY}, ptr null)")


def _emit_member(module: Module) -> None:
    f = module.function("team.member", "void", [*_RANGE, ("ptr", "%team")], internal=True)
    with f.when(f.emit("icmp eq i64 %begin, 0")):
        size = integers.least(f, _pieces(f, _SEATS, "%end"), DESKS)
        _store(f, "%team", _SIZE, f"i64 {size}")
        with f.loop(1, size) as loop:
            _store(f, _desk(f, "%team", loop.index), _STATE, f"i64 {_IDLE}")
        _publish(f, _at(f, "%team", _SEAT), "%end")
        _lead(f, "%team")
        with f.loop(1, size) as loop:
            _publish(f, _desk(f, "%team", loop.index), _DISMISSED)
        f.ret()
    seat = _wait(f, _at(f, "%team", _SEAT), lambda word: f"icmp ne i64 {word}, 0")
    number = f.emit(f"udiv i64 %begin, {seat}")
    with f.when(f.emit(f"icmp sge i64 {number}, {DESKS}")):
        f.ret()
    desk, again = _desk(f, "%team", number), f.label("again")
    f.start(again)
    state = _wait(f, desk, lambda word: f"icmp sge i64 {word}, {_OFFERED}")
    with f.when(f.emit(f"icmp eq i64 {state}, {_DISMISSED}")):
        f.ret()
    _take(f, desk)
    f.jump(again)


def _emit_share(module: Module) -> None:
    parameters = [*_RANGE, ("i64", "%grain"), ("ptr", "%body"), ("ptr", "%block")]
    f = module.function(SHARE, "i32", parameters)

    def leave_to_torch() -> None:
        arguments = ", ".join(f"{type_} {name}" for type_, name in parameters)
        f.ret(f.emit(f"call i32 {threads.torchs_own(f)}({arguments})"))

    team = f.emit(f"call ptr @team.get({_KEY})")
    with f.when(f.emit(f"icmp eq ptr {team}, null")):
        leave_to_torch()
    _store(f, team, _LOOPS, f"i64 {integers.add(f, _load(f, team, _LOOPS), 1)}")
    size = _load(f, team, _SIZE)
    with f.when(f.emit(f"icmp eq i64 {size}, 0")):
        leave_to_torch()

    length = integers.subtract(f, "%end", "%begin")
    grain = f.call("i64", "llvm.smax.i64", [("i64", "%grain"), ("i64", "1")])
    step = _pieces(f, length, integers.least(f, size, _pieces(f, length, grain)))
    parts = _pieces(f, length, step)
    with f.loop(1, parts) as loop:
        desk = _desk(f, team, loop.index)
        begin = integers.add(f, "%begin", integers.multiply(f, loop.index, step))
        end = integers.least(f, integers.add(f, begin, step), "%end")
        _store(f, desk, _BODY, "ptr %body")
        _store(f, desk, _BLOCK, "ptr %block")
        _store(f, desk, _BEGIN, f"i64 {begin}")
        _store(f, desk, _END, f"i64 {end}")
        _publish(f, desk, _OFFERED)
    # The desks are in use, so a loop inside a part goes to torch, which runs it on one thread.
    _store(f, team, _SIZE, "i64 0")
    f.do(f"call void %body(i64 %begin, i64 {integers.add(f, '%begin', step)}, ptr %block)")
    with f.loop(1, parts) as loop:
        desk = _desk(f, team, loop.index)
        with f.when(f.emit(f"icmp eq i64 {_observe(f, desk)}, {_OFFERED}")):
            _take(f, desk)
    with f.loop(1, parts) as loop:
        _wait(f, _desk(f, team, loop.index), lambda word: f"icmp eq i64 {word}, {_IDLE}")
    _store(f, team, _SIZE, f"i64 {size}")
    f.ret("0")


def _take(f: Function, desk: str) -> None:
    """Run the part on a desk, unless another thread gets it first."""
    outcome = f.emit(f"cmpxchg ptr {desk}, i64 {_OFFERED}, i64 {_TAKEN} acquire monotonic")
    with f.when(f.emit(f"extractvalue {{ i64, i1 }} {outcome}, 1")):
        body, block = (_load(f, desk, word, "ptr") for word in (_BODY, _BLOCK))
        begin, end = (_load(f, desk, word) for word in (_BEGIN, _END))
        f.do(f"call void {body}(i64 {begin}, i64 {end}, ptr {block})")
        _publish(f, desk, _IDLE)


def _wait(f: Function, pointer: str, condition: Callable[[str], str]) -> str:
    """The word at an address, once it meets a condition."""

    def pause() -> None:
        if f.target.is_x86:
            f.call("void", "llvm.x86.sse2.pause", [])
        elif f.target.is_arm:
            f.call("void", "llvm.aarch64.hint", [("i32", "1")])

    def give_way() -> None:
        f.call("i32", "team.yield", [])
        with f.when(f.emit(f"icmp sgt i64 {loop.index}, {SPINS + YIELDS}")):
            f.call("void", "team.sleep", [("i32", "1" if f.target.is_windows else "50")])

    met = f.label("met")
    with f.loop(0, (1 << 63) - 1) as loop:
        word, following = _observe(f, pointer), f.label("unmet")
        f.branch(f.emit(condition(word)), met, following)
        f.start(following)
        f.if_else(f.emit(f"icmp slt i64 {loop.index}, {SPINS}"), pause, give_way)
    f.unreachable()
    f.start(met)
    return word


def _pieces(f: Function, total: integers.Integer, size: integers.Integer) -> integers.Integer:
    return integers.add(f, integers.divide(f, integers.subtract(f, total, 1), size), 1)


def _desk(f: Function, team: str, number: str) -> str:
    return _at(f, team, integers.multiply(f, number, _WORDS))


def _at(f: Function, pointer: str, word: integers.Integer) -> str:
    return f.emit(f"getelementptr i64, ptr {pointer}, i64 {word}")


def _load(f: Function, pointer: str, word: int, type_: str = "i64") -> str:
    return f.emit(f"load {type_}, ptr {_at(f, pointer, word)}")


def _store(f: Function, pointer: str, word: int, typed: str) -> None:
    f.do(f"store {typed}, ptr {_at(f, pointer, word)}")


def _observe(f: Function, pointer: str) -> str:
    return f.emit(f"load atomic i64, ptr {pointer} acquire, align 8")


def _publish(f: Function, pointer: str, value: integers.Integer) -> None:
    f.do(f"store atomic i64 {value}, ptr {pointer} release, align 8")
