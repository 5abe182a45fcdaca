"""`emberjit.maps` beside TensorFlow's `map_ops`: values, gradients and errors.

Random scripts of the seven functions run on both, and on ours under `jit` too. A script keeps every
version of its map and may go on from any. Each difference that docs/maps.md lists is checked also.

    python tests/suites/tensorflow_maps.py [--count 1000] [--seed 0]
"""

from __future__ import annotations

import argparse
import functools
import random
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import torch
from tensorflow.python.ops import map_ops

import emberjit

KEY_FAMILIES = [
    [np.array(n, np.int32) for n in (1, 2, -3)],
    [np.array(n, np.int64) for n in (1, 1 << 40)],
    [np.array(x, np.float32) for x in (0, 1, 2.5, np.inf)],
    [np.array(row, np.int32) for row in ([1], [2], [1, 2], [[1]])],
    [np.array(rows, np.float64) for rows in ([[1, 2], [3, 4]], [[1, 3], [2, 4]])],
    [np.array(flag) for flag in (True, False)],
    ["", "1", "ключ"],
]
# What each side's message has, for each kind of error.
ERRORS = {
    "missing": ("Could not find key", KeyError, ""),
    "dtype": ("does not match requested dtype", TypeError, "dtype"),
    "empty": ("empty map", ValueError, "empty"),
    "shapes": ("same shape", ValueError, "mixed shapes"),
}

# A function's name, a version's number, a key, a value's number and the name of a dtype.
Step = tuple[str, int, Any, int, str]


class Side(NamedTuple):
    call: Callable[..., Any]
    tensor: Callable[[Any], Any]
    dtype: Callable[[str], Any]
    plain: Callable[[Any], Any]


def _call_theirs(name: str, *args: Any) -> Any:
    try:
        return getattr(map_ops, name)(*args)
    except tf.errors.InvalidArgumentError as error:
        return next((k for k, (text, _, _) in ERRORS.items() if text in error.message), repr(error))


def _call_ours(wrap: Callable[..., Any], name: str, *args: Any) -> Any:
    try:
        return wrap(getattr(emberjit.maps, name))(*args)
    except (KeyError, TypeError, ValueError) as error:
        kinds = (
            k for k, (_, cls, text) in ERRORS.items() if type(error) is cls and text in str(error)
        )
        return next(kinds, repr(error))


def _their_plain(tensor: Any) -> Any:
    if tensor.dtype == tf.string:
        return [item.decode() for item in tensor.numpy()]
    return np.asarray(tensor.numpy())


def _our_side(wrap: Callable[..., Any]) -> Side:
    return Side(
        functools.partial(_call_ours, wrap),
        lambda array: array if isinstance(array, str) else torch.tensor(array),
        lambda name: str if name == "string" else getattr(torch, name),
        lambda tensor: tensor if isinstance(tensor, list) else tensor.detach().numpy(),
    )


jitted = functools.cache(functools.partial(emberjit.jit, strict=True))
THEIRS = Side(_call_theirs, tf.convert_to_tensor, tf.as_dtype, _their_plain)
OURS = _our_side(lambda function: function)
JITTED = _our_side(jitted)


def _dtype_name(array: Any) -> str:
    return "string" if isinstance(array, str) else array.dtype.name


