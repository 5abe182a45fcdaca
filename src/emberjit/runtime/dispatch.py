"""Running a jitted call: from site to site, replaying what fits and recording what does not."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from emberjit.bytecode import program_of
from emberjit.bytecode.primitives import reraise
from emberjit.interpreter import stubs
from emberjit.interpreter.frames import Status
from emberjit.interpreter.plain import PlainMachine
from emberjit.interpreter.twins import protocols
from emberjit.ir.nodes import Location
from emberjit.ir.segments import ExitKind, FrameShape, Place, Snapshot
from emberjit.recorder.calls import ABANDONED
from emberjit.recorder.history import slot_key
from emberjit.recorder.reasons import LIMITS, Fallback
from emberjit.recorder.recorder import Position
from emberjit.recorder.recording import Abandoned, Recorded, plain_frames, record
from emberjit.runtime.misses import describe_miss
from emberjit.runtime.rendering import FAILED
from emberjit.runtime.sites import Planner, Replay, Site

DISABLED = contextvars.ContextVar("emberjit_disabled", default=False)
RETURN, RAISE, CONTINUE = ExitKind.RETURN, ExitKind.RAISE, ExitKind.CONTINUE

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
# Held while recording and compiling, when none of the program's own code runs.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class FallbackError(RuntimeError):
    """Under `strict=True`, something would have run as plain Python."""


def _entry_snapshot() -> Snapshot:
    namespace = vars(protocols)
    program = program_of(protocols.enter.__code__)
    place = Place(program, 0, Status.RUNNING, id(namespace), namespace)
    return Snapshot((FrameShape(place, (0, 1, 2), (), None, None),), (0,), ())


def reset_all() -> None:
    with _lock:
        ABANDONED.clear()
        for dispatcher in _dispatchers:
            dispatcher.reset()


class Dispatcher:
    """The sites of one jitted function. Its state on entry is a callable, `args` and `keywords`."""

    def __init__(self, name: str, planner: Planner | None, *, strict: bool) -> None:
        self.name = name
        self.planner = planner
        self.strict = strict
        self.reset()
        _dispatchers.add(self)

    def reset(self) -> None:
        self.entry: Site | None = None
        self.sites: dict[Snapshot, Site] = {}
        self.loop_heads: set[Position] = set()
        self.replays: list[Replay] = []
        self.fallbacks: dict[tuple[Fallback, Location | None], str] = {}
        self.calls = self.replayed = self.recordings = 0
        self.compile_seconds = 0.0

    def call(self, state: Any) -> Any:
        self.calls += 1
        site = self.entry or self._first_site()
        replayed = True
        while True:
            outcome = None
            try:
                for replay in site.replays:
                    inputs = (replay.check or self._guards_of(replay))(state)
                    if type(inputs) is tuple:
                        value = (replay.run or self._body_of(replay))(*inputs)
                        if value is not FAILED:
                            break
                else:
                    replay, replayed = None, False
            except BaseException as error:
                if site is self.entry:
                    raise
                value = plain_frames(site.snapshot, state)._replace(error=error)
                replay, replayed = None, None
            if replay is None:
                if replayed is False:
                    replay, value, outcome = self._miss(site, state)
                if replay is None:
                    del state
                    return self._finish_plainly(value)
            kind = replay.kind
            if kind is RETURN:
                self.replayed += replayed
                return value
            if kind is CONTINUE:
                site, state = replay.following, value
                continue
            if kind is RAISE:
                self.replayed += replayed
                try:
                    reraise(value)
                finally:
                    state = inputs = value = outcome = None
            # What the program has let go of must be gone before native code runs.
            inputs = None
            state, *value = value
            site, state = self._call_natively(replay, state, value, outcome)
            value = outcome = None
            if DISABLED.get():
                return self._finish_plainly(plain_frames(site.snapshot, state))

    def _call_natively(
        self, replay: Replay, state: tuple[Any, ...], call: list[Any], outcome: Any
    ) -> tuple[Site, tuple[Any, ...]]:
        exit = replay.segment.exit
        if outcome is None:
            try:
                return replay.following, (*state, stubs.through(exit.stubs, *call)())
            except BaseException as error:
                outcome = None, stubs.below_stubs(error, len(exit.stubs))
        try:
            if outcome[1] is None:
                return replay.following, (*state, outcome[0])
            if replay.raising is None:
                assert exit.snapshot is not None
                replay.raising = self._site(
                    exit.snapshot.after_native_call(len(state), raised=True)
                )
            return replay.raising, (*state, outcome[1])
        finally:
            # The traceback may hold this frame.
            del outcome, state, call

    def _first_site(self) -> Site:
        self.entry = self._site(_entry_snapshot())
        return self.entry

    def _site(self, snapshot: Snapshot) -> Site:
        return self.sites.setdefault(snapshot, Site(snapshot))

    def _guards_of(self, replay: Replay) -> Any:
        with _lock:
            start = time.perf_counter()
            if replay.check is None:
                replay.render_guards()
            self.compile_seconds += time.perf_counter() - start
        return replay.check

    def _body_of(self, replay: Replay) -> Any:
        with _lock:
            start = time.perf_counter()
            try:
                if replay.run is None:
                    replay.render_body(self.planner)
            except Exception as fault:
                self._fall_back(Fallback.FAULT, replay.location, fault)
                replay.render_body(None)
            self.compile_seconds += time.perf_counter() - start
        return replay.run

    def _miss(self, site: Site, state: Sequence[Any]) -> tuple[Any, Any, Any]:
        """A new segment with its value and outcome, or None and the frames to finish plainly."""
        if site.closed and not self.strict:
            return (
                None,
                plain_frames(site.snapshot, state) if site is not self.entry else state,
                None,
            )
        with _lock:
            start = time.perf_counter()
            try:
                recorded = self._record(site, state)
            finally:
                self.compile_seconds += time.perf_counter() - start
        if isinstance(recorded, Abandoned):
            return None, recorded, None
        return recorded

    def _record(self, site: Site, state: Sequence[Any]) -> tuple[Replay, Any, Any] | Abandoned:
        cause, failed_check = _cause_of_miss(site, state)
        if len(site.replays) >= LIMITS.segments_per_site:
            site.closed = True
            abandoned = plain_frames(site.snapshot, state)
            location = abandoned.location or site.replays[0].location
            return abandoned._replace(reason=Fallback.SEGMENTS, location=location, detail=cause)
        if len(self.sites) >= LIMITS.sites_per_function:
            site.closed = True
            return plain_frames(site.snapshot, state)._replace(reason=Fallback.SITES)
        self.recordings += 1
        recorded = record(site.snapshot, state, site.history, self.loop_heads)
        if isinstance(recorded, Abandoned):
            if recorded.reason is Fallback.NO_TENSORS and recorded.program and not self.strict:
                ABANDONED.add(recorded.program)
            elif recorded.reason is not None:
                site.closed = True
            return recorded
        replay = self._link(recorded, cause)
        site.add(replay, last=failed_check)
        return replay, recorded.value, recorded.outcome

    def _link(self, recorded: Recorded, cause: str | None) -> Replay:
        replay = Replay(recorded.segment, recorded.start, cause)
        exit = recorded.segment.exit
        if exit.snapshot is not None:
            snapshot = exit.snapshot
            if exit.kind is ExitKind.NATIVE_CALL:
                snapshot = snapshot.after_native_call(len(exit.value[0]), raised=False)
            replay.following = self._site(snapshot)
            for slot in recorded.changing:
                replay.following.history.promote(slot_key(slot))
        self.replays.append(replay)
        return replay

    def _finish_plainly(self, abandoned: Abandoned | tuple[Any, ...]) -> Any:
        if not isinstance(abandoned, Abandoned):
            return protocols.enter(*abandoned)
        machine, error = PlainMachine(abandoned.frames), abandoned.error
        if abandoned.reason is not None:
            try:
                self._fall_back(abandoned.reason, abandoned.location, abandoned.detail)
            except FallbackError as refusal:
                # The program's `finally` blocks run, but it cannot swallow the refusal.
                with contextlib.suppress(Exception):
                    machine.run(refusal)
                raise
        return machine.run(error)

    def _fall_back(self, reason: Fallback, location: Location | None, detail: object) -> None:
        fault = detail if isinstance(detail, Exception) else None
        text = (
            reason.value
            if detail is None
            else f"{reason.value}: {detail!r}"
            if fault
            else f"{reason.value}; the last time, {detail}"
        )
        first_fault = fault and all(known is not Fallback.FAULT for known, _ in self.fallbacks)
        self.fallbacks.setdefault((reason, location), text)
        message = f"{self.name} cannot be compiled{f' at {location}' if location else ''}: {text}"
        if self.strict:
            raise FallbackError(message) from fault
        if first_fault:
            warnings.warn(
                f"{message}. It runs without that, unchanged.", RuntimeWarning, stacklevel=1
            )


def _cause_of_miss(site: Site, state: Sequence[Any]) -> tuple[str | None, bool]:
    """What the nearest segment objects to, and whether that was a check and not a guard."""
    nearest = None
    for replay in site.replays:
        if replay.check is None:
            continue
        failed = replay.check(state)
        if type(failed) is tuple:
            return "a check on the tensors' values, or on sizes computed from them, failed", True
        guards = replay.segment.guards
        if nearest is None or failed / len(guards) > nearest[0]:
            nearest = failed / len(guards), guards[failed]
    return None if nearest is None else describe_miss(nearest[1], state), False
