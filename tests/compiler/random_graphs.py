"""Seeded random tensor programs. `python random_graphs.py FIRST LAST` checks a range of seeds.

A program is grown one statement at a time on real tensors, and a statement that eager refuses is
dropped. Values are small whole numbers and operations are exact, so sums do not depend on their
order and every result must equal eager's.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from planning import Compiled, Cut, copy_of
from targets import runnable_targets

from emberjit.backends.cpu.target import Target

DTYPES = [torch.float32] * 6 + [torch.float64, torch.int64, torch.int32, torch.int16, torch.bool]
DTYPES += [torch.bfloat16, torch.float16]
SIZES = [1, 2, 3, 4, 5, 6, 8, 9, 12, 17, 33]
LARGE_SIZES = [2, 3, 40, 64, 130, 257, 1100]

UNARY = [
    "{a} * 2", "{a} + 1", "3 - {a}", "-{a}", "{a}.abs()", "{a}.relu()", "{a}.clone()", "{a} > 0",
    "{a}.contiguous()", "{a}.float()", "{a}.long()", "{a}.double()", "{a}.clamp(-2, 3)", "{a} % 3",
    "torch.zeros_like({a})", "{a}.flip({d})", "{a}.roll(2, {d})", "{a}.tril()", "{a}.cumsum({d})",
    "F.pad({a}, (1, 2))", "F.pad({a}, (0, 1, 1, 0), value=2)", "{a}.repeat_interleave(2, {d})",
    "{a} + torch.arange({a}.size(-1))", "torch.cat({a}.chunk(2, {d})[::-1], {d})",
    "{a}.index_select({d}, torch.arange(5) % 2)",
]  # fmt: skip
REDUCTIONS = [
    "{a}.sum({d})", "{a}.sum({d}, keepdim=True)", "{a}.amax({d}, keepdim=True)", "{a}.sum()",
    "{a}.amin(({d}, {e}))", "{a}.argmax({d})", "({a} > 1).any({d})", "{a}.max({d})[0]",
    "{a} - {a}.amax({d}, keepdim=True)", "{a} - {a}.amin(-1, keepdim=True)", "{a} + {a}.max()",
    "{a}.sum(-1, keepdim=True) % 5 + {a}",
]  # fmt: skip
VIEWS = [
    "{a}.transpose({d}, {e})", "{a}.reshape(-1)", "{a}.flatten({d})", "{a}.unsqueeze({d})",
    "{a}[1:]", "{a}[..., :-1]", "{a}[..., 1:]", "{a}[::2]", "{a}[..., 1::2]", "{a}.select({d}, 1)",
    "torch.unflatten({a}, {d}, (2, -1))", "torch.unflatten({a}, {d}, (-1, 3))", "{a}.diagonal()",
    "{a}.chunk(2, {d})[1]", "{a}.unsqueeze(0).expand(2, *[-1] * {a}.dim())", "{a}.detach()",
    "{a}.flatten(0, 1)", "{a}.reshape(-1)[3:]", "{a}.view_as({b})", "{a}.unfold({d}, 2, 1)",
]  # fmt: skip
BINARY = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "torch.maximum({a}, {b})", "{a} == {b}",
    "torch.where({a} > 0, {b}, {c})", "torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})",
    "{a}.masked_fill({b} > 0, 1)", "{a}.gather({d}, ({b} > 0).long())", "{a}[({b} > 0).long()]",
    "{a}.long() // ({b}.long().abs() + 1)", "{a} @ {b}.mT", "{a}[..., 1:] + {b}[..., :-1]",
]  # fmt: skip
WRITES = [
    "{a}.add_({b})", "{a}.mul_(2)", "{a}.copy_({b})", "{a}.zero_()", "{a}.fill_(3)", "{a}.neg_()",
    "{a}.sub_({b} * 2)", "{a}.copy_({a}.flip({d}))", "{a}[1:].copy_({a}[:-1] + 1)", "{a}.relu_()",
    "{a}[0].add_(1)", "{a}.masked_fill_({b} > 0, 2)", "{a}.cumsum_({d})", "{a}.clamp_(-3, 3)",
    "{a}.copy_({a}.transpose({d}, {e}).clone())", "{a}.sub_({a}.amax({d}, keepdim=True))",
]  # fmt: skip
KINDS = [UNARY, UNARY, REDUCTIONS, VIEWS, VIEWS, BINARY, BINARY, WRITES]


class Program:
    def __init__(self, seed: int) -> None:
        self.random = rng = random.Random(seed)
        self.is_large = seed % 8 == 7
        rank = rng.randint(1, 3 if self.is_large else 4)
        while True:
            self.shape = [rng.choice(LARGE_SIZES if self.is_large else SIZES) for _ in range(rank)]
            if torch.Size(self.shape).numel() <= (400_000 if self.is_large else 5000):
                break
        self.input_seeds = [rng.random() for _ in range(rng.randint(1, 3))]
        self.lines: list[str] = []
        self.values = dict(zip(self.names(), self.inputs()))
        for _ in range(rng.randint(3, 24)):
            self.grow()
        made = list(self.values)[len(self.input_seeds) :] or ["x0"]
        results = {made[-1], *rng.sample(made, min(len(made), rng.randint(0, 3)))}
        self.source = self.text(sorted(results))

    def names(self) -> list[str]:
        return [f"x{k}" for k in range(len(self.input_seeds))]

    def inputs(self, grow: int = 0) -> list[torch.Tensor]:
        """With `grow`, the same layouts at other sizes."""
        shape = [size if size == 1 else size + grow for size in self.shape]
        return [_input(random.Random(seed), shape) for seed in self.input_seeds]

    def text(self, results: list[str]) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def program({', '.join(self.names())}):\n{body}    return [{', '.join(results)}]"

    def function(self, source: str) -> Callable[..., list[torch.Tensor]]:
        scope = {"torch": torch, "F": F}
        exec(source, scope)
        return scope["program"]

    def grow(self) -> None:
        rng, names = self.random, list(self.values)
        a = rng.choice(names[-3:] if rng.random() < 0.6 else names)
        alike = [name for name in names if self.values[name].shape == self.values[a].shape]
        b, c = (rng.choice(alike if rng.random() < 0.7 else names) for _ in range(2))
        d, e = (rng.randrange(max(1, self.values[a].dim())) for _ in range(2))
        kind = rng.choice(KINDS)
        template = rng.choice(kind)
        if "{b}" in template and self.values[a].numel() * self.values[b].numel() > 10**7:
            b = c = a
            if "[(" in template or "@" in template:
                return
        if kind is WRITES and (_overlaps_itself(self.values[a]) or self.is_racy(template, a, b)):
            return
        self.lines.append(f"v{len(names)} = {template.format(a=a, b=b, c=c, d=d, e=e)}")
        try:
            values = self.function(self.text([*names, f"v{len(names)}"]))(*self.inputs())
        except (RuntimeError, IndexError, TypeError):
            values = None
        if values is None or not all(map(_is_tame, values)):
            self.lines.pop()
        else:
            self.values = dict(zip([*names, f"v{len(names)}"], values))

    def is_racy(self, template: str, a: str, b: str) -> bool:
        """Eager's own result is undefined when it reads memory that it is writing."""
        owners = {self.values[name].untyped_storage().data_ptr() for name in (a, b)}
        return "({b})" in template and a != b and len(owners) == 1


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


