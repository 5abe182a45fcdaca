"""The base class of the language tests. They use unittest, so that they need nothing installed."""

import functools
import sys
import textwrap
import unittest

from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.entries import function_entry


def jit(function, *, strict=True):
    """A jitted function that needs no torch, and its dispatcher."""
    dispatcher = Dispatcher(function.__qualname__, None, strict=strict)
    return function_entry(function, dispatcher, lambda: False), dispatcher


def described(error):
    if error is None:
        return None
    return repr(error), described(error.__cause__), described(error.__context__)


def attempt(function, *args, **keywords):
    """What a call returns, or the exception that it raises with those chained to it."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        return described(error)


def finish(coroutine):
    """What a coroutine yields on its way, followed by its result."""
    steps = []
    try:
        while True:
            steps.append(coroutine.send(None))
    except StopIteration as stop:
        return [*steps, stop.value]


def since(minor, source):
    """A test in syntax that came with Python 3.`minor`, as the source of a function `program`."""
    if sys.version_info < (3, minor):
        return unittest.skip(f"needs Python 3.{minor}")(lambda: None)
    namespace = {"attempt": attempt, "finish": finish, "__name__": "since"}
    exec(textwrap.dedent(source), namespace)
    return namespace["program"]


def program(function, *, uncut=False):
    """A test that a function without arguments returns the same plainly, recorded and replayed."""

    @functools.wraps(function)
    def test(self):
        expected = repr(function())
        jitted, dispatcher = jit(function)
        for _ in range(4):
            self.assertEqual(repr(jitted()), expected)
        self.assertTrue(dispatcher.replayed, "every call had to record")
        if uncut:
            ends = [each.segment.exit for each in dispatcher.replays if each.run and each.following]
            self.assertEqual([f"{end.reason} at {end.location}" for end in ends], [])

    return test


class Programs(unittest.TestCase):
    """Each `test_` function that takes no `self` is a `program`. An `uncut` one is one segment."""

    maxDiff = None

    def __init_subclass__(cls, uncut=False):
        super().__init_subclass__()
        for name, function in list(vars(cls).items()):
            if name.startswith("test_") and not function.__code__.co_argcount:
                setattr(cls, name, program(function, uncut=uncut))
