"""Running a jitted call: from site to site, replaying what fits and recording what does not."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any

from emberjit.bytecode.primitives import reraise
from emberjit.interpreter import stubs
from emberjit.interpreter.plain import PlainMachine
from emberjit.ir.segments import ExitKind
from emberjit.recorder.recording import Abandoned, plain_frames
from emberjit.runtime.errors import Refusal
from emberjit.runtime.recordings import Recordings
from emberjit.runtime.rendering import FAILED
from emberjit.runtime.sites import Replay, Site

DISABLED = contextvars.ContextVar("emberjit_disabled", default=False)
RETURN, RAISE, CONTINUE = ExitKind.RETURN, ExitKind.RAISE, ExitKind.CONTINUE


class Dispatcher(Recordings):
    def call(self, state: Any) -> Any:
        """`state` is a callable, `args` and `keywords`.

        No variable here outlives its use: what the program lets go of must be gone before native
        code runs, and an exception's traceback may hold this frame.
        """
        self.calls += 1
        site = entry = self.entry or self.first_site()
        replayed = True
        value: Any
        while True:
            outcome = None
            try:
                for replay in site.replays:
                    check = replay.check
                    value = check(state) if check else self.check_first(replay, site, state)
                    if type(value) is tuple:
                        value = (replay.run or self.body_of(replay))(*value)
                        if value is not FAILED:
                            break
                else:
                    value = FAILED
            except BaseException as error:
                if site is entry:
                    raise
                # An interrupt, say. The frames that earlier segments entered must see it.
                value = plain_frames(site.snapshot, state)._replace(error=error)
                break
            if value is FAILED:
                replayed = False
                if self.is_sealed:
                    value = None if site is entry else plain_frames(site.snapshot, state)
                    return self._miss(state, value)
                if site.closed and site is entry:
                    return state[0](*state[1], **state[2])
                value = (
                    plain_frames(site.snapshot, state) if site.closed else self.record(site, state)
                )
                if isinstance(value, Abandoned):
                    break
                replay, value, outcome = value
            kind = replay.kind
            if kind is RETURN:
                self.replayed += replayed
                return value
            if kind is CONTINUE:
                site, state = replay.following, value
            elif kind is RAISE:
                self.replayed += replayed
                try:
                    reraise(value)
                finally:
                    del state, value
            else:
                replayed = replayed and not replay.falls_back
                state, *value = value
                site, state = self._call_natively(replay, state, value, outcome)
                if DISABLED.get():
                    value = plain_frames(site.snapshot, state)
                    break
        del state, outcome
        return self._finish_plainly(value)

    def _miss(self, state: Any, abandoned: Abandoned | None) -> Any:
        """A jitted function that was inlined has no recordings of its own, and must make none."""
        self.misses += 1
        token = DISABLED.set(True)
        try:
            if abandoned is None:
                return state[0](*state[1], **state[2])
            return self._finish_plainly(abandoned)
        finally:
            DISABLED.reset(token)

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
            if replay.raising is None:
                assert exit.snapshot is not None
                replay.raising = self.site(exit.snapshot.after_native_call(len(state), raised=True))
            return replay.raising, (*state, outcome[1])
        finally:
            call.clear()
            del outcome, state

    def _finish_plainly(self, abandoned: Abandoned) -> Any:
        machine, error = PlainMachine(abandoned.frames), abandoned.error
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
