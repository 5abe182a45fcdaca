"""Generators, coroutines and asynchronous generators."""

import types

from programs import Programs, attempt, finish


def echo(log):
    try:
        while (got := (yield len(log))) != "stop":
            log.append(got)
    except KeyError as error:
        yield repr(error)
    finally:
        log.append("finally")
    return "result"


def relay(log):
    log.append((yield from echo(log)))
    yield from [1, 2]


@types.coroutine
def pause(value):
    yield value
    return value * 2


async def ticks(log):
    try:
        for i in range(3):
            log.append((yield await pause(i)))
    finally:
        log.append(await pause("closing"))


class Manager:
    def __init__(self, entered, left):
        self.entered, self.left = entered, left

    def __aenter__(self):
        return self.entered

    def __aexit__(self, *details):
        return self.left


class Returning:
    def __init__(self, result):
        self.result = result

    def __await__(self):
        return self.result

    __aiter__ = __await__


class Counted:
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter("ab")


class NoException(Exception):
    def __new__(cls):
        return 1


class Generators(Programs):
    def test_send_throw_and_close():
        log = []
        one, other = echo(log), echo(log)
        steps = [next(one), one.send("a"), one.throw(KeyError(1)), attempt(next, one)]
        return steps, attempt(other.send, 1), next(other), other.close(), log

    def test_delegation():
        log = []
        one, other = relay(log), relay(log)
        steps = [next(one), one.send("a"), one.send("stop"), list(one), next(other)]
        return steps, other.throw(KeyError(2)), other.close(), log

    def test_stop_iteration_is_converted():
        def leaky():
            yield next(iter(()))

        return attempt(list, leaky())

    def test_stop_thrown_at_a_delegate_without_throw():
        def outer():
            yield (yield from [1, 2])

        generator = outer()
        return next(generator), attempt(generator.throw, StopIteration(5))

    def test_throwing_what_is_no_exception():
        return [attempt(echo([]).throw, bad) for bad in (1, NoException)]

    def test_dropped_generator_is_closed():
        log = []
        for _ in echo(log):
            break
        log.append("after")
        return log

    def test_generator_survives_a_native_call():
        log = []
        generator = relay(log)
        next(generator)
        return type(iter([generator]).__reduce__()[1][0][0]), generator.send("stop"), log

    def test_expression_calls_iter_once_and_at_once():
        source = Counted()
        letters = (letter for letter in source)
        early = source.calls
        return early, "".join(frozenset(letters) - {"a"}), source.calls

    def test_expression_over_what_is_not_iterable():
        return attempt(lambda: (x for x in 1))


class Coroutines(Programs):
    def test_await():
        async def inner(x):
            return await pause(x) + 1

        async def outer():
            return [await inner(x) for x in (1, 2)]

        return finish(outer())

    def test_async_for_and_with():
        async def main(log):
            async with Manager(pause("in"), pause("out")) as entered:
                async for tick in ticks(log):
                    log.append(tick)
                raise KeyError
            doubled = (2 * tick async for tick in ticks(log))
            return entered, [tick async for tick in doubled], log

        return finish(main([]))

    def test_async_generator_methods():
        async def main(log):
            generator = ticks(log)
            steps = [await anext(generator), await generator.asend("sent")]
            return steps, await generator.aclose(), log

        return finish(main([]))

    def test_refusals():
        async def wait(value):
            await value

        async def enter(manager):
            async with manager:
                pass

        async def iterate(value):
            async for _ in value:
                pass

        refused = [wait(1), wait(Returning(1)), iterate(1), iterate(Returning(1)), enter(1)]
        refused += [enter(Manager(1, None)), enter(Manager(pause(0), 2))]
        return [attempt(finish, coroutine) for coroutine in refused]

    def test_awaited_twice():
        async def wait(value):
            await value

        shared = wait(pause(1))
        shared.send(None)
        return attempt(finish, wait(shared)), finish(shared), attempt(finish, shared)
