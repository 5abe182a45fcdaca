"""The plain machine finishes the frames of a recording that is given up."""

import unittest
from unittest import mock

import test_language_calls as calls
import test_language_classes as classes
import test_language_exceptions as exceptions
import test_language_generators as generators
from programs import Programs, jit

from emberjit.bytecode import program_of
from emberjit.interpreter.frames import EMPTY, Frame
from emberjit.interpreter.plain import PlainMachine
from emberjit.recorder.reasons import LIMITS, Fallback


def all_programs():
    for module in (calls, classes, exceptions, generators):
        for cls in vars(module).values():
            if isinstance(cls, type) and issubclass(cls, Programs):
                for name, test in vars(cls).items():
                    if name.startswith("test_") and not hasattr(test, "__unittest_skip__"):
                        yield name, test.__wrapped__


class PlainMachineTests(unittest.TestCase):
    maxDiff = None

    def test_runs_every_program_from_its_start(self):
        for name, function in all_programs():
            with self.subTest(name):
                program = program_of(function.__code__)
                cells = list(function.__closure__ or ())
                variables = [EMPTY] * (len(program.variables) - len(cells)) + cells
                frame = Frame(program, function.__globals__, variables)
                self.assertEqual(repr(PlainMachine([frame]).run()), repr(function()))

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
