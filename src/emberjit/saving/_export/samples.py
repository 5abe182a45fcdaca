"""Arguments to record on: the user's examples, made-up ones, and either at other sizes."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.recorder.reasons import LIMITS
from emberjit.runtime.sketches import OTHER, Blank, Nest, Sketch, sketch_call

# Dimensions that may have to change together: their size, and their axis or None for any.
Group = tuple[int, int | None]
# Sizes in place of 1. Each group gets its own, so that a recording does not take two for equal.
_LARGER = (2, 3, 5, 7)
_LONG = LIMITS.unrolled_tests + 3
_MOST_GROUPS = 12
_MOST_COMBINED = 3


class Sample(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    grad: bool

    def sketch(self) -> Sketch:
        return sketch_call(None, self.args, self.keywords)._replace(grad=self.grad)


def samples_from(examples: Any) -> list[Sample]:
    advice = "each a tuple of arguments or a dict of keywords, as in examples=[(x,)]"
    if isinstance(examples, Mapping | str | torch.Tensor | np.ndarray) or not isinstance(
        examples, Iterable
    ):
        raise TypeError(f"examples must be a list of examples, {advice}, not {_shown(examples)}")
    samples = []
    for number, example in enumerate(examples):
        if isinstance(example, tuple):
            samples.append(Sample(tuple(example), {}, torch.is_grad_enabled()))
        elif isinstance(example, Mapping) and all(type(key) is str for key in example):
            samples.append(Sample((), dict(example), torch.is_grad_enabled()))
        else:
            raise TypeError(f"examples[{number}] is {_shown(example)}, but they must be {advice}")
    return samples


def _shown(value: object) -> str:
    return reprlib.repr(value) if isinstance(value, str) else f"a {type(value).__name__}"


def _blanks_in(part: Any) -> Iterator[Blank]:
    if type(part) is Blank:
        yield part
    elif type(part) is Nest:
        for inner in part.parts:
            yield from _blanks_in(inner)


def _is_whole(part: Any) -> bool:
    return part is not OTHER and (type(part) is not Nest or all(map(_is_whole, part.parts)))


def _parts_of(value: Any, nest: Nest) -> Iterable[Any]:
    if nest.keys is None:
        return tuple(value)
    return tuple((value if nest.cls is dict else vars(value)).values())


def _build(part: Any, model: Any, make: Callable[[Blank, Any], Any]) -> Any:
    """An object like a sketch. `model` is what was sketched, or OTHER if that is gone."""
    if type(part) is Blank:
        return make(part, model)
    if type(part) is not Nest:
        return model if part is OTHER else part
    models = itertools.repeat(OTHER) if model is OTHER else _parts_of(model, part)
    items = [_build(inner, one, make) for inner, one in zip(part.parts, models)]
    if part.keys is None:
        is_named = part.cls not in (tuple, list, torch.Size)
        return tuple.__new__(part.cls, items) if is_named else part.cls(items)
    if part.cls is dict:
        return dict(zip(part.keys, items))
    made: Any = object.__new__(part.cls)
    vars(made).update(zip(part.keys, items))
    return made


def _sample(sketch: Sketch, model: Sample | None, make: Callable[[Blank, Any], Any]) -> Sample:
    made: dict[int, Any] = {}

    def once(blank: Blank, original: Any) -> Any:
        if blank.number not in made:
            made[blank.number] = make(blank, original)
        return made[blank.number]

    args, keywords = (OTHER, OTHER) if model is None else model[:2]
    return Sample(
        _build(sketch.args, args, once), _build(sketch.keywords, keywords, once), sketch.grad
    )


def made_up(sketch: Sketch) -> Sample | None:
    """Floats are between 0 and 1 and integers are 0, which most operations accept."""
    if not (_is_whole(sketch.args) and _is_whole(sketch.keywords)):
        return None
    generator = torch.Generator().manual_seed(0)

    def make(blank: Blank, _: Any) -> Any:
        numbers = torch.rand(blank.shape, generator=generator, dtype=torch.float32, device="cpu")
        numbers = numbers * 0.9 + 0.05
        if blank.device is None:
            return numbers.numpy().astype(blank.dtype)
        return numbers.to(blank.device, blank.dtype).requires_grad_(blank.requires_grad)

    return _sample(sketch, None, make)


def separated(sample: Sample) -> Sample | None:
    """If it has one tensor in two places, as in `(x, x)`: the same with a copy in each."""
    sketch = sample.sketch()
    blanks = [*_blanks_in(sketch.args), *_blanks_in(sketch.keywords)]
    if len(set(blanks)) == len(blanks):
        return None

    def make(blank: Blank, original: Any) -> Any:
        if blank.device is None:
            return original.copy()
        return original.detach().clone().requires_grad_(blank.requires_grad)

    args, keywords = (_build(*pair, make) for pair in zip((sketch.args, sketch.keywords), sample))
    return Sample(args, keywords, sample.grad)


def _larger(axis: int | None) -> int:
    return _LARGER[(axis or 0) % len(_LARGER)]


def resized(sample: Sample, groups: Iterable[Group], to: int = 1) -> Sample:
    """With each group's dimensions at size `to`, or from 0 or 1 filled up to a larger one."""
    sizes = {(size, axis): to if size > 1 else _larger(axis) for size, axis in groups}

    def make(blank: Blank, original: Any) -> Any:
        result = original if blank.device is None else original.detach()
        for axis, size in enumerate(blank.shape):
            wanted = sizes.get((size, axis)) or sizes.get((size, None))
            if wanted is not None and not size:
                shape = (*result.shape[:axis], wanted, *result.shape[axis + 1 :])
                is_array = blank.device is None
                result = np.zeros(shape, result.dtype) if is_array else result.new_zeros(shape)
            elif wanted is not None:
                result = result[(slice(None),) * axis + ([0] * wanted,)]
        if blank.device is None:
            return np.array(result, order="C")
        return result.contiguous().requires_grad_(blank.requires_grad)

    return _sample(sample.sketch(), sample, make)


