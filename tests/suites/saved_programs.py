"""Saves and loads generated programs and other people's models, and compares them with eager.

    PYTHONPATH=tests python -m suites.saved_programs [--count 1000] [--seed 0] [-v]
        [tensors] [state] [transformers] [keras]

`save` may refuse a program, and a loaded one may refuse a call that was no example, each with its
own error. Anything else must give eager's results, and leave eager's state and random stream.
"""

import argparse
import contextlib
import copy
import dataclasses
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from suites import stateful_programs, tensor_programs
from suites.tensor_comparison import duplicate

import emberjit
from emberjit.saving._programs.refusals import UnrecordedError

# Of the generated programs, those that also run compiled after loading.
COMPILED_SHARE = 0.1
# What only the call of a loaded program refuses.
LIMITS = re.compile("new `data` must keep|`out` must have the shape|cannot view bools")


def plain(value):
    """A result as containers of tensors and numbers, since a loaded one has classes of its own."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [type(value) is list, *map(plain, value)]
    if dataclasses.is_dataclass(value) or type(value).__module__.startswith("transformers."):
        return plain({name: one for name, one in vars(value).items() if not callable(one)})
    if isinstance(value, torch.Tensor):
        return value.detach()
    return value if isinstance(value, float) else torch.tensor(list(repr(value).encode()))


def assert_same(found, expected):
    torch.testing.assert_close(plain(found), plain(expected), rtol=2e-4, atol=2e-5, equal_nan=True)


def observe(function, args, keywords, seed):
    args, keywords = duplicate((list(args), keywords))
    torch.manual_seed(seed)
    return function(*args, **keywords), args, keywords, torch.rand(1)


class Trial:
    def __init__(self, folder, tally):
        self.path, self.tally = Path(folder, "program.safetensors"), tally

    def round_trip(self, jitted, examples):
        """The loaded program, or None if `save` refuses."""
        stream = torch.get_rng_state()
        try:
            emberjit.save(jitted, self.path, examples=examples)
        except ValueError as error:
            if not (found := re.match(r"cannot save .*?the program (.*)", str(error))):
                raise
            self.tally[f"refused: {found[1][:90]}"] += 1
            return None
        finally:
            assert torch.equal(torch.get_rng_state(), stream), "save has drawn random numbers"
        self.tally["saved"] += 1
        return emberjit.load(self.path)

    def agrees(self, eager, loaded, args=(), keywords=None, *, is_example):
        """False if the call was refused, or raises in eager too."""
        seed = sum(self.tally.values())
        try:
            expected = observe(eager, args, keywords or {}, seed)
        except Exception:
            with contextlib.suppress(Exception):
                observe(loaded, args, keywords or {}, seed)
                self.tally["wrong: only eager raises"] += 1
            assert not self.tally["wrong: only eager raises"], traceback.format_exc()
            return False
        try:
            found = observe(loaded, args, keywords or {}, seed)
        except ValueError as error:
            if not (
                LIMITS.search(str(error)) or (type(error) is UnrecordedError and not is_example)
            ):
                raise
            self.tally["calls refused as never recorded"] += 1
            return False
        assert_same(found, expected)
        self.tally["calls that agree"] += 1
        return True


def maybe_compiled(draw):
    return contextlib.nullcontext() if draw.random() < COMPILED_SHARE else emberjit.disable()


def names_in(source):
    return dict.fromkeys(re.findall(r"\bx\d+\b", source))


def tensor_program(draw, trial):
    layouts = [*tensor_programs.LAYOUTS, *tensor_programs.ALIASES]
    dtypes = [name for name in tensor_programs.DTYPES if name != tensor_programs.TRACKED]
    kinds = tensor_programs.VALUES, tensor_programs.VIEWS, tensor_programs.WRITES
    sizes = 3, 4, 2, 5, 1, 0, 8
    program = tensor_programs.Program(
        [(draw.choice(layouts), draw.choice(dtypes)) for _ in range(draw.randint(1, 3))],
        [
            (draw.choice(draw.choice(kinds)), draw.choices(range(8), k=3), draw.randint(0, 3))
            for _ in range(draw.randint(3, 10))
        ],
        draw.choices(range(8), k=3),
        [(*draw.choices(sizes, k=2), draw.randint(-2, 3)) for _ in range(6)],
    )
    source, scope = tensor_programs.source_of(program), {"torch": torch}
    # What is not returned may be dropped, and with it an error at other sizes.
    source = source[: source.rindex("return ")] + "return " + ", ".join(names_in(source))
    yield f"{source}\n{program.inputs} at {program.calls}"
    exec(source, scope)
    eager, jitted = scope["program"], emberjit.jit(scope["program"])
    calls = [tuple(tensor_programs.arguments(program, *call)) for call in program.calls]
    try:
        jitted(*duplicate(calls[0]))
    except Exception:
        return
    if draw.random() < 0.5:
        jitted, examples = emberjit.jit(eager), [duplicate(calls[0])]
    else:
        examples = []
    loaded = trial.round_trip(jitted, examples)
    if examples:
        assert_same(examples[0], calls[0])
    with maybe_compiled(draw):
        for number, args in enumerate(calls if loaded else ()):
            trial.agrees(eager, loaded, args, is_example=number == 0)


def stateful_program(draw, trial):
    def arguments():
        rows = draw.choice((1, 2, 3, 5))
        x = torch.tensor([[float(draw.randrange(7)) for _ in range(3)] for _ in range(rows)])
        return x, draw.randint(1, 3), *[x + 1] * (draw.random() < 0.2)

    body = stateful_programs.source_of(draw)
    earlier = [arguments() for _ in range(draw.choice((0, 0, 2, 6)))]
    examples = [arguments() for _ in range(draw.choice((0, 2) if earlier else (1, 6)))]
    yield body
    eager, original = stateful_programs.model_of(body), stateful_programs.model_of(body)
    jitted = emberjit.jit(original)
    with torch.set_grad_enabled(draw.random() < 0.5):
        emberjit.runtime.api.dispatcher_of(jitted).planner = None  # kernels are not in question
        for number, args in enumerate(earlier):
            assert_same(observe(jitted, args, {}, number), observe(eager, args, {}, number))
        for model in eager, original:
            model.train(len(body) % 2 == 0)
        loaded = trial.round_trip(jitted, examples)
    assert_same(original.state(), eager.state())
    if loaded is None:
        return
    calls = [*examples[:1], *earlier[:2], *(arguments() for _ in range(5))]
    with maybe_compiled(draw):
        for number, args in enumerate(calls):
            is_example = bool(examples) and number == 0 and "randint" not in body
            if not trial.agrees(eager, loaded, args, is_example=is_example):
                return  # it has changed some of its state, and eager all of it
            assert_same(dict(loaded.state_dict()), dict(eager.state_dict()))


def transformers_models():
    sys.path.insert(0, str(Path(__file__).parent))
    import tiny_transformers

    def run(architecture, draw, trial):
        yield architecture.model
        model, examples = architecture.build(), [architecture.inputs(n) for n in (False, True)]
        with torch.no_grad():
            if loaded := trial.round_trip(emberjit.jit(model), examples):
                trial.agrees(
                    model, loaded, (), examples[1], is_example=architecture.family != "experts"
                )
                for rows in slice(1), slice(1, 3):
                    inputs = {name: one[rows] for name, one in architecture.inputs(True).items()}
                    with emberjit.disable():
                        trial.agrees(model, loaded, (), inputs, is_example=False)

    return [lambda *args, one=one: run(one, *args) for one in tiny_transformers.ARCHITECTURES]


def keras_layers():
    os.environ["KERAS_BACKEND"] = "torch"
    from suites.keras_cases import CASES

    def run(name, draw, trial):
        yield name
        make_layer, makers = CASES[name]
        layer, calls = make_layer(), [tuple(make(n) for make in makers) for n in (4, 3, 1)]
        layer(*calls[0])
        if loaded := trial.round_trip(emberjit.jit(copy.deepcopy(layer)), calls[:1]):
            with emberjit.disable():
                for number, args in enumerate(calls):
                    trial.agrees(layer, loaded, args, is_example=number == 0)

    return [lambda *args, name=name: run(name, *args) for name in CASES]


def cases_of(part, count, seed):
    if part in ("tensors", "state"):
        return [tensor_program if part == "tensors" else stateful_program] * count
    cases = transformers_models() if part == "transformers" else keras_layers()
    return random.Random(seed).sample(cases, min(count, len(cases)))


def run(part, count, seed, *, verbose=False):
    """A tally, and a text for each failure. A case first yields what describes it."""
    tally, failures = Counter(), []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for number, case in enumerate(cases_of(part, count, seed)):
            torch.manual_seed(seed)
            trial = Trial(folder, Counter())
            steps = case(random.Random(f"{part} {seed} {number}"), trial)
            description = next(steps)
            try:
                next(steps, None)
            except Exception:
                failures.append(f"{part} {number}:\n{description}\n{traceback.format_exc(-3)}")
            if verbose:
                print(number, description, dict(trial.tally), flush=True)
            tally += trial.tally
    return tally, failures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["tensors", "state", "transformers", "keras"])
    parser.add_argument("--count", type=int, default=1000, help="the most cases of each part")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-v", action="store_true", help="print each case")
    options, failed = parser.parse_args(), 0
    for part in options.parts:
        tally, failures = run(part, options.count, options.seed, verbose=options.v)
        print(*failures, f"{part}: {len(failures)} failed", sep="\n")
        for text, count in tally.most_common():
            print(f"{count:7}  {text}")
        failed += len(failures)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
