"""Random Python programs whose state is changed between calls, plainly and jitted.

    python -m suites.python_programs [count] [--seed N]

Each program is run on two equal worlds: plainly on one, jitted on the other. Between calls the same
change is made to both. Results, exceptions and the worlds themselves must stay the same.
"""

import argparse
import collections
import textwrap

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.entries import function_entry

WORLD = """
import collections, contextlib, copy, functools, operator, types

G, log = 3, []

class Base:
    shared = 1
    def method(self, n):
        return n + self.shared

class Thing(Base):
    def __init__(self, n):
        self.p = n
    @property
    def twice(self):
        return self.p * 2
    @twice.setter
    def twice(self, n):
        self.p = n // 2
    def __add__(self, n):
        return self.p + n
    def __repr__(self):
        return f"Thing({[(k, callable(v) or v) for k, v in vars(self).items()]})"

class Slotted:
    __slots__ = ("p", "q")
    def __repr__(self):
        return f"Slotted({getattr(self, 'p', None)}, {getattr(self, 'q', None)})"

@contextlib.contextmanager
def scope(n):
    log.append(("in", n))
    try:
        yield n + 1
    finally:
        log.append("out")

def steps(n):
    try:
        for i in range(n % 4):
            yield i + G
    finally:
        log.append("closed")

def counter():
    total = 0
    def add(n):
        nonlocal total
        total += n
        return total
    return add

def helper(n, scale=2, *, shift=0):
    return n * scale + shift

def native(n):
    return next(iter(collections.Counter([n])))

add = counter()
xs, ys = [1, 2, 3], [4]
d, e = {"a": 1, 2: 5}, collections.OrderedDict(b=2)
o, u, s = Thing(4), Thing(7), {1, 2}
t, q = {2, 9}, collections.deque([1, 2], 3)
z = Slotted()
z.p = 1
a, b = 1, 2
"""
STATE = """(
    G, log, add(0), xs, ys, d, e, o, u, sorted(s), sorted(t), q, z, Base.shared,
    xs is ys, d is e, o is u, s is t,
)"""
PROLOGUE = """global G
c, fresh, table, made, members = 0, [a], {'a': b}, Thing(a), {1, 9}
ordered, queue = collections.OrderedDict(a=a, b=b), collections.deque([a, b], 3)
space = types.SimpleNamespace(p=a)"""
EPILOGUE = "return a, b, c, fresh, table, sorted(members), ordered, queue, space"

NUMBERS = st.sampled_from(["a", "b", "c", "G", "0", "1", "2", "-1", "3"])
LISTS = st.sampled_from(["xs", "ys", "fresh"])
DICTS = st.sampled_from(["d", "e", "table", "ordered"])
SETS = st.sampled_from(["s", "t", "members"])
QUEUES = st.sampled_from(["q", "queue"])
OBJECTS = st.sampled_from(["o", "u", "made", "z", "space"])
FIELDS = st.sampled_from(["p", "q", "shared", "twice"])


def form(template, *parts):
    @st.composite
    def filled(draw):
        return template.format(*map(draw, parts))

    return filled()


def keys(number):
    return st.one_of(st.sampled_from(["'a'", "'b'", "(1, 'a')", "True", "2.0"]), number)


def expressions(n):
    key = keys(n)
    return st.one_of(
        form(
            "({} {} {})", n, st.sampled_from(["+", "-", "*", "//", "%", "<", "==", "and", "or"]), n
        ),
        form("({} if {} else {})", n, n, n),
        form("{}({}, {})", st.sampled_from(["min", "max", "helper"]), n, n),
        form("{}({})", st.sampled_from(["add", "native", "abs", "helper", "o.method", "int"]), n),
        form("{}({})", st.sampled_from(["len", "sum", "bool", "max"]), LISTS),
        form("len({})", DICTS),
        form("{}[{}]", LISTS, n),
        form("{}.pop()", LISTS),
        form("{}[{}]", DICTS, key),
        form("{}.{}({}, {})", DICTS, st.sampled_from(["get", "pop", "setdefault"]), key, n),
        form("({} in {})", key, st.one_of(DICTS, LISTS, SETS)),
        form("({} {} {})", SETS, st.sampled_from(["==", "<=", ">"]), SETS),
        form("({}.keys() {} {})", DICTS, st.sampled_from(["==", ">="]), SETS),
        form("sum({} {} {})", SETS, st.sampled_from(["-", "&", "|", "^"]), SETS),
        form("{}.{}()", QUEUES, st.sampled_from(["pop", "popleft", "__len__"])),
        form("{}[{}]", QUEUES, n),
        form("sum({})", QUEUES),
        form("{}.popitem()[1]", DICTS),
        form("next(reversed({}.values()))", DICTS),
        form("operator.itemgetter({})({})", n, LISTS),
        form("copy.copy({}).p", OBJECTS),
        form("{}.{}", OBJECTS, FIELDS),
        form("getattr({}, '{}', {})", OBJECTS, FIELDS, n),
        form("({} + {})", OBJECTS, n),
        form("({0} is {1})", *[st.one_of(LISTS, DICTS, OBJECTS)] * 2),
        form("sum(v * {} for v in {}.values())", NUMBERS, DICTS),
        form("any(i > {} for i in steps({}))", NUMBERS, n),
        form("len(f'{{{}}}')", NUMBERS),
        form("functools.partial(helper, shift={})({})", n, n),
        form("(lambda k: k + {})({})", n, n),
    )


