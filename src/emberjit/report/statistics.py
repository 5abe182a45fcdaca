"""`stats`."""

from __future__ import annotations

from dataclasses import dataclass

from emberjit.recorder.table import opaque
from emberjit.runtime.api import dispatcher_of


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A jitted function's counts at one moment.

    `replayed` calls ran wholly as compiled segments, with cuts but nothing interpreted. `cuts`
    counts the segments that end in one, `fallbacks` the places given up to plain Python, and
    `kernels` the distinct ones. `compile_seconds` includes recording. `misses` are the calls
    that fitted no recording after `seal`.
    """

    calls: int
    replayed: int
    misses: int
    recordings: int
    segments: int
    cuts: int
    fallbacks: int
    kernels: int
    compile_seconds: float


@opaque
def stats(jitted: object) -> Stats:
    """The counts of something that `jit` returned.

    >>> import emberjit, torch
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> for _ in range(3):
    ...     _ = double(torch.ones(4))
    >>> counts = emberjit.stats(double)
    >>> counts.calls, counts.recordings, counts.replayed
    (3, 1, 2)
    """
    dispatcher = dispatcher_of(jitted)
    replays = tuple(dispatcher.replays)
    return Stats(
        calls=dispatcher.calls,
        replayed=dispatcher.replayed,
        misses=dispatcher.misses,
        recordings=dispatcher.recordings,
        segments=len(replays),
        cuts=sum(replay.following is not None for replay in replays),
        fallbacks=len(dispatcher.fallbacks),
        kernels=len({kernel.loops for replay in replays for kernel in replay.kernels}),
        compile_seconds=dispatcher.compile_seconds,
    )
