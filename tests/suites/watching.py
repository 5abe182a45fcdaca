"""Runs other people's models beside eager, and watches what their replays leave to plain Python."""

import argparse
import copy
import gc
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

import torch

import emberjit
from emberjit.interpreter import stubs
from emberjit.runtime.api import dispatcher_of

sys.path.insert(0, str(Path(__file__).parents[1]))
from conformance.harness import difference, snapshot

SECONDS_PER_CASE = 600
# A stub frame has the file, name and globals of the frame that it stands for, but its own code.
STUB_CODES = {
    (code.co_code, code.co_varnames) for code in vars(stubs).values() if type(code) is CodeType
}


class Failure(Exception):
    """Its arguments are a verdict and the reason."""


@dataclass
class Outcome:
    """`cuts` has one cause for each line at which a segment that has replayed is cut."""

    verdict: str = "ok"
    why: str = ""
    recordings: int = 0
    cuts: list[str] = field(default_factory=list)
    seconds: float = 0.0
    explanation: str = ""


class Trial:
    """One case's jitted callables. Python of the `watched` packages must not run in a replay."""

    def __init__(self, *watched):
        self.watched = tuple(f"{package}." for package in watched)
        self.jitted = []
        # Functions, as "module:name", that are listed cuts and so may run.
        self.excused = set()

    def jit(self, target):
        self.jitted.append(emberjit.jit(target, strict=True))
        return self.jitted[-1]

    def pair(self, module):
        """A module for eager, and a jitted copy that shares no state with it."""
        return module, self.jit(copy.deepcopy(module))

    def agree(self, eager, jitted, *args, seed=0, profile=None, **keywords):
        """Call both on copies of the same inputs, after the same seed."""
        expected = _observe(eager, args, keywords, seed, None)
        actual = _observe(jitted, args, keywords, seed, profile)
        if found := difference(expected.tree, actual.tree, exact=False):
            raise Failure("wrong", " ".join(found.split()))

    def replays(self, eager, jitted, *args, **keywords):
        """Like `agree`, for a call in which nothing may be recorded or run as plain Python."""
        native = []

        def profile(frame, event, _):
            if event == "call" and f"{frame.f_globals.get('__name__')}.".startswith(self.watched):
                code = frame.f_code
                if (code.co_code, code.co_varnames) not in STUB_CODES:
                    native.append(f"{frame.f_globals['__name__']}:{code.co_qualname}")

        before = [emberjit.stats(each) for each in self.jitted]
        self.agree(eager, jitted, *args, profile=profile if self.watched else None, **keywords)
        after = [emberjit.stats(each) for each in self.jitted]
        calls = sum(new.calls - old.calls for old, new in zip(before, after))
        replayed = sum(new.replayed - old.replayed for old, new in zip(before, after))
        if not calls or replayed < calls:
            raise Failure("unsettled", f"{replayed} of the last {calls} calls replayed")
        if native := [name for name in native if name not in self.excused]:
            raise Failure("native", f"{native[0]} ran as plain Python")

    def settles(self, eager, jitted, *args, **keywords):
        """Two calls may record, since the first can create state. One more compiles, unwatched."""
        for _ in range(3):
            self.agree(eager, jitted, *args, **keywords)
        self.replays(eager, jitted, *args, **keywords)


def _observe(function, args, keywords, seed, profile):
    args, keywords = copy.deepcopy((args, keywords))
    torch.manual_seed(seed)
    sys.setprofile(profile)
    try:
        result = function(*args, **keywords)
    finally:
        sys.setprofile(None)
    return snapshot({"result": result, "given": (args, keywords), "next draw": torch.rand(1)})


def run_case(case, watched):
    warnings.simplefilter("ignore")
    trial, outcome, start = Trial(*watched), Outcome(), time.process_time()
    torch.manual_seed(0)
    try:
        case(trial)
    except Failure as failure:
        outcome.verdict, outcome.why = failure.args
    except Exception as error:
        outcome.verdict, outcome.why = "error", f"{error!r:.300}"
        outcome.explanation = traceback.format_exc()
    places = set()
    for jitted in trial.jitted:
        outcome.recordings += emberjit.stats(jitted).recordings
        outcome.explanation += f"{emberjit.explain(jitted)}\n"
        for replay in dispatcher_of(jitted).replays:
            if replay.following is not None and replay.run is not None:
                places.add((replay.segment.exit.reason, replay.segment.exit.location))
    outcome.cuts = sorted(reason for reason, _ in places)
    outcome.seconds = time.process_time() - start
    return outcome


def in_own_process(case, watched):
    # A child's collections would copy every page of the libraries' objects.
    gc.freeze()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(run_case(case, watched))
    )
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS_PER_CASE) else Outcome("error", "no answer")
    except EOFError:
        return Outcome("error", "the process died")
    finally:
        process.kill()
        process.join()


def parser_for(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="beginnings of names, separated by commas")
    parser.add_argument("-v", action="store_true", help="print what `explain` says of each")
    return parser


def run_table(cases, options):
    """Print a row for each (name, case, watched packages), then totals; gives the outcomes."""
    outcomes = []
    print(f"{'':52}{'verdict':10}{'CPU s':>6}{'recordings':>11}{'cuts':>5}  causes")
    for name, case, watched in cases:
        if not name.startswith(tuple(options.k.split(","))):
            continue
        outcomes.append(outcome := in_own_process(case, watched))
        causes = "; ".join(f"{cause} ({n})" for cause, n in Counter(outcome.cuts).items())
        counts = f"{outcome.seconds:6.1f}{outcome.recordings:11}{len(outcome.cuts):5}"
        print(f"{name:52}{outcome.verdict:10}{counts}  {causes}".rstrip(), flush=True)
        for text in filter(None, [outcome.why, options.v and outcome.explanation]):
            print(f"    {text}", flush=True)
    print("\ncases  cause of a cut")
    causes = Counter(cause for outcome in outcomes for cause in set(outcome.cuts))
    for cause, count in causes.most_common():
        print(f"{count:5}  {cause}")
    failed = sum(outcome.verdict != "ok" for outcome in outcomes)
    uncut = sum(not outcome.cuts for outcome in outcomes)
    print(f"\nmedian cuts: {median_cuts(outcomes):g}; with no cut: {uncut}")
    print(f"{len(outcomes) - failed} passed, {failed} failed")
    return outcomes


def median_cuts(outcomes):
    return statistics.median([len(outcome.cuts) for outcome in outcomes] or [0])


def all_passed(outcomes):
    return bool(outcomes) and all(outcome.verdict == "ok" for outcome in outcomes)
