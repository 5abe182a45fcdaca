"""Runs modules of CPython's tests, and prints a line of JSON on each test.

Every test runs in two forked children, plainly and jitted, so that none can harm another. Only the
test method is jitted; unittest itself and the fixtures run as they are.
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
    return {"verdict": "excluded" if any(complaint_of(case) for _ in range(RUNS)) else "passed"}


class WatchedDispatcher(Dispatcher):
    fault = None

    def fall_back(self, reason, location, detail):
        if reason is Fallback.FAULT and self.fault is None:
            self.fault = "".join(traceback.format_exception(detail))
        self.fallbacks[reason, location] = reason.value


def run_jitted(case):
    dispatcher = WatchedDispatcher(case.id(), None, strict=False)
    for run in range(RUNS):
        complaint = complaint_of(case, dispatcher)
        if dispatcher.fault:
            return {"verdict": "fault", "details": dispatcher.fault}
        if complaint:
            return {"verdict": "failed", "details": f"in run {run + 1}\n{complaint}"}
        if dispatcher.replayed:
            break
    method = inspect.unwrap(getattr(case, case._testMethodName))
    uninterpreted = f"a native call of {getattr(method, '__qualname__', None)}"
    if dispatcher.fallbacks or any(
        replay.segment.exit.reason == uninterpreted for replay in dispatcher.replays
    ):
        return {"verdict": "passed", "mode": "fell back"}
    return {"verdict": "passed", "mode": "replayed" if dispatcher.replayed else "interpreted"}


def in_child(function, case, seconds):
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.alarm(WAITING_SECONDS)
            os.write(writing, json.dumps(function(case)).encode())
        except BaseException as error:
            os.write(writing, json.dumps({"verdict": "failed", "details": repr(error)}).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    reason = (
        "timed out"
        if -status in (signal.SIGPROF, signal.SIGALRM)
        else f"ended with status {status}"
    )
    return json.loads(text) if text else {"verdict": "failed", "details": reason}


def seconds_in_children():
    times = os.times()
    return times.children_user + times.children_system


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
    # The tests collect garbage often, and a child copies every page that a collection visits.
    gc.freeze()
    for case in cases:
        report, start = {"verdict": "excluded"}, seconds_in_children()
        if in_child(run_plainly, case, PLAIN_SECONDS)["verdict"] == "passed":
            report = in_child(run_jitted, case, JITTED_SECONDS)
        seconds = seconds_in_children() - start
        yield {"name": case.id().removeprefix("test."), "seconds": seconds, **report}


class WarmUp(unittest.TestCase):
    """Has the code that most tests call decoded once, and not again in every child."""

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