VALUES = st.recursive(NUMBERS, expressions, max_leaves=3)
SIMPLE = st.one_of(
    form("{} = {}", st.sampled_from(["a", "b", "c", "G", "Base.shared"]), VALUES),
    form("{} += {}", st.sampled_from(["c", "G"]), VALUES),
    form("log.append({})", VALUES),
    form("{}.append({})", LISTS, VALUES),
    form("{}[{}] = {}", LISTS, VALUES, VALUES),
    form("{}.insert({}, {})", LISTS, NUMBERS, VALUES),
    form("{}.{}()", LISTS, st.sampled_from(["reverse", "sort", "clear"])),
    form("{}.extend({}[:2])", LISTS, LISTS),
    form("{}[{}] = {}", DICTS, keys(VALUES), VALUES),
    form("del {}[{}]", DICTS, keys(VALUES)),
    form("{}.update({})", DICTS, DICTS),
    form("log.append(list({}))", st.one_of(DICTS, LISTS)),
    form("{}.clear()", st.one_of(DICTS, SETS, QUEUES)),
    form("{}.move_to_end({}, last={} > 0)", DICTS, keys(NUMBERS), NUMBERS),
    form("{}.{}({})", SETS, st.sampled_from(["add", "discard"]), NUMBERS),
    form(
        "members {}= {}", st.sampled_from(["", "-", "&", "|"]), st.one_of(SETS, st.just("{1, 3}"))
    ),
    form("{}.{}({})", QUEUES, st.sampled_from(["append", "appendleft", "rotate"]), VALUES),
    form("{}.__dict__ = vars({})", OBJECTS, OBJECTS),
    form("{}.{} = {}", OBJECTS, FIELDS, VALUES),
    form("del {}.{}", OBJECTS, FIELDS),
    form("log.append({})", st.sampled_from(["fresh", "table", "made", "queue", "space"])),
    form("{} = {}", st.sampled_from(["xs", "fresh"]), LISTS),
    form("raise KeyError({})", VALUES),
    form("return {}", VALUES),
)


def compound(statement):
    block = st.lists(statement, min_size=1, max_size=3).map(
        lambda lines: textwrap.indent("\n".join(lines), "    ")
    )
    iterables = st.one_of(
        form("range({} % 5)", VALUES),
        form("steps({})", VALUES),
        form("{}[:4]", LISTS),
        form("list({}.values())", DICTS),
        form("(i for i, _ in zip({}, range(4)))", LISTS),
    )
    ending = st.sampled_from(["", "\n    if c > 1: break"])
    return st.one_of(
        form("if {}:\n{}\nelse:\n{}", VALUES, block, block),
        form("for c in {}:\n{}{}", iterables, block, ending),
        form("try:\n{}\nexcept Exception as error:\n    log.append(repr(error))\n{}", block, block),
        form("try:\n{}\nfinally:\n{}", block, block),
        form("with scope({}) as c:\n{}", VALUES, block),
    )


BODIES = st.lists(st.recursive(SIMPLE, compound, max_leaves=5), min_size=1, max_size=6)
CHANGES = st.sampled_from(
    [
        *("pass", "pass", "a += 1", "b -= 1", "a, b = b, a", "a = 1.5", "b = True", "G += 1"),
        *("xs.append(a)", "xs.clear()", "ys = xs", "ys = [7, 8]", "xs[:1] = [9]", "log.clear()"),
        *(
            "d['a'] = b",
            "d.pop('a', 0)",
            "d[a] = 1",
            "e = d",
            "d = dict(d)",
            "e['b'] = e.pop('b', 0)",
        ),
        *("o.p = a", "o.q = 6", "vars(o).pop('q', 0)", "u = o", "u = Thing(b)", "z.q = a"),
        *("u.__dict__ = o.__dict__", "Base.shared += 1", "Thing.shared = 9", "s ^= {a}"),
        *("t = s", "t = {a, 2}", "q.append(a)", "q = collections.deque(q)", "q.clear()"),
        *("o.method = abs", "helper.__defaults__ = (a,)", "add = counter()", "abs = lambda n: -n"),
    ]
)


def source_of(body):
    lines = textwrap.indent("\n".join([PROLOGUE, *body, EPILOGUE]), "    ")
    return f"def program(a, b, xs, ys, d, e, o, u):\n{lines}"


def observe(world):
    try:
        outcome = eval("program(a, b, xs, ys, d, e, o, u)", world)
    except Exception as error:
        outcome = error, error.__context__
    return repr((outcome, eval(STATE, world)))


def compare(body, changes, totals):
    code = compile(WORLD + source_of(body), "<program>", "exec")
    plain, jitted = {"__name__": "world"}, {"__name__": "world"}
    for world in (plain, jitted):
        exec(code, world)
    dispatcher = Dispatcher("program", None, strict=False)
    jitted["program"] = function_entry(jitted["program"], dispatcher, lambda: False)
    for change in ["pass", *changes]:
        for world in (plain, jitted):
            exec(change, world)
        for _ in range(2):
            expected = observe(plain)
            if len(expected) > 5000:
                return
            assert observe(jitted) == expected, f"after {change!r} in\n{source_of(body)}"
    faults = [text for text in dispatcher.fallbacks.values() if "fault" in text]
    assert not faults, f"{faults} in\n{source_of(body)}"
    totals.update(programs=1, calls=dispatcher.calls, replayed=dispatcher.replayed)


def run(count, number):
    totals = collections.Counter()

    @seed(number)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(BODIES, st.lists(CHANGES, min_size=2, max_size=5))
    def agree(body, changes):
        compare(body, changes, totals)

    agree()
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    found = run(options.count, options.seed)
    print("{programs} programs, {calls} calls, {replayed} replayed, no difference".format(**found))
