"""Recording a function again for `save`: with every size a symbol, and leaving no trace.

The user's own recordings have constants for whatever has not changed yet. These serve other sizes
too.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import operator
import random
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit import ops
from emberjit.interpreter.plain import PlainMachine
from emberjit.ir.nodes import Slot, Step
from emberjit.ir.segments import Exit, ExitKind, Snapshot
from emberjit.ops.effects import is_strided
from emberjit.recorder.history import History, origin_key
from emberjit.recorder.reasons import Cut
from emberjit.recorder.recording import Abandoned, plain_frames
from emberjit.runtime.recordings import Recordings
from emberjit.runtime.rendering import FAILED
from emberjit.runtime.sites import Replay, Site
from emberjit.runtime.sketches import Sketch, sketch_call
from emberjit.saving._export.journal import Journal
from emberjit.saving._export.natives import NativeCall, can_store, inference_step, plainly
from emberjit.saving._export.refusals import Refusal, stack_at, unstorable
from emberjit.saving._export.reliance import Needs
from emberjit.saving._export.samples import Sample
from emberjit.saving._export.steering import Steering, branch_at, sides_taken
from emberjit.saving._programs.objects import kind_of_object

_MOST_STEERED_SEGMENTS = 5000
_MOST_STEERED_RUNS = 12
# What these do is never a first call's making of state, and cannot be undone.
_NEVER_REHEARSED = ("torch.autograd", "torch.distributed", "random", "_random", "numpy.random")
_CACHED = type(functools.cache(len))

# Each is a site, and the key of an origin there.
Origins = set[tuple[Snapshot, Hashable]]


class Target(NamedTuple):
    """What a jitted callable's entry is called with: `prefix` comes before the user's arguments.

    A call of one of the `aliases` has the same arguments, as that of a module's `forward` has.
    Arguments of the `varying` types are run-time values from the start.
    """

    callee: Any
    prefix: tuple[Any, ...]
    aliases: tuple[Any, ...] = ()
    varying: tuple[type, ...] = (int, float)

    def made(self, sketch: Sketch) -> bool:
        """Whether a sketch is of a call of it."""
        return sketch.callee in map(id, (self.callee, *self.aliases))


class Unstorable(Refusal):
    """A native call that no stored program can make. A `harmless` one may be made to warm up."""

    harmless = True


class _Stop(BaseException):
    """Raised in a program whose run is given up, so that its `with` blocks end."""


class _GeneralHistory(History):
    def observe(self, key: Hashable, value: object) -> Hashable | None:
        """A number that has changed is one after the next cut too."""
        if (token := super().observe(key, value)) is not None:
            self.promote(key)
        return token

    def observe_size(self, key: Hashable, size: int, *, of_weight: bool) -> Hashable | None:
        return None if of_weight else key

    def count_values(self, key: Hashable, value: Hashable) -> int:
        """A handful of runs is all there will be, so a second value stands for many."""
        count = super().count_values(key, value)
        return count if count < 2 else count + 1


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Rehearsal(Recordings):
    def __init__(self, target: Target, original: Recordings, changing: Origins) -> None:
        super().__init__(original.name, None, strict=False)
        self.target, self._original, self._changing = target, original, changing
        self.sketcher = sketch_call
        self.lessons.loop_heads |= original.lessons.loop_heads
        self.lessons.loop_tests |= original.lessons.loop_tests
        self.lessons.witness = self._journal = Journal(repeats=False)
        self._sides = sides_taken(original)
        self._copies: dict[int, Any] = {}
        self._is_warming = False
        self._unstorable: Unstorable | None = None
        self._has_learnt = False
        # How many segments there were when the present attempt began.
        self._kept = 0
        # What the last example gave.
        self.result: Any = None

    def hand_over(self, dispatcher: Recordings) -> None:
        """Let a jitted function that has recorded nothing replay these segments."""
        self._journal.close()
        for replay in self.replays:
            replay.run = None
        dispatcher.entry, dispatcher.sites, dispatcher.replays = (
            self.entry,
            self.sites,
            self.replays,
        )

    def site(self, snapshot: Snapshot) -> Site:
        if snapshot not in self.sites:
            history = super().site(snapshot).history = _GeneralHistory()
            if (known := self._original.sites.get(snapshot)) is not None:
                history.learn_from(known.history)
            for site, key in self._changing:
                if site == snapshot:
                    history.promote(key)
        return self.sites[snapshot]

    def unheeded(self, origins: Origins) -> Origins:
        """Those of them that have been constants here."""
        return {
            (site, key)
            for site, key in origins
            if site in self.sites and not self.sites[site].history.is_promoted(key)
        }

    def _announce(self, site: Site, replay: Replay) -> None:
        """Recording again and again is no news here."""

    def relies_on_sizes(self) -> bool:
        """Whether the segments so far would refuse a size of 1 where they have a symbol."""
        return any(Needs(one.segment, is_written_later=True).sizes for one in self.replays)

    def record_example(self, sample: Sample) -> None:
        """Follow real data. What goes wrong is the user's to know."""
        try:
            self.result = self._attempt(sample, None)
        except Unstorable as refusal:
            if not refusal.harmless:
                raise
            self._warm_up(sample)
            self.result = self._attempt(sample, None)

    def explore(self, sample: Sample) -> bool:
        """Record the ways that real calls have gone, at this sample's sizes. False if none works.

        It raises if one of them cannot be stored.
        """
        steering, works = Steering(self._sides), False
        while steering.runs < _MOST_STEERED_RUNS:
            steering.start()
            before = len(self.replays)
            try:
                self._attempt(sample, steering)
                works = True
            except Unstorable:
                raise
            except Exception:  # the program may well reject what is made up
                pass
            if not steering.has_choice or (steering.runs > 3 and len(self.replays) == before):
                break
        return works

    def _attempt(self, sample: Sample, steering: Steering | None) -> Any:
        """A call that changes state is made twice, since the second may go another way."""
        with self._tentatively():
            result = self._run(sample, steering)
            if next(self._journal.differences(), None) is None:
                return result
            self._run(sample, steering)
            if not self._has_learnt:
                # Numbers that have changed are symbols now, and their constants need no segments.
                self._has_learnt = True
                self._journal.undo()
                self._forget(self._kept)
                self._run(sample, steering)
                self._run(sample, steering)
            return result

    @contextlib.contextmanager
    def _tentatively(self) -> Iterator[None]:
        """Undo all changes, and on an error forget the recordings too."""
        self._kept = len(self.replays)
        with _keeping_generators():
            try:
                yield
            except BaseException:
                self._forget(self._kept)
                raise
            finally:
                self._journal.undo()

    def _forget(self, kept: int) -> None:
        dropped = set(self.replays[kept:])
        del self.replays[kept:]
        for site in self.sites.values():
            site.replays = tuple(replay for replay in site.replays if replay not in dropped)
            site.closed = False

    def _warm_up(self, sample: Sample) -> None:
        """Really make the native calls, in the hope that only a first call needs them."""
        journal, known = self._journal, {site: site.replays for site in self.sites.values()}
        self._is_warming = journal.repeats = True
        first = None
        try:
            with self._tentatively():
                try:
                    for _ in range(2):
                        first, self._unstorable = len(journal.changes), None
                        for site in self.sites.values():
                            site.replays = ()  # only recordings announce each single write
                        self._run(sample, None)
                finally:
                    if first:
                        journal.undo_recurring(first)
                self._forget(self._kept)
        finally:
            self._is_warming = journal.repeats = False
            for site in self.sites.values():
                site.replays = known.get(site, ())
        if self._unstorable is not None:
            raise self._unstorable

    def _run(self, sample: Sample, steering: Steering | None) -> Any:
        with torch.set_grad_enabled(sample.grad):
            return contextvars.copy_context().run(self._follow, sample, steering)

    def _follow(self, sample: Sample, steering: Steering | None) -> Any:
        self.calls += 1
        site = self.entry or self.first_site()
        state: Any = self.target.callee, (*self.target.prefix, *sample.args), dict(sample.keywords)
        self._expect_changes(site, state)
        segments = 0
        # Why the run was given up. Its `finally` blocks are recorded too, so that they are undone.
        cause: BaseException | None = None
        while True:
            replay, value, outcome = self._advance(site, state)
            exit, segments = replay.segment.exit, segments + 1
            if exit.kind is ExitKind.RETURN and cause is None:
                return value
            if exit.kind in (ExitKind.RETURN, ExitKind.RAISE):
                raise cause or value
            assert exit.snapshot is not None
            state = value if exit.kind is ExitKind.CONTINUE else value[0]
            try:
                if steering is not None and segments > _MOST_STEERED_SEGMENTS:
                    raise Refusal("does not end on made-up data")
                if exit.kind is ExitKind.CONTINUE:
                    state = self._steer(exit, state, steering)
                else:
                    state = (*state, self._call(exit, outcome))
            except BaseException as error:
                if cause is not None or exit.kind is ExitKind.CONTINUE:
                    _unwind(plain_frames(exit.snapshot, state))
                    raise cause or _located(error, exit) from None
                site = self.site(exit.snapshot.after_native_call(len(state), raised=True))
                cause, state = _located(error, exit), (*state, _Stop())
                continue
            self._pass_on(site, replay)
            site = replay.following

    def _expect_changes(self, entry: Site, state: Any) -> None:
        for slot, keys in ((1, range(len(state[1]))), (2, state[2])):
            for key in keys:
                if type(state[slot][key]) in self.target.varying:
                    for fetch in (operator.getitem, dict.get):
                        entry.history.promote(origin_key(Step(fetch, (Slot(slot, ""), key))))

    def _pass_on(self, site: Site, replay: Replay) -> None:
        """A number that would have been a run-time value here is one at the next site."""
        exit = replay.segment.exit
        for number, operand in enumerate(
            exit.value if exit.kind is ExitKind.CONTINUE else exit.value[0]
        ):
            if isinstance(operand, Step | Slot) and site.history.is_promoted(origin_key(operand)):
                replay.following.history.promote(origin_key(Slot(number, "")))

    def _advance(self, site: Site, state: Any) -> tuple[Replay, Any, Any]:
        for replay in site.replays:
            inputs = replay.check(state) if replay.check else self.check_first(replay, site, state)
            if type(inputs) is tuple:
                value = (replay.run or self.body_of(replay))(*inputs)
                if value is not FAILED:
                    return replay, value, None
        recorded = self.record(site, state)
        if not isinstance(recorded, Abandoned):
            return recorded
        _unwind(recorded)
        if recorded.reason is None:
            assert recorded.error is not None
            raise recorded.error
        reason = f"cannot be recorded: {recorded.reason.value}"
        cause = recorded.detail if isinstance(recorded.detail, Exception) else None
        raise Refusal(reason, [recorded.location]) from cause

    def _steer(self, exit: Exit, state: tuple[Any, ...], steering: Steering | None) -> Any:
        assert exit.snapshot is not None
        branch = branch_at(exit.snapshot) if exit.reason == Cut.DATA.value else None
        if branch is None or type(state[branch[1]]) is not bool:
            return state
        place, slot = branch
        if steering is None:
            self._sides[place].add(state[slot])
            return state
        side = steering.choose(place, state[slot], self.recordings)
        tested = exit.value[slot]
        return tuple(side if node is tested else one for node, one in zip(exit.value, state))

    def _call(self, exit: Exit, outcome: Any) -> Any:
        call = plainly(*self._journal.call)
        self._journal.call = None
        if outcome is not None and outcome[1] is not None:
            raise outcome[1]
        if not can_store(call) and type(call.function) is not _CACHED:
            refusal = Unstorable(unstorable(call.function), stack_at(exit))
            refusal.harmless = _is_harmless(call.function)
            if not (self._is_warming and refusal.harmless):
                raise refusal
            self._unstorable = self._unstorable or refusal
        if outcome is not None:
            return outcome[0]
        self._note_writes(call)
        return call.function(*map(self._stand_in, call.args), **call.keywords)

    def _note_writes(self, call: NativeCall) -> None:
        self._journal.before_effect(call.function, *call.args)
        if inference_step(call) is None and ops.is_operation(call.function):
            behaviour = ops.behaviour(*call)
            written = call.args[:1] if behaviour is None else behaviour.writes
        else:
            written = (*call.args[:1], call.keywords.get("out"))
        for target in (*written, call.keywords.get("generator")):
            if isinstance(target, torch.Generator) or _is_writable(target):
                self._journal.before_write(target)

    def _stand_in(self, value: Any) -> Any:
        """A table is not put back, which would disturb its optimizer: a copy takes the changes."""
        if not isinstance(value, torch.nn.Module) or kind_of_object(value) is None:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = copy.deepcopy(value)
        return self._copies[id(value)]


def _is_writable(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    return isinstance(value, torch.Tensor) and is_strided(value)


def _is_harmless(function: Callable[..., Any]) -> bool:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", function)
    modules = (getattr(part, "__module__", None) for part in (function, owner, type(owner)))
    return function not in (print, open) and not any(
        f"{module}.".startswith(f"{package}.") for module in modules for package in _NEVER_REHEARSED
    )


def _unwind(abandoned: Abandoned) -> None:
    with contextlib.suppress(_Stop, Exception):
        PlainMachine(abandoned.frames).run(_Stop())


def _located(error: BaseException, exit: Exit) -> BaseException:
    if isinstance(error, Exception) and not isinstance(error, Refusal) and exit.location:
        error.add_note(f"Raised at {exit.location}, while an example was recorded for saving.")
    return error
