"""Generated tensor programs through `jit(strict=True)`, against eager.

A program is Python source over a few tensors: views, writes in place, reductions and arithmetic in
mixed dtypes. It is called at several sizes, on inputs with odd strides that may share memory.
Where an input requires a gradient, a backward pass follows.
Elements are small multiples of a half, so that the order of a sum changes nothing.

    PYTHONPATH=tests python -m suites.tensor_programs [--count 20000] [--seed 0]
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st
from suites.tensor_comparison import Tally, compare, duplicate, with_backward

import emberjit

# An input whose dtype is TRACKED is a float32 one that requires a gradient.
TRACKED = "tracked"
DTYPES = ("float32", TRACKED, "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")
LAYOUTS: dict[str, Callable[[Callable[..., torch.Tensor], int, int], torch.Tensor]] = {
    "dense": lambda make, n, m: make(n, m),
    "transposed": lambda make, n, m: make(m, n).t(),
    "stepped": lambda make, n, m: make(n, 2 * m)[:, ::2],
    "inset": lambda make, n, m: make(n + 2, m + 3)[1:-1, 2:-1],
    "broadcast": lambda make, n, m: make(1, m).expand(n, m),
    "row": lambda make, n, m: make(m),
    "column": lambda make, n, m: make(n, 1),
    "scalar": lambda make, n, m: make(),
    "batched": lambda make, n, m: make(n, 2, m).transpose(0, 1),
}
# Inputs that share memory with the one before.
ALIASES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "same": lambda x: x,
    "alias": lambda x: x[...],
    "first": lambda x: x[:1] if x.dim() else x[None],
}

# In a template, a, b and c are tensors, k is an integer and s the function's changing number.
VIEWS = (
    *("{a}.transpose(0, -1)", "{a}[1:]", "{a}[:-1]", "{a}[..., ::2]", "{a}[..., {k}:]", "{a}[0]"),
    *("{a}[..., -1]", "{a}[None]", "{a}.unsqueeze(-1)", "{a}.squeeze()", "{a}.reshape(-1)"),
    *("{a}.view(-1)", "{a}.flatten(-2)", "{a}.reshape({a}.shape[::-1])", "{a}.expand_as({b})"),
    *("{a}.diagonal()", "{a}.contiguous()", "{a}.detach()", "{a}.chunk(2, -1)[-1]"),
    *("{a}.narrow(-1, 0, {a}.size(-1) // 2)", "{a}.unfold(-1, 2, 1)", "{a}.split(2)[0]"),
    *("{a}.to({b}.dtype)", "{a}.movedim(0, -1)", "{a}[: len({b})]", "{a}.unbind(-1)[0]"),
    *("{a}.data", "{a}.view(torch.uint8)[..., :1]", "{a}.as_subclass(torch.Tensor)"),
)
VALUES = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {k}", "{a} + s", "s - {a}", "{a} / 2", "-{a}"),
    *("{a} > {b}", "{a} == {k}", "{a} & {b}", "{a} ^ {b}", "~{a}", "{a}.abs()", "{a}.relu()"),
    *("{a} // 2", "{a} % 3", "{a}.clamp(-2, s)", "torch.maximum({a}, {b})", "{a}.floor()"),
    *("torch.where({a} > 0, {b}, {c})", "{a}.masked_fill({b} > 0, {k})", "{a}.clone()"),
    *("{a}.float()", "{a}.long()", "{a}.bool()", "{a}.bfloat16()", "{a} * {a}.size(0)"),
    *("{a}.sum()", "{a}.sum(0)", "{a}.sum(-1, keepdim=True)", "{a}.amax(-1)", "{a}.argmax(0)"),
    *("{a}.any(-1)", "{a}.cumsum(-1)", "{a}.flip(-1)", "{a}.roll({k}, 0)", "{a}.tril()"),
    *("torch.cat([{a}, {b}], -1)", "torch.cat([{a}, {b}])", "torch.stack([{a}, {b}], -1)"),
    *("{a}[{b} > 0]", "{a}[{b}.long() % 2]", "{a}.repeat(2, 1, 1)", "{a} @ {b}.mT"),
    *("torch.zeros_like({a})", "{a}.new_full({b}.shape, s)", "torch.arange({a}.size(-1))"),
    *("torch.randint_like({a}, 2)", "torch.nn.functional.pad({a}, (1, {k}))"),
    "{a} + {b}.sum().item()",
)
WRITES = (
    *("{a}.add_({b})", "{a}.mul_({b})", "{a} += {k}", "{a} *= s", "{a}.sub_({b}, alpha=2)"),
    *("{a}.copy_({b})", "{a}.zero_()", "{a}.fill_(s)", "{a}.neg_()", "{a}.clamp_(-1, 1)"),
    *("{a}[0] = {k}", "{a}[..., 1:] = {b}[..., :-1]", "{a}[..., ::2] *= 2", "{a}[-1] = {b}[0]"),
    *("{a}[{b} > 0] = {k}", "{a}.masked_fill_({b} < 0, 1)", "{a}[...] = {b} + {c}"),
    *("torch.add({b}, {c}, out={a})", "{a}[1:] += {b}[1:]", "{a}.logical_not_()"),
    *("{a}.index_fill_(0, torch.tensor([0]), {k})", "{a}.random_(2)"),
    *("with torch.no_grad(): {a}.add_({b})", "{a}.unsqueeze_(0)", "{a}.transpose_(0, -1)"),
    *("if {b}.sum() > 0: {a}.add_(1)", "{a}.data = {b}.to({a}.dtype) * 2"),
)


class Program(NamedTuple):
    """`calls` has the rows, the columns and the number of each call."""

    inputs: list[tuple[str, str]]
    statements: list[tuple[str, tuple[int, ...], int]]
    returned: list[int]
    calls: list[tuple[int, int, int]]


_choice = st.integers(0, 7)
_size = st.sampled_from((3, 4, 2, 5, 1, 0, 8, 17, 33))
_template = st.one_of(*map(st.sampled_from, (VALUES, VIEWS, WRITES)))
programs = st.builds(
    Program,
    st.lists(
        st.tuples(st.sampled_from([*LAYOUTS, *ALIASES]), st.sampled_from(DTYPES)),
        min_size=1,
        max_size=3,
    ),
    st.lists(
        st.tuples(_template, st.tuples(_choice, _choice, _choice), st.integers(0, 3)),
        min_size=4,
        max_size=14,
    ),
    st.lists(_choice, min_size=1, max_size=3),
    st.lists(st.tuples(_size, _size, st.integers(-2, 3)), min_size=3, max_size=5),
)


def arguments(program: Program, rows: int, columns: int, number: int) -> list[Any]:
    generator = torch.Generator().manual_seed(rows * 100 + columns)
    tensors: list[torch.Tensor] = []
    for layout, name in program.inputs:
        dtype = torch.float32 if name == TRACKED else getattr(torch, name)

        def make(*sizes: int, dtype: torch.dtype = dtype) -> torch.Tensor:
            whole = torch.randint(-3, 4, sizes, generator=generator)
            return (whole / 2 if dtype.is_floating_point else whole).to(dtype)

        if layout in ALIASES and tensors:
            tensors.append(ALIASES[layout](tensors[-1]))
        else:
            tensors.append(LAYOUTS.get(layout, LAYOUTS["dense"])(make, rows, columns))
            tensors[-1].requires_grad_(name == TRACKED)
    return [number, *tensors]


def source_of(program: Program) -> str:
    """Without the statements that fail on the first call. Others may fail at other sizes."""
    names = [f"x{number}" for number in range(len(program.inputs))]
    lines = [f"def program(s, {', '.join(names)}):"]
    scope = dict(zip(["s", *names], duplicate(arguments(program, *program.calls[0]))), torch=torch)
    for template, picks, constant in program.statements:
        a, b, c = (names[-1 - pick % len(names)] for pick in picks)
        line = template.format(a=a, b=b, c=c, k=constant)
        name = None if template in WRITES else f"x{len(names)}"
        line = line if name is None else f"{name} = {line}"
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, scope)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if name is None or scope[name].numel() <= 5000:
            lines.append(f"    {line}")
            names += [name] if name else []
    returned = [names[-1], *(names[-1 - pick % len(names)] for pick in program.returned[1:])]
    return "\n".join([*lines, f"    return {', '.join(returned)}"])


def check_program(program: Program, tally: Tally) -> None:
    source, scope = source_of(program), {"torch": torch}
    exec(source, scope)
    plain: Any = scope["program"]
    jitted = emberjit.jit(plain, strict=True)
    for call in program.calls:
        try:
            replayed = compare(plain, jitted, arguments(program, *call), through=with_backward)
        except Exception as error:
            error.add_note(f"{source}\ninputs {program.inputs}, at {call} of {program.calls}")
            raise
        tally["replayed" if replayed else "right but not replayed"] += 1
    tally["programs"] += 1


def run_programs(
    count: int, seed: int, *, shrink: bool = True, check: Callable[..., None] = check_program
) -> Tally:
    """Raises for the first program that differs. One that has passed before does not count."""
    passed: set[tuple[str, str]] = set()
    tally, phases = Tally(), [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs)
    def agrees(program: Program) -> None:
        identity = source_of(program), str(program.inputs)
        hypothesis.assume(identity not in passed)
        check(program, tally)
        passed.add(identity)

    agrees()
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    return run_programs(options.count, options.seed).report()


if __name__ == "__main__":
    sys.exit(main())
