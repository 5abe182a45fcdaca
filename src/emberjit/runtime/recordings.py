"""All that is recorded for one jitted function, and what is done when nothing of it fits."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from emberjit.bytecode import Program, program_of
from emberjit.interpreter.frames import Status
from emberjit.interpreter.twins import protocols
from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Location
from emberjit.ir.notices import warn
from emberjit.ir.segments import ExitKind, FrameShape, Place, Snapshot
from emberjit.recorder.history import Lessons
from emberjit.recorder.reasons import LIMITS, Fallback
from emberjit.recorder.recording import Abandoned, Recorded, plain_frames, record
from emberjit.runtime.errors import FallbackError
from emberjit.runtime.misses import cause_of_miss
from emberjit.runtime.sites import Replay, Site
from emberjit.runtime.workshops import Planner, Workshop

_MISSES_WITHOUT_CODE = 8
_OF_A_LOOP = Fallback.NO_TENSORS, Fallback.INPUTS
_log = logging.getLogger("emberjit")

_everything: weakref.WeakSet[Recordings] = weakref.WeakSet()
# Held while recording and compiling, when none of the program's own code runs.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def reset_all() -> None:
    with _lock:
        for recordings in _everything:
            recordings.reset()


def _entry_snapshot() -> Snapshot:
    """Its slots are a callable, `args` and `keywords`."""
    namespace = vars(protocols)
    program = program_of(protocols.enter.__code__)
    place = Place(program, 0, Status.RUNNING, id(namespace), namespace)
    return Snapshot((FrameShape(place, (0, 1, 2), (), None, None),), (0,), ())


class Recordings:
    def __init__(self, name: str, planner: Planner | None, *, strict: bool) -> None:
        self.name = name
        self.planner = planner
        self.strict = strict
        # What `jit` was given, for a copy.
        self.options: tuple[bool, ...] = (strict,)
        self.verifies = self.is_trial = False
        # Makes a sketch of a callable, `args` and `keywords`.
        self.sketcher: Callable[..., Any] | None = None
        self.reset()
        _everything.add(self)

    def reset(self) -> None:
        self.entry: Site | None = None
        self.sites: dict[Snapshot, Site] = {}
        self.lessons = Lessons(strict=self.strict)
        self.replays: list[Replay] = []
        # The arguments of each call that recorded at the entry, by its number.
        self.sketches: dict[int, Any] = {}
        self.fallbacks: dict[tuple[Fallback, Location | None], str] = {}
        self.calls = self.replayed = self.recordings = self.misses = 0
        self.is_sealed = self._has_warned = False
        self.compile_seconds = 0.0

    def seal(self) -> None:
        with _lock:
            self.is_sealed = True
            for site in tuple(self.sites.values()):
                for replay in site.replays:
                    self._render_guards(replay, site)
                    self.body_of(replay)

    def first_site(self) -> Site:
        self.entry = self.site(_entry_snapshot())
        return self.entry

    def site(self, snapshot: Snapshot) -> Site:
        return self.sites.setdefault(snapshot, Site(snapshot))

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """The many small objects made here would set off collections of the whole heap."""
        with _lock:
            start, collecting = time.perf_counter(), gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()
                self.compile_seconds += time.perf_counter() - start

    def check_first(self, replay: Replay, site: Site, state: Sequence[Any]) -> Any:
        """`replay.check(state)` for guards that have no code yet. Many segments never fit again."""
        if replay.misses < _MISSES_WITHOUT_CODE:
            with self._compiling():
                failed = Evaluator({}, state).first_failure(replay.segment.guards)
            if failed is not None:
                replay.misses += 1
                return failed
        self._render_guards(replay, site)
        return replay.check(state)

    def _render_guards(self, replay: Replay, site: Site) -> None:
        with self._compiling():
            try:
                if replay.check is None:
                    replay.render_guards()
            except Exception as fault:
                self.fall_back(Fallback.FAULT, replay.location, fault)
                replay.check, site.closed = lambda state: 0, True

    def body_of(self, replay: Replay) -> Any:
        guarded = functools.partial(self._guarded, replay.location)
        workshop = Workshop(self.planner, guarded, self.verifies, lambda: self.is_sealed)
        with self._compiling():
            try:
                if replay.run is None:
                    if replay.segment.exact and not self.is_trial:
                        from emberjit.runtime import exactness  # it imports the compiler

                        exactness.withhold_inexact(replay.segment.exact, self._new_trial)
                    replay.render_body(workshop)
                    _log.debug(
                        "%s: compiled the segment from %s, with %d kernels",
                        *(self.name, replay.location, len(replay.kernels)),
                    )
            except Exception as fault:
                self.fall_back(Fallback.FAULT, replay.location, fault)
                replay.render_body(Workshop(None, guarded, False, lambda: self.is_sealed))
        return replay.run

    @contextlib.contextmanager
    def _guarded(self, location: Location | None) -> Iterator[None]:
        with self._compiling():
            try:
                yield
            except Exception as fault:
                self.fall_back(Fallback.FAULT, location, fault)

    def _new_trial(self) -> Recordings:
        trial = type(self)("a trial of a kernel's bits", self.planner, strict=True)
        trial.is_trial = True
        return trial

    def record(self, site: Site, state: Sequence[Any]) -> tuple[Replay, Any, Any] | Abandoned:
        """A new segment, its exit's value and its native call's outcome; or frames to finish."""
        with self._compiling():
            cause, failed_check = cause_of_miss(site, state)
            site.history.failed_checks += failed_check
            crowded = len(site.replays) >= LIMITS.segments_per_site
            if crowded or len(self.sites) >= LIMITS.sites_per_function:
                abandoned = plain_frames(site.snapshot, state)
                site.closed = not self.strict
                return abandoned._replace(
                    reason=Fallback.SEGMENTS if crowded else Fallback.SITES,
                    location=abandoned.location or self.replays[0].location,
                    detail=cause and f"the last time, {cause}",
                )
            self.recordings += 1
            sketch = self.sketcher(*state) if self.sketcher and site is self.entry else None
            recorded = record(site.snapshot, state, site.history, self.lessons)
            if isinstance(recorded, Abandoned):
                self._avoid(site, recorded)
                return recorded
            replay = self._link(recorded, cause)
            if sketch is not None:
                self.sketches[replay.call] = sketch
            site.add(replay, last=failed_check)
            self._announce(site, replay)
            return replay, recorded.value, recorded.outcome

    def _announce(self, site: Site, replay: Replay) -> None:
        where, cause = replay.location, replay.cause
        if cause is None:
            _log.debug("%s: recorded a segment from %s", self.name, where)
        else:
            _log.info("%s: recorded again from %s, because %s", self.name, where, cause)
        if len(site.replays) >= LIMITS.segments_without_warning and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.name} keeps recording: {len(site.replays)} times from {where}, the last "
                f"because {cause}. emberjit.explain gives the other causes."
            )

    def give_up_idling(self, site: Site, state: Sequence[Any]) -> Abandoned:
        """For a loop that only goes from cut to cut, which plain Python does more quickly."""
        abandoned = plain_frames(site.snapshot, state)._replace(reason=Fallback.NO_TENSORS)
        if not self.is_sealed:
            with _lock:
                self._avoid(site, abandoned)
        return abandoned

    def _avoid(self, site: Site, abandoned: Abandoned) -> None:
        """Spare later calls a recording that would be given up again."""
        if abandoned.reason is None or self.strict:
            return
        if abandoned.reason not in _OF_A_LOOP or (program := abandoned.program) is None:
            site.closed = True
            return
        self.lessons.abandoned.add(program)
        # The segments that end inside the function are recorded again, with a native call of it.
        for other in tuple(self.sites.values()):
            other.replays = tuple(one for one in other.replays if not _ends_in(one, program))

    def _link(self, recorded: Recorded, cause: str | None) -> Replay:
        replay = Replay(recorded.segment, recorded.start, cause)
        replay.call, exit = self.calls, recorded.segment.exit
        if exit.snapshot is not None:
            snapshot = exit.snapshot
            if exit.kind is ExitKind.NATIVE_CALL:
                snapshot = snapshot.after_native_call(len(exit.value[0]), raised=False)
            replay.following = self.site(snapshot)
            for key in recorded.changing:
                replay.following.history.promote(key)
        replay.falls_back = recorded.fallback is not None
        if recorded.fallback is Fallback.DEPTH:
            self.fall_back(recorded.fallback, exit.location, None)
        self.replays.append(replay)
        return replay

    def fall_back(self, reason: Fallback, location: Location | None, detail: object) -> None:
        """Note a fallback, which under `strict` is an error. `detail` is a text or our fault."""
        fault = detail if isinstance(detail, Exception) else None
        text = reason.value
        if detail is not None:
            text += f": {detail!r}" if fault else f"; {detail}"
        is_first_fault = fault and all(known is not Fallback.FAULT for known, _ in self.fallbacks)
        place = f" at {location}" if location else ""
        if (reason, location) not in self.fallbacks:
            self.fallbacks[reason, location] = text
            _log.info("%s: plain Python%s: %s", self.name, place, text, exc_info=fault)
        if self.strict and reason is not Fallback.DEBUGGER:
            raise FallbackError(f"{self.name} cannot be compiled{place}: {text}") from fault
        if is_first_fault:
            warn(f"{self.name} runs uncompiled{place}, with eager's results, after {text}")


def _ends_in(replay: Replay, program: Program) -> bool:
    snapshot = replay.segment.exit.snapshot
    return snapshot is not None and any(one.place.program is program for one in snapshot.frames)
