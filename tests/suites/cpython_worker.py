"""Runs modules of CPython's tests, and prints a line of JSON on each test.

A module's tests run plainly in one forked child and jitted in another; after a failure a new child
takes over. Only the test method is jitted; unittest itself and the fixtures run as they are.
"""

import functools
import gc
import importlib.util
import inspect
import json
import os
import random
import re
import signal
import sys
import time
import traceback
import unittest

from emberjit.recorder.reasons import Fallback
from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.entries import function_entry

# The second run turns numbers that change into run-time values, so that the third can replay.
RUNS = 3
# Of processor time, so that a busy machine changes no verdict. A test that waits gets longer.
PLAIN_SECONDS, JITTED_SECONDS, WAITING_SECONDS = 1, 30, 120


def cases_in(suite):
    for item in suite:
        yield from cases_in(item) if isinstance(item, unittest.TestSuite) else [item]


def has_a_method(case):
    """Doctests and asyncio's cases run their code somewhere else than in the test method."""
    return type(case).__module__ != "doctest" and not any(
        base.__name__ == "IsolatedAsyncioTestCase" for base in type(case).__mro__
    )


def complaint_of(case, dispatcher=None):
    """Why a fresh copy of a test does not pass, or None."""
    name = case._testMethodName
    case, result = type(case)(name), unittest.TestResult()
    if dispatcher is not None:
        method = getattr(case, name)
        entry = function_entry(method, dispatcher, lambda: False)
        setattr(case, name, functools.update_wrapper(entry, method))
    unittest.TestSuite([case]).run(result)
    complaints = result.errors + result.failures + result.skipped + result.expectedFailures
    return complaints[0][1] if complaints else None


def run_plainly(case):
    return {"verdict": "failed" if any(complaint_of(case) for _ in range(RUNS)) else "passed"}


class WatchedDispatcher(Dispatcher):
    fault = None

    def fall_back(self, reason, location, detail):
        if reason is Fallback.FAULT and self.fault is None:
            self.fault = "".join(traceback.format_exception(detail))
        self.fallbacks[reason, location] = reason.value


def run_jitted(case):
    dispatcher = WatchedDispatcher(case.id(), None, strict=False)
    for run in range(RUNS):
        recordings = dispatcher.recordings
        complaint = complaint_of(case, dispatcher)
        if dispatcher.fault:
            return {"verdict": "fault", "details": dispatcher.fault}
        if complaint:
            return {"verdict": "failed", "details": f"in run {run + 1}\n{complaint}"}
        # A call that recorded nothing is what every later one would be.
        if dispatcher.replayed or dispatcher.recordings == recordings:
            break
    method = inspect.unwrap(getattr(case, case._testMethodName))
    uninterpreted = f"a native call of {getattr(method, '__qualname__', None)}"
    if dispatcher.fallbacks or any(
        replay.segment.exit.reason == uninterpreted for replay in dispatcher.replays
    ):
        return {"verdict": "passed", "mode": "fell back"}
    return {"verdict": "passed", "mode": "replayed" if dispatcher.replayed else "interpreted"}


def run_until_one_fails(function, cases, seconds, pipe):
    for case in cases:
        # The tests collect garbage often, which need not visit what came before them.
        gc.collect()
        gc.freeze()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.alarm(WAITING_SECONDS)
        start = time.process_time()
        try:
            report = function(case)
        except BaseException as error:
            report = {"verdict": "failed", "details": repr(error)}
        print(json.dumps({"seconds": time.process_time() - start, **report}), file=pipe, flush=True)
        if report["verdict"] != "passed":
            return


def in_child(function, cases, seconds):
    """The reports on tests that pass, and on the first that does not."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            run_until_one_fails(function, cases, seconds, os.fdopen(writing, "w"))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        found = list(map(json.loads, pipe))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if len(found) < len(cases) and all(report["verdict"] == "passed" for report in found):
        timed_out = -status in (signal.SIGPROF, signal.SIGALRM)
        reason = "timed out" if timed_out else f"ended with status {status}"
        found.append({"verdict": "failed", "details": reason, "seconds": seconds * timed_out})
    return found


def in_children(function, cases, seconds):
    """A report on each test. One that fails after others runs again, since they may be to blame."""
    found = []
    while len(found) < len(cases):
        batch = in_child(function, cases[len(found) :], seconds)
        found += batch[:-1] if len(batch) > 1 and batch[-1]["verdict"] == "failed" else batch
    return found


def reports(name, share, seed, pattern):
    try:
        module = importlib.import_module(f"test.{name}")
    except Exception as error:
        if getattr(error, "name", None) != f"test.{name}":
            yield {"name": name, "verdict": "unavailable", "details": repr(error)}
        return
    sample = random.Random(f"{seed} {name}")
    cases = filter(has_a_method, cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)))
    cases = [case for case in cases if sample.random() < share and re.search(pattern, case.id())]
    gc.freeze()
    plain = in_children(run_plainly, cases, PLAIN_SECONDS)
    cases = [case for case, report in zip(cases, plain) if report["verdict"] == "passed"]
    for case, report in zip(cases, in_children(run_jitted, cases, JITTED_SECONDS)):
        yield {"name": case.id().removeprefix("test."), **report}


class WarmUp(unittest.TestCase):
    """Has the code that most tests call decoded once, and not again for every module."""

    def runTest(self):
        for pair in zip(([1], (1,), "1", {1: 1}, {1}), ([1], (1,), "1", {1: 1}, {1})):
            with self.subTest(pair=pair):
                self.assertEqual(*pair)
        self.assertRaises(TypeError, len, 1)
        with self.assertRaisesRegex(ValueError, "1"):
            raise ValueError(1)


def main(package, share, seed, pattern, *names):
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # The package may be an older version's, of whose library nothing else must be seen.
    spec = importlib.util.spec_from_file_location("test", os.path.join(package, "__init__.py"))
    sys.modules["test"] = importlib.util.module_from_spec(spec)
    importlib.import_module("test.support")
    run_jitted(WarmUp())
    for name in names:
        if not (child := os.fork()):
            for report in reports(name, float(share), seed, pattern):
                print(json.dumps({"module": name, "mode": None, **report}), file=output, flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"the process for {name} died")


if __name__ == "__main__":
    main(*sys.argv[1:])
