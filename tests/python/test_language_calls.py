"""Calls, closures, comprehensions and the small statements."""

import functools
import sys

from programs import Programs, attempt, since


def everything(a, b=2, /, c=3, *rest, d, e=5, **named):
    return a, b, c, rest, d, e, named


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return "logged", function(*args, **keywords)

    return wrapper


class Calls(Programs):
    def test_binding():
        return [
            everything(1, d=4),
            everything(1, 2, 3, 4, 5, d=6, a=7),
            everything(*[1, 2], *(3,), **{"d": 4}, **{"z": 5}),
            everything(*iter([1]), c=0, d=1),
            max(*[1, 2] if everything else [3, 4]),
        ]

    def test_wrong_arguments():
        return [
            attempt(everything),
            attempt(lambda: everything(1, 2, 3, c=1, d=1)),
            attempt(lambda: everything(*1)),
            attempt(lambda: everything(0, *1)),
            attempt(lambda: everything(**1)),
            attempt(lambda: everything(d=1, **{"d": 2})),
            attempt(lambda: everything(**{1: 2})),
            attempt(None),
        ]

    def test_function_attributes():
        offset = 1

        @logged
        def add(x: int, y: str = "y", *, z=3) -> list:
            """Adds."""
            return x + offset, y, z

        inner = add.__wrapped__
        return add(1), add.__name__, add.__doc__, add.__annotations__, inner.__kwdefaults__

    def test_recursion():
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        return factorial(12)

    def test_shadowed_builtin_around_a_generator_expression():
        def any(items):
            return list(items)

        return any(x for x in "ab"), all(x for x in (1, 0)), tuple(x for x in "ab")


class Closures(Programs):
    def test_cells_are_shared():
        count = 0

        def bump():
            nonlocal count
            count += 1

        late = [lambda: i for i in range(3)]
        bump(), bump()
        return count, [function() for function in late]

    def test_unbound_names():
        def local():
            x = 1
            del x
            return x

        def free():
            return later

        found = attempt(local), attempt(free), attempt(lambda: nowhere)
        later = 1
        return found

    def test_comprehensions_keep_their_variables():
        x = "outer"
        squares = {x: [y * x for y in range(x) if y % 2] for x in range(5)}
        failed = attempt(lambda x: [1 / x for x in (1, 0)], 3)
        return squares, x, {last := y for y in (1, 2)}, last, failed

    def test_comprehension_variable_named_like_a_cell():
        x = 1
        keep = lambda: x
        return [x for x in "ab"], keep(), sorted(locals())


class Statements(Programs):
    def test_loops():
        seen = []
        for i in range(5):
            for j in "abc":
                if j == "b":
                    break
                seen.append((i, j))
            if i == 1:
                continue
            while i > 2:
                i -= 1
            else:
                seen.append(i)
        else:
            seen.append("done")
        return seen

    def test_slices():
        items, two = list(range(8)), 2
        items[two:4] = "abc"
        items[::4] = [0] * 3
        items[:two] += [9]
        del items[-1:]
        return items, items[1:3], items[two:], items[::-1]

    def test_unpacking():
        a, (b, *c), *d = 1, "xyz", 2, 3
        a, b = b, a

        def pair(value):
            left, right = value

        return a, b, c, d, [attempt(pair, value) for value in (1, [1], [1, 2, 3], "abc")]

    def test_conditions():
        zero, none = 0, None
        return zero or none, 1 and zero, 0 <= zero < 1, not zero, none is None, zero not in [1]

    def test_formatting():
        value, width = 3.14159, 8
        return f"{value}|{value!r:>{width}}|{value:.2f}|{'é'!a}|{width=}"

    def test_imports():
        import os.path as path
        from math import pi

        def missing():
            from math import tau_squared

        return path.sep, pi, attempt(missing)

    def test_exec_inherits_only_the_programs_futures():
        namespace = {}
        exec("def f(x: int): pass", namespace)
        return namespace["f"].__annotations__

    def test_frames_have_their_names():
        def inner():
            return sys._getframe().f_code.co_name, sys._getframe(1).f_code.co_name

        return inner()


class NewerSyntax(Programs):
    test_type_parameters = since(
        12,
        """
        def program():
            type Pair[T] = tuple[T, T]
            type Lazy = later
            later = int

            def first[T: int](items: list[T]) -> T:
                return items[0]

            return Pair.__value__, Lazy.__value__, Lazy.__module__, first([1])
        """,
    )
    test_locals_is_a_snapshot = since(
        13,
        """
        def program():
            x = 1
            before = locals()
            exec("x = 2")
            x += 10
            return before, locals()["x"]
        """,
    )
    test_lazy_annotations = since(
        14,
        """
        def program():
            def f(x: later):
                pass

            early = attempt(lambda: f.__annotations__)
            later = int
            return early, f.__annotations__, f.__annotate__(1)
        """,
    )
    test_template_strings = since(
        14,
        """
        def program():
            x = 1
            return t"", t"a{x}{x!r}b{x + 1:>{x}}"
        """,
    )
    test_unpacking_in_comprehensions = since(
        15,
        """
        def program():
            rows = [[1, 2], [3]]
            return [*row for row in rows], list(*row for row in rows), {**{1: n} for n in (1, 2)}
        """,
    )
    test_lazy_imports = since(
        15,
        """
        import types

        SOURCE = "lazy from math import pi\\nlazy import cmath\\nread = lambda: pi"
        CODE = compile(SOURCE, "lazily", "exec")
        module = types.ModuleType("lazily")
        exec(CODE, vars(module))
        read, lazy = module.read, dict(vars(module))

        def program():
            vars(module).update(pi=lazy["pi"], cmath=lazy["cmath"])
            return read(), module.cmath.__name__
        """,
    )