def emptied(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each without its rows."""
    return tuple(one if one is None or not one.dim() else one[:0].clone() for one in tensors)


def try_other_sizes(sample: Sample, attempt: Callable[[Sample], bool], *, shrink: bool) -> None:
    """Sizes 0 and 1 are constants in a recording, so they and the larger sizes need one each."""
    sketch = sample.sketch()
    shapes = [blank.shape for part in (sketch.args, sketch.keywords) for blank in _blanks_in(part)]
    # An image has no height of 1, unless it comes with one.
    places = sorted(
        {
            (axis, size)
            for shape in shapes
            for axis, size in enumerate(shape)
            if size < 2 or axis < 2 or len(shape) < 4
        }
    )
    groups: list[Group] = [(size, axis) for axis, size in places if shrink or size < 2]
    del groups[_MOST_GROUPS:]
    free = [group for group in groups if attempt(resized(sample, [group]))]
    for _, axis in (group for group in free if shrink and not group[0]):
        attempt(resized(resized(sample, [(0, axis)]), [(_larger(axis), axis)]))
    for size in dict.fromkeys(group[0] for group in groups if group not in free):
        is_spread = sum(group[0] == size for group in groups) > 1
        if is_spread and attempt(resized(sample, [(size, None)])):
            free.append((size, None))
    # A long dimension shows a loop over it to be one, and a short one then starts with that loop.
    for size, axis in (group for group in free if group[0] > 1):
        for length in _LONG, 2:
            attempt(resized(sample, [(size, axis)], to=length + (size == length)))
    for count in range(2, _MOST_COMBINED + 1):
        for chosen in itertools.combinations(free[:_MOST_COMBINED], count):
            attempt(resized(sample, chosen))


def without_prefix(sketch: Sketch, count: int) -> Sketch:
    return sketch._replace(args=dataclasses.replace(sketch.args, parts=sketch.args.parts[count:]))
