"""The plain machine finishes the frames of a recording that is given up."""

import itertools
import sys
import traceback
import unittest
import warnings
from unittest import mock

import test_language_calls as calls
import test_language_classes as classes
import test_language_exceptions as exceptions
import test_language_generators as generators
from programs import Programs, attempt, jit

from emberjit.bytecode import program_of
from emberjit.interpreter import hot_loops
from emberjit.interpreter.frames import EMPTY, Frame
from emberjit.interpreter.machine import Raised
from emberjit.interpreter.plain import PlainMachine
from emberjit.recorder.reasons import LIMITS, Fallback


def all_programs():
    for module in (calls, classes, exceptions, generators):
        for cls in vars(module).values():
            if isinstance(cls, type) and issubclass(cls, Programs):
                for name, test in vars(cls).items():
                    if name.startswith("test_") and not hasattr(test, "__unittest_skip__"):
                        yield name, test.__wrapped__


class Compiling(PlainMachine):
    """Compiles all that follows the start and each jump, as if it were a hot loop."""

    def jump(self, frame, target):
        frame.position = target
        self.run_compiled(frame, len(frame.program.instructions))

    def run(self):
        try:
            self.jump(self.frames[0], 0)
        except Raised as raised:
            self.unwind(raised.value, again=False, linked=True)
        return super().run()


class PlainMachineTests(unittest.TestCase):
    maxDiff = None

    def test_runs_every_program_from_its_start(self):
        for (name, function), machine in itertools.product(
            all_programs(), (PlainMachine, Compiling)
        ):
            with self.subTest(name, machine=machine):
                program = program_of(function.__code__)
                cells = list(function.__closure__ or ())
                variables = [EMPTY] * (len(program.variables) - len(cells)) + cells
                frame = Frame(program, function.__globals__, variables)
                self.assertEqual(repr(machine([frame]).run()), repr(function()))

    def test_a_hot_loop_keeps_lines_handlers_and_lifetimes(self):
        class Noted:
            def __del__(self):
                log.append("freed")

        def where():
            frame = sys._getframe(1)
            return frame.f_code.co_name, frame.f_lineno, frame.f_back.f_code.co_name

        def looping(at):
            for trip in range(100):
                trip > 0 and Noted()
                try:
                    log.append(100 // (trip % 40) + at)
                except ZeroDivisionError as error:
                    log.append(
                        [entry.lineno for entry in traceback.extract_tb(error.__traceback__)]
                    )
                if trip == 90:
                    warnings.warn("late", stacklevel=1)
                    log.append((where(), sorted(locals())))
            return missing

        def outer():
            return looping(1)

        def outcome(function):
            log.clear()
            with warnings.catch_warnings(record=True, action="always") as caught:
                return attempt(function), [each.lineno for each in caught], list(log)

        log = []
        with (
            mock.patch.object(LIMITS, "instructions_without_tensors", 0),
            mock.patch.object(hot_loops, "loop_at", wraps=hot_loops.loop_at) as compiled,
        ):
            self.assertEqual(outcome(jit(outer, strict=False)[0]), outcome(outer))
        self.assertTrue(compiled.called)

    def test_an_escaped_generator_goes_on_compiled(self):
        def counting():
            total = 0
            try:
                while total < 10**6:
                    try:
                        total += (yield total) or 1
                        yield from (next(iter(())) if total % 50 == 0 else "ab")
                    except (KeyError, StopIteration) as error:
                        yield repr(error), error.__traceback__.tb_lineno
                return total
            finally:
                log.append(total)

        def started():
            generator = counting()
            next(generator)
            return generator

        def history(start, ending):
            log.clear()
            generator = start()
            for step in range(400):
                log.append(generator.throw(KeyError(step)) if step % 44 == 43 else next(generator))
            while type(attempt(next, generator)) is not int:
                pass
            return [*log, attempt(ending, generator), attempt(list, generator), *log[400:]]

        log = []
        for ending in (
            lambda generator: generator.close(),
            lambda generator: generator.throw(OSError()),
            lambda generator: generator.send(10**6),
        ):
            with mock.patch.object(hot_loops, "loop_at", wraps=hot_loops.loop_at) as compiled:
                jitted, _ = jit(started)
                self.assertEqual(history(jitted, ending), history(started, ending))
            self.assertTrue(compiled.called)

    def test_takes_over_in_the_middle_of_every_program(self):
        reasons = set()
        for name, function in all_programs():
            for limit in (0, 30, 100, 300, 1000):
                limited = mock.patch.object(LIMITS, "instructions_without_tensors", limit)
                with self.subTest(name, limit=limit), limited:
                    jitted, dispatcher = jit(function, strict=False)
                    self.assertEqual(repr(jitted()), repr(function()))
                    reasons.update(reason for reason, _ in dispatcher.fallbacks)
        self.assertEqual(reasons, {Fallback.NO_TENSORS})