def script(chance: random.Random, *, replaces: bool) -> tuple[list[np.ndarray], list[Step]]:
    """Unless it `replaces`, a script inserts no key twice."""
    keys = [key for family in chance.sample(KEY_FAMILIES, chance.choice((1, 2))) for key in family]
    values: list[np.ndarray] = []
    versions: list[dict[int, str]] = [{}]
    steps: list[Step] = []
    for _ in range(chance.randint(4, 24)):
        version = len(versions) - 1 if chance.random() < 0.7 else chance.randrange(len(versions))
        held = versions[version]
        name = chance.choice(["insert", "lookup"] * 3 + ["erase", "size", "has_key", "stack_keys"])
        n = chance.choice(list(held) if held and chance.random() < 0.6 else range(len(keys)))
        dtype = held.get(n, "float32")
        if name == "insert":
            if not replaces and any(n in version for version in versions):
                continue
            shape = chance.choice([(), (3,), (2, 2)])
            halves = np.array([chance.randint(-6, 6) / 2 for _ in np.ndindex(shape)])
            values.append(halves.reshape(shape).astype(chance.choice(("f4", "f4", "f8", "i4"))))
            versions.append(held | {n: values[-1].dtype.name})
        elif name == "erase" and n in held:
            versions.append({other: held[other] for other in held if other != n})
        elif name == "lookup" and chance.random() < 0.1:
            dtype = "int64"
        elif name == "stack_keys":
            dtype = _dtype_name(keys[n])
            # With both faults, which one TensorFlow reports depends on the order of its hashes.
            if len({_dtype_name(keys[k]) for k in held}) > 1 and _mixes_shapes(keys, held):
                continue
            if _mixes_shapes(keys, held):
                dtype = _dtype_name(keys[next(iter(held))])
        steps.append((name, version, keys[n], len(values) - 1, dtype))
    return values, steps


def _mixes_shapes(keys: list[Any], held: dict[int, str]) -> bool:
    return len({np.shape(keys[n]) for n in held}) > 1


def perform(side: Side, values: list[Any], steps: list[Step]) -> tuple[list, list]:
    """What each step gave, and the cubes of the floats that lookups gave."""
    versions, seen, losses = [side.call("empty_tensor_map")], [], []
    for name, version, key, number, dtype in steps:
        key, wanted = side.tensor(key), side.dtype(dtype)
        args = {"size": [], "has_key": [key], "stack_keys": [wanted]}.get(name, [key, wanted])
        args = [key, values[number]] if name == "insert" else args
        result = side.call(f"tensor_map_{name}", versions[version], *args)
        if isinstance(result, str):
            seen.append(result)
        elif name in ("insert", "erase"):
            versions.append(result)
        else:
            plain = side.plain(result)
            seen.append(_described(plain, unordered=name == "stack_keys"))
            if name == "lookup" and plain.dtype.kind == "f":
                losses.append(result * result * result)
    return seen, losses


def _described(array: Any, *, unordered: bool = False) -> Any:
    if isinstance(array, list):
        return sorted(array)
    return array.dtype.name, array.shape, sorted(array.tolist()) if unordered else array.tolist()


def _gradients_seen(side: Side, gradients: Any) -> list[Any]:
    return [None if one is None else _described(side.plain(one)) for one in gradients]


def their_run(arrays: list[np.ndarray], steps: list[Step], twice: bool) -> list[Any]:
    values = list(map(tf.convert_to_tensor, arrays))
    floats = [value for value in values if value.dtype.is_floating]
    with tf.GradientTape() as outer:
        outer.watch(floats)
        with tf.GradientTape() as inner:
            inner.watch(floats)
            seen, losses = perform(THEIRS, values, steps)
        if not losses:
            return [seen, [], []]
        first = inner.gradient(losses, floats)
    if not twice:
        return [seen, _gradients_seen(THEIRS, first), []]
    zeros = tf.UnconnectedGradients.ZERO
    second = outer.gradient(
        [g for g in first if g is not None], floats, unconnected_gradients=zeros
    )
    return [seen, _gradients_seen(THEIRS, first), _gradients_seen(THEIRS, second)]


def our_run(side: Side, arrays: list[np.ndarray], steps: list[Step], twice: bool) -> list[Any]:
    values = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    floats = [value for value in values if value.requires_grad]
    seen, losses = perform(side, values, steps)
    if not losses:
        return [seen, [], []]
    total = sum(loss.sum() for loss in losses)
    first = torch.autograd.grad(total, floats, create_graph=True, allow_unused=True)
    if not twice:
        return [seen, _gradients_seen(side, first), []]
    total = sum(gradient.sum() for gradient in first if gradient is not None)
    second = torch.autograd.grad(total, floats, materialize_grads=True)
    return [seen, _gradients_seen(side, first), _gradients_seen(side, second)]


