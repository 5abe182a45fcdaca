"""`try`, `raise`, `with` and `except*`."""

import contextlib
import sys
import traceback

from programs import Programs, attempt


def fail(error, cause=...):
    if cause is ...:
        raise error
    raise error from cause


class Manager:
    def __init__(self, log, swallows=False):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return len(self.log)

    def __exit__(self, kind, error, trace):
        self.log.append((kind, error, sys.exception(), trace is not None))
        return self.swallows


class OnlyEnters:
    def __enter__(self):
        raise AssertionError


@contextlib.contextmanager
def translating(log):
    try:
        yield log
    except KeyError as error:
        raise ValueError from error
    finally:
        log.append("left")


class Exceptions(Programs):
    def test_clauses_in_order():
        def run(error):
            log = []
            try:
                error and fail(error)
            except (KeyError, IndexError) as caught:
                log.append(caught)
            else:
                log.append("else")
            finally:
                log.append(sys.exception())
            return log

        return [attempt(run, error) for error in (None, KeyError, IndexError(1), OSError, 5)]

    def test_chaining():
        def handle(cause):
            try:
                fail(KeyError(1))
            except KeyError:
                fail(ValueError(2), cause)

        return [attempt(handle, cause) for cause in (..., None, OSError, 3)]

    def test_bare_raise():
        def again():
            raise

        try:
            fail(KeyError)
        except KeyError:
            inside = attempt(again)
        return inside, attempt(again)

    def test_finally_around_jumps():
        log = []
        for i in range(3):
            try:
                if i == 0:
                    continue
                break
            finally:
                log.append(i)
        return log

    def test_tracebacks_have_the_programs_lines():
        try:
            attempt(fail, 1 and fail(KeyError))
        except KeyError as error:
            return [(f.name, f.lineno) for f in traceback.extract_tb(error.__traceback__)]

    def test_groups():
        def handle(error):
            log = []
            try:
                fail(error)
            except* KeyError as group:
                log.append(group)
            except* ValueError:
                raise
            except* OSError:
                fail(TypeError("new"))
            return log

        mixed = ExceptionGroup("mixed", [KeyError(1), ValueError(2), OSError(3), EOFError(4)])
        return [attempt(handle, error) for error in (KeyError(0), EOFError(0), mixed)]


class With(Programs):
    def test_exits():
        log = []
        with Manager(log, swallows=True) as first, Manager(log) as second:
            fail(KeyError(first, second))
        for _ in range(2):
            with Manager(log):
                break
        return log

    def test_context_managers_from_generators():
        def body(log):
            with contextlib.ExitStack() as stack:
                stack.callback(log.append, "callback")
                stack.enter_context(translating(log))
                fail(KeyError(1))

        log = []
        return attempt(body, log), log

    def test_what_is_no_manager():
        def enter(manager):
            with manager:
                pass

        return attempt(enter, 1), attempt(enter, OnlyEnters())