def _is_tame(tensor: torch.Tensor) -> bool:
    """Whether even the sum of all magnitudes is exact in float32."""
    return tensor.numel() <= 10**6 and tensor.double().abs().sum() < 2**23


def _input(rng: random.Random, shape: list[int]) -> torch.Tensor:
    if rng.random() < 0.25:
        shape = [size if rng.random() < 0.6 else 1 for size in shape][rng.randint(0, 1) :]
    order = list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    gaps = [rng.random() < 0.12 for _ in shape]
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    whole = [shape[axis] * 2 + 1 if gaps[axis] else shape[axis] for axis in order]
    tensor = torch.randint(-3, 4, whole, generator=generator).to(rng.choice(DTYPES))
    tensor = tensor.permute([order.index(axis) for axis in range(len(shape))])
    return tensor[tuple(slice(1, None, 2) if gap else slice(None) for gap in gaps)]


def check_seed(seed: int, target: Target | None = None) -> int:
    """Returns the number of kernels launched."""
    program = Program(seed)
    function, inputs = program.function(program.source), program.inputs()
    symbolic = seed % 3 == 0
    try:
        compiled = Compiled(function, *inputs, symbolic=symbolic, target=target)
        compiled.check(*inputs, exact=True)
        for grow in (1, 6, -1) * symbolic:
            others = program.inputs(grow)
            if (
                "size(-1)" not in program.source
                and _runs(function, others)
                and compiled.fits(*others)
            ):
                compiled.check(*others, exact=True)
    except Cut:
        return 0
    except Exception as error:
        layouts = [(t.dtype, tuple(t.shape), t.stride()) for t in inputs]
        error.add_note(f"seed {seed}, symbolic={symbolic}, inputs {layouts}\n{program.source}")
        raise
    return compiled.launches


def _runs(function: Callable[..., list[torch.Tensor]], inputs: list[torch.Tensor]) -> bool:
    try:
        return all(map(_is_tame, function(*map(copy_of, inputs))))
    except (RuntimeError, IndexError):
        return False


if __name__ == "__main__":
    import traceback

    targets, failures, launches = runnable_targets(), 0, 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            launches += check_seed(number, targets[number // 8 % len(targets)])
        except Exception:
            failures += 1
            traceback.print_exc(limit=-3)
    print(f"{failures} failures, {launches} kernels launched")
    sys.exit(bool(failures))