def _with(side: Side, *keys: Any) -> Any:
    table = side.call("empty_tensor_map")
    for key in keys:
        table = side.call("tensor_map_insert", table, key, side.tensor(np.float32(1)))
    return table


def _finds(side: Side, inserted: Any, sought: Any) -> bool:
    return bool(side.call("tensor_map_has_key", _with(side, inserted), side.tensor(sought)))


def _stacks_in_order(side: Side) -> bool:
    keys = [side.tensor(np.array(n)) for n in range(50)]
    stacked = side.call("tensor_map_stack_keys", _with(side, *keys), side.dtype("int64"))
    return bool((side.plain(stacked) == keys).all())


def _erases_as_any_dtype(side: Side) -> bool:
    return not isinstance(side.call("tensor_map_erase", _with(side, 1), 1, side.dtype("bool")), str)


def _takes_text(side: Side) -> bool:
    return not isinstance(side.call("tensor_map_insert", _with(side), 1, "text"), str)


def _mixes_second_derivatives(side: Side) -> bool:
    """Of x ** 3 + y ** 3, where y has replaced x."""
    key, values = np.array(0), [np.array(1.0), np.array(2.0)]
    steps = [
        (name, n + (name == "lookup"), key, n, "float64")
        for n in (0, 1)
        for name in ("insert", "lookup")
    ]
    run = their_run if side is THEIRS else functools.partial(our_run, side)
    return [value for _, _, value in run(values, steps, True)[2]] != [6, 12]


# What is true in TensorFlow and false here.
DIFFERENCES: dict[str, Callable[[Side], bool]] = {
    "an int is an int32": lambda side: _finds(side, 1, np.array(1, np.int32)),
    "a float is a float32": lambda side: _finds(side, 1.5, np.array(1.5, np.float32)),
    "keys stack in the order of their hashes": lambda side: not _stacks_in_order(side),
    "erase ignores value_dtype": _erases_as_any_dtype,
    "a value may be a string": _takes_text,
    "a replaced value's second derivative is wrong": _mixes_second_derivatives,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, counts, wrong = parser.parse_args(), Counter[str](), []
    for number in range(options.count):
        # TensorFlow's second derivatives are right only where no value is replaced.
        twice = number % 3 == 0
        values, steps = script(random.Random(f"{options.seed} {number}"), replaces=not twice)
        expected = their_run(values, steps, twice)
        for side in (OURS, JITTED):
            if (found := our_run(side, values, steps, twice)) != expected:
                wrong.append(f"script {number}: {steps}\nexpected {expected}\ngot      {found}")
        counts.update(f"errors ({one})" if one in [*ERRORS] else "values" for one in expected[0])
        counts.update({"gradients": len(expected[1]), "second derivatives": len(expected[2])})
    for number, finds in ((-0.0, False), (np.nan, True)):
        inserted, sought = np.array(abs(number)), np.array(number)
        if any(_finds(side, side.tensor(inserted), sought) != finds for side in (THEIRS, OURS)):
            wrong.append(f"the key {number} is not compared by its bytes")
    for name, holds in DIFFERENCES.items():
        if not holds(THEIRS) or holds(OURS):
            wrong.append(f"no longer a difference: {name}")
    if not emberjit.stats(jitted(emberjit.maps.tensor_map_lookup)).replayed:
        wrong.append("nothing was replayed")
    print(*wrong[:10], sep="\n")
    print(f"TensorFlow {tf.__version__}:", *(f"{n} {what}," for what, n in sorted(counts.items())))
    print(f"{options.count} scripts and {len(DIFFERENCES)} differences, {len(wrong)} failed")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
