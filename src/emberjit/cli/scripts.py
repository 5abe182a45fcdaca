"""`emberjit run`."""

from __future__ import annotations

import runpy
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from emberjit.report.facts import facts_of
from emberjit.report.progress import progress
from emberjit.report.text import fallback_lines, headline
from emberjit.runtime import api
from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.outermost import outermost_jitted
from emberjit.runtime.sites import Replay, Site


class _Announcing(Dispatcher):
    def record(self, site: Site, state: Sequence[Any]) -> Any:
        with progress(f" emberjit is recording {self.name}"):
            return super().record(site, state)

    def body_of(self, replay: Replay) -> Any:
        with progress(f" emberjit is compiling {self.name}"):
            return super().body_of(replay)


class _Dispatchers:
    """Modules of one make share their recordings: a loss may be built anew for every batch."""

    def __init__(self) -> None:
        self.by_make: dict[Hashable, Dispatcher] = {}
        self._by_id: dict[int, Dispatcher] = {}

    def of(self, module: nn.Module) -> Dispatcher:
        if id(module) not in self._by_id:
            parts = tuple(map(type, module.modules()))
            make = parts, *(p.shape for p in module.parameters() if not nn.parameter.is_lazy(p))
            if make not in self.by_make:
                self.by_make[make] = api.new_dispatcher(type(module).__qualname__, cls=_Announcing)
            self._by_id[id(module)] = self.by_make[make]
            weakref.finalize(module, self._by_id.pop, id(module))
        return self._by_id[id(module)]

    def summary(self) -> Iterator[str]:
        if not self.by_make:
            yield "emberjit: the script called no torch module that could be jitted"
        for dispatcher in self.by_make.values():
            facts = facts_of(dispatcher)
            yield f"emberjit: {headline(facts)}"
            yield from (f"  {line}" for line in fallback_lines(facts) if line)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """The summary goes to standard error, so that the script's own output is unchanged."""
    sys.argv[1:] = arguments
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(script.resolve().parent)]
    dispatchers = _Dispatchers()
    try:
        with outermost_jitted(dispatchers.of, api.bypass()):
            runpy.run_path(str(script.absolute()), run_name="__main__")
    finally:
        print(*dispatchers.summary(), sep="\n", file=sys.stderr)
