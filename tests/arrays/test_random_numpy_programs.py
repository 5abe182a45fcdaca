"""Seeded random programs over dtypes, strides, broadcasting and writes agree with NumPy.

Only operations that round exactly are drawn, so that results compare bit for bit. For a longer
run: `python tests/arrays/test_random_numpy_programs.py FIRST_SEED COUNT`.
"""

import random
import sys
import warnings

import numpy as np
import pytest
from numpy_agreement import assert_same, observe, relations

import emberjit

DTYPES = ["f8", "f8", "f4", "f4", "i8", "i4", "i1", "u1", "?", "u2", "f2"]
NUMBERS = ["2", "3", "-1", "0.5", "1.5", "True", "300", "np.float32(2)", "np.int8(3)", "n", "r"]
OPERATORS = ["+", "-", "*", "/", "+", "-", "*", "<", ">=", "==", "&", "^", "//", "%"]
EXPRESSIONS = [
    *("-{a}", "abs({a})", "~{a}", "{a} ** 2", "np.sqrt(abs({a}))", "np.floor({a})", "np.sign({a})"),
    *("np.maximum({a}, {x})", "np.minimum({x}, {a})", "np.where({a} > 0, {b}, {x})"),
    *("np.logical_or({a}, {x})", "np.clip({a}, 0, 2)", "np.isnan({a})", "np.rint({a})"),
    *("{a}.copy()", "np.copy({a})", "{a}.astype('{dtype}')", "np.ascontiguousarray({a})"),
    *("{a}.T", "{a}.ravel()", "{a}.flatten()", "{a}.reshape(-1)", "{a}.reshape({a}.shape[::-1])"),
    *("{a}.squeeze()", "np.flip({a}, {axis})", "{a}.swapaxes(0, -1)", "np.expand_dims({a}, 1)"),
    *("np.broadcast_to({a}, (2, *{a}.shape))", "np.ones_like({a})", "np.full({a}.shape, {k})"),
    *("np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], {axis})"),
    *("{a}.max({axis})", "np.min({a}, axis={axis}, keepdims=True)", "{a}.argmax({axis})"),
    *("{a}.argmin()", "{a}.any({axis})", "({a} > 0).sum({axis})", "({a} > 0).mean({axis})"),
    *("{a}.max()", "np.all({a})", "{a}.astype('i1').prod({axis})", "{a}.cumsum({axis})"),
    *["{a} {op} {x}"] * 16,
    *["{k} {op} {a}"] * 3,
    *["{a}[{key}]"] * 9,
]
WRITES = [
    *("{a} {arithmetic}= {x}", "{a}[{key}] {arithmetic}= {x}", "{a}[{key}] = {x}"),
    *("{a}[{key}] = {b}[{other}]", "{a}[{key}] += {a}[{other}]", "{a}[{key}] = {a}[{other}]"),
    *("{a}[{b} > 0] = {k}", "np.add({b}, {x}, out={a})"),
]
INDICES = [":", ":", "1:", ":-1", "::-1", "::2", "1::2", "-2::-2", "0", "-1", "None", "...", "n:"]


def arguments(seed, call, grows):
    """The dtypes and layouts depend on the seed alone."""
    choose, rng = random.Random(seed), np.random.default_rng([seed, call])
    sizes = [choose.choice([1, 3, 4, 4, 9, 17]) for _ in range(choose.randint(1, 3))]
    sizes = [size + call * grows * (size > 1) for size in sizes]
    arrays = []
    for _ in range(3):
        shape = [size if choose.random() < 0.85 else 1 for size in sizes]
        shape = shape[choose.choice([0, 0, 0, 1]) :]
        steps = [choose.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
        order = choose.sample(range(len(shape)), len(shape))
        order = order if choose.random() < 0.4 else sorted(order)
        drawn = rng.normal(size=[shape[k] * abs(steps[k]) for k in order]) * 4
        dtype = np.dtype(choose.choice(DTYPES))
        drawn = np.array(drawn if dtype.kind == "f" else np.int64(drawn)).astype(dtype)
        turned = drawn.transpose(np.argsort(order))
        arrays.append(turned[(*(slice(None, None, step) for step in steps), ...)])
    return [*arrays, 1 + call % 2 * grows, 0.25 + call * grows]


def program(seed, grows):
    """Statements are tried on the first arguments, and kept if NumPy takes them."""
    choose, names, lines = random.Random(seed), ["v0", "v1", "v2"], []
    scope = dict(zip([*names, "n", "r"], arguments(seed, 0, grows)), np=np)

    def key():
        return ", ".join(choose.choices(INDICES, k=choose.randint(1, 2)))

    while len(lines) < 9:
        is_write = choose.random() < 0.3
        a, b = choose.choice(names[-3:] if choose.random() < 0.6 else names), choose.choice(names)
        k = choose.choice(NUMBERS)
        line = choose.choice(WRITES if is_write else EXPRESSIONS).format(
            **dict(a=a, b=b, k=k, x=choose.choice([b, b, k]), key=key(), other=key()),
            op=choose.choice(OPERATORS),
            arithmetic=choose.choice("+-*/"),
            dtype=choose.choice(DTYPES),
            axis=choose.choice([0, -1, 1]),
        )
        line = line if is_write else f"v{len(names)} = {line}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(line, scope)
        except (ArithmeticError, TypeError, ValueError, IndexError):
            continue
        lines.append(line)
        names += [] if is_write else [f"v{len(names)}"]
    kept = [name for name in names[:-1] if choose.random() < 0.3] + names[-1:]
    return "\n    ".join(["def drawn(v0, v1, v2, n, r):", *lines, f"return {', '.join(kept)}"])


def check(seed):
    grows = seed % 2
    source, scope = program(seed, grows), {"np": np}
    exec(source, scope)
    compiled = emberjit.jit(scope["drawn"], strict=True)
    try:
        for call in range(5):
            with np.errstate(all="ignore" if seed % 3 == 0 else None):
                expected, warned = observe(scope["drawn"], arguments(seed, call, grows))
                actual, we_warned = observe(compiled, arguments(seed, call, grows))
            assert len(expected) == len(actual), (expected[0], actual[0])
            for one, other in zip(expected, actual):
                assert_same(one, other, exact=True)
            assert relations(expected) == relations(actual)
            assert warned == we_warned
    except Exception as error:
        error.add_note(f"seed {seed}, call {call}:\n{source}")
        raise
    return emberjit.stats(compiled)


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_programs_agree(first):
    counts = [check(seed) for seed in range(first, first + 20)]
    assert sum(stats.kernels > 0 and stats.replayed > 0 for stats in counts) >= 10


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    for each in range(start, start + count):
        check(each)
    print(f"{count} programs agree")
