"""Running a jitted call: from site to site, replaying what fits and recording what does not."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

from emberjit.bytecode.primitives import reraise
from emberjit.interpreter import stubs
from emberjit.interpreter.plain import PlainMachine
from emberjit.ir.segments import ExitKind
from emberjit.recorder.reasons import LIMITS
from emberjit.recorder.recording import Abandoned, plain_frames
from emberjit.recorder.table import MODE_SAVERS
from emberjit.runtime.errors import Refusal
from emberjit.runtime.recordings import Recordings
from emberjit.runtime.rendering import FAILED
from emberjit.runtime.sites import Replay, Site

DISABLED = contextvars.ContextVar("emberjit_disabled", default=False)
RETURN, RAISE, CONTINUE = ExitKind.RETURN, ExitKind.RAISE, ExitKind.CONTINUE


def save_modes() -> Callable[[], None] | None:
    return MODE_SAVERS[0]() if MODE_SAVERS else None


class Dispatcher(Recordings):
    def call(self, state: Any) -> Any:
        """`state` is a callable, `args` and `keywords`.

        No variable here outlives its use: what the program lets go of must be gone before native
        code runs, and an exception's traceback may hold this frame.
        """
        self.calls += 1
        site = entry = self.entry or self.first_site()
        replayed, idle = True, 0
        missed = interrupted = False
        value: Any
        # What an interrupt needs: the way back to the site's modes, or the native call under way.
        restore = calling = None
        try:
            while True:
                outcome = None
                for replay in site.replays:
                    check = replay.check
                    value = check(state) if check else self.check_first(replay, site, state)
                    if type(value) is tuple:
                        if replay.segment.switches_modes:
                            restore = save_modes()
                        value = (replay.run or self.body_of(replay))(*value)
                        if value is not FAILED:
                            break
                else:
                    replayed = False
                    if site.closed or self.is_sealed:
                        value = None if site is entry else plain_frames(site.snapshot, state)
                        missed = self.is_sealed
                        break
                    restore = save_modes()
                    value = self.record(site, state)
                    if type(value) is Abandoned:
                        interrupted = value.reason is None
                        break
                    replay, value, outcome = value
                kind = replay.kind
                if kind is RETURN:
                    self.replayed += replayed
                    return value
                if kind is RAISE:
                    self.replayed += replayed
                    break
                restore = None
                if kind is CONTINUE:
                    site, state = replay.following, value
                else:
                    replayed = replayed and not replay.falls_back
                    calling, (state, *value) = replay, value
                    site, state = self._call_natively(replay, state, value, outcome)
                    calling = None
                    if DISABLED.get():
                        value = plain_frames(site.snapshot, state)
                        break
                if replay.segment.modes is not None:
                    idle = 0
                elif (idle := idle + 1) > LIMITS.cuts_without_tensors and not self.strict:
                    value = self.give_up_idling(site, state)
                    break
        except BaseException as error:
            # An interrupt, say. The frames that earlier segments entered must see it.
            if restore:
                restore()
            if calling:
                site, state = self._raising_site(calling, state), (*state, error)
            elif site is entry:
                raise
            value = plain_frames(site.snapshot, state)._replace(error=error)
            interrupted = not (site.snapshot.raising or isinstance(error, Exception))
        else:
            if missed:
                return self._miss(state, value)
            if value is None:
                return state[0](*state[1], **state[2])
        del state, outcome
        if type(value) is Abandoned:
            return self._finish_plainly(value, interrupted)
        try:
            reraise(value)
        finally:
            del value

    def _miss(self, state: Any, abandoned: Abandoned | None) -> Any:
        """A jitted function that was inlined has no recordings of its own, and must make none."""
        self.misses += 1
        try:
            DISABLED.set(True)
            if abandoned is None:
                return state[0](*state[1], **state[2])
            return self._finish_plainly(abandoned)
        finally:
            DISABLED.set(False)

    def _call_natively(
        self, replay: Replay, state: tuple[Any, ...], call: list[Any], outcome: Any
    ) -> tuple[Site, tuple[Any, ...]]:
        exit = replay.segment.exit
        try:
            if outcome is None:
                try:
                    return replay.following, (*state, stubs.through(exit.stubs, *call)())
                except BaseException as error:
                    outcome = None, stubs.below_stubs(error, len(exit.stubs))
            if outcome[1] is None:
                return replay.following, (*state, outcome[0])
            return self._raising_site(replay, state), (*state, outcome[1])
        finally:
            call.clear()
            del outcome, state

    def _raising_site(self, replay: Replay, state: tuple[Any, ...]) -> Site:
        if replay.raising is None:
            snapshot = replay.segment.exit.snapshot
            assert snapshot is not None
            replay.raising = self.site(snapshot.after_native_call(len(state), raised=True))
        return replay.raising

    def _finish_plainly(self, abandoned: Abandoned, interrupted: bool = False) -> Any:
        machine, error = PlainMachine(abandoned.frames), abandoned.error
        if interrupted:
            machine.leave_managers()
        try:
            if abandoned.reason is not None:
                self.fall_back(abandoned.reason, abandoned.location, abandoned.detail)
        except Refusal as refusal:
            error = refusal
        if not isinstance(error, Refusal):
            return machine.run(error)
        with contextlib.suppress(Exception):
            machine.run(error)
        raise error
