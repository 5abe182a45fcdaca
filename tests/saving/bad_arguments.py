"""Call each torch operation on the allow-list with bad arguments: none may kill the process.

Arguments are drawn by the types of the operation's schemas. A call that torch accepts is kept, and
has one argument changed at a time, which gets past the first checks. Each operation runs in a child
of its own, so this needs `fork`.

    python tests/saving/bad_arguments.py [CALLS] [SEED] [NAME...]
"""

import mmap
import os
import random
import resource
import signal
import sys
import warnings

import torch

from emberjit.ir.torch_private import operator_overloads
from emberjit.saving._programs import operations

NEVER_ACCEPTED = 2
NUMBERS = [0, 1, 1, 1, 2, 2, 3, 4, -1, -2]
EXTREMES = [-5, 7, 100, 100_000, -100_000, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, 1.0, 2.0, -1.0, 1e-5, 1e9, -1e30, float("nan"), float("inf")]
WORDS = "sum mean prod amax none constant reflect replicate circular same valid linear tanh ij L"
DTYPES = [torch.float32] * 6 + [torch.int64] * 3 + [torch.bool, torch.int32, torch.float64]
DTYPES += [torch.bfloat16, torch.uint8, torch.complex64]


class Sketch:
    """A tensor that is made anew for each call."""

    def __init__(self, shape, dtype, fill):
        self.shape, self.dtype, self.fill = shape, dtype, fill

    def make(self):
        if self.fill is None:
            return (torch.rand(self.shape) * 2).to(self.dtype)
        return torch.full(self.shape, self.fill, dtype=torch.int64).to(self.dtype)

    def __repr__(self):
        return f"tensor({self.shape}, {self.dtype}, {self.fill})"


def reals(*shape):
    return Sketch(shape, torch.float32, None)


def ints(*shape, fill=0, dtype=torch.int64):
    return Sketch(shape, dtype, fill)


def recurrent(gates, hidden):
    weights = [reals(2 * gates, 2)] * 2 + [reals(2 * gates)] * 2
    return [reals(3, 2, 2), hidden, weights, True, 1, 0.0, False, False, False]


SQUARE, MASK, IMAGE = reals(3, 3), ints(3, 3, fill=1, dtype=torch.bool), reals(2, 2, 4, 4)
HEADS = [4, 2, reals(12, 4), reals(12), reals(4, 4), reals(4)]
# Good calls that drawing would hardly ever find.
STARTS = {
    "torch.affine_grid_generator": [reals(2, 2, 3), [2, 1, 4, 4], True],
    "torch.conv_transpose2d": [IMAGE, reals(2, 2, 3, 3), reals(2), [2, 2], [1, 1], [1, 1], 1, [1]],
    "torch.convolution": [IMAGE, reals(2, 2, 3, 3), reals(2), *[[1, 1]] * 3, False, [0, 0], 1],
    "torch.embedding_bag": [SQUARE, ints(4), ints(2), False, 2, False, None, False, 1],
    "torch.gru": recurrent(3, reals(1, 2, 2)),
    "torch.lstm": recurrent(4, [reals(1, 2, 2)] * 2),
    "torch.gru_cell": [SQUARE, SQUARE, reals(9, 3), reals(9, 3), reals(9), reals(9)],
    "torch.lstm_cell": [SQUARE, [SQUARE] * 2, reals(12, 3), reals(12, 3), reals(12), reals(12)],
    "torch.istft": [Sketch((3, 5), torch.complex64, None), 4, 1, 4, reals(4), True, False, True, 4],
    "torch.grouped_mm": [reals(4, 4), reals(2, 4, 4), ints(2, fill=4, dtype=torch.int32)],
    "torch.int_mm": [ints(20, 8, dtype=torch.int8), ints(8, 8, dtype=torch.int8)],
    "torch.native_multi_head_attention": [*[reals(2, 3, 4)] * 3, *HEADS],
    "Tensor.index_reduce_": [SQUARE, 0, ints(3), SQUARE, "amax"],
    "nn.col2im": [reals(1, 4, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]],
    "nn.im2col": [IMAGE, [2, 2], [1, 1], [0, 0], [1, 1]],
    "nn.max_unpool3d": [IMAGE, ints(2, 2, 4, 4), [4, 8, 8], [2, 2, 2], [0, 0, 0]],
    "nn.multi_margin_loss": [SQUARE, ints(3), 1, 1.0, reals(3), 1],
    "nn.nll_loss2d": [IMAGE, ints(2, 4, 4), reals(2), 1, -100],
    **dict.fromkeys(["torch.rnn_relu", "torch.rnn_tanh"], recurrent(1, reals(1, 2, 2))),
    **{name: [SQUARE, SQUARE] for name in ("torch.cross", "linalg.cross")},
    **{name: [SQUARE, MASK, 1.0] for name in ("torch.masked_fill", "Tensor.masked_fill_")},
    **{name: [SQUARE, MASK, SQUARE] for name in ("torch.masked_scatter", "Tensor.masked_scatter_")},
    **{name: [IMAGE, [1] * 6] for name in ("nn.reflection_pad3d", "nn.replication_pad3d")},
    "torch.masked_select": [SQUARE, MASK],
}


def draw(rng, kind, rank, size):
    if kind.startswith("Optional["):
        return None if rng.random() < 0.6 else draw(rng, kind[9:-1], rank, size)
    if kind.startswith("List["):
        count = rng.choice([1, 1, 2, 2, 3, max(rank - 2, 0), rank])
        return [draw(rng, kind[5:-1], rank, size) for _ in range(count)]
    if kind == "Tensor":
        count = rank if rng.random() < 0.6 else rng.choice([0, 1, 1, 2, 3])
        return Sketch([size] * count, rng.choice(DTYPES[:9]), None)
    if kind == "float" or (kind == "number" and rng.random() < 0.5):
        return rng.choice(FLOATS[:4])
    choices = {"bool": [True, False], "str": WORDS.split(), "int": NUMBERS, "number": NUMBERS}
    return rng.choice(choices.get(kind, [None]))


def spoil(rng, value):
    if isinstance(value, Sketch):
        shape, dtype, fill = list(value.shape), value.dtype, value.fill
        way = rng.randrange(5)
        if way < 2 and shape:
            shape[rng.randrange(len(shape))] = rng.choice([0, 1, 5, 64, 20_000])
        elif way == 2:
            shape = shape[1:] if rng.random() < 0.5 else [2, *shape]
        elif way == 3:
            dtype = rng.choice(DTYPES)
        else:
            fill = rng.choice([*EXTREMES, 0, -1])
        return value if torch.Size(shape).numel() > 200_000 else Sketch(shape, dtype, fill)
    if isinstance(value, list):
        if not value or rng.random() < 0.3:
            return value[1:] if rng.random() < 0.5 else value + value[:1]
        place = rng.randrange(len(value))
        return [spoil(rng, one) if n == place else one for n, one in enumerate(value)]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice(EXTREMES + NUMBERS)
    return rng.choice(FLOATS) if isinstance(value, float) else value


def made(value):
    if isinstance(value, list):
        return list(map(made, value))
    return value.make() if isinstance(value, Sketch) else value


def schemas_of(name):
    title, _, short = name.partition(".")
    spellings = (f"{title}_{short}", short, f"_{short}")
    found = next(filter(None, map(operator_overloads, spellings)), [])
    return [schema for schema, _ in found if not any(one.is_out for one in schema.arguments)]


def attempt_many(name, calls, seed, note):
    rng, function = random.Random(f"{seed} {name}"), operations.function_of(name)
    accepted = [([], STARTS[name])] if name in STARTS else []
    for _, values in accepted:
        function(*made(values))
    torch.manual_seed(seed)
    schemas = schemas_of(name)
    for _ in range(calls):
        if accepted and rng.random() < 0.8:
            keywords, values = rng.choice(accepted)
            place = rng.randrange(len(values))
            values = [spoil(rng, one) if n == place else one for n, one in enumerate(values)]
        else:
            rank, size = rng.choice([1, 2, 2, 3, 4, 5]), rng.choice([1, 2, 2, 4])
            taken = [
                one
                for one in rng.choice(schemas).arguments
                if not (one.kwarg_only and one.has_default_value() and rng.random() < 0.8)
            ]
            keywords = [one.name for one in taken if one.kwarg_only]
            values = [
                one.default_value
                if one.default_value is not None and rng.random() < 0.6
                else draw(rng, str(one.type), rank, size)
                for one in taken
            ]
        note(f"{values} {keywords}")
        given, count = made(values), len(values) - len(keywords)
        try:
            function(*given[:count], **dict(zip(keywords, given[count:])))
        except Exception:
            continue
        accepted += [(keywords, values)] * bool(values)
    return accepted


def outcome(name, calls, seed):
    """How the child ended, and its last call."""
    last = mmap.mmap(-1, 2000)

    def note(text):
        last[:] = text.encode()[:2000].ljust(2000)

    if not (child := os.fork()):
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * mmap.PAGESIZE + (256 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_PROF, calls / 1000)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            os._exit(0 if attempt_many(name, calls, seed, note) else NEVER_ACCEPTED)
        except BaseException as error:
            note(repr(error))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), last[:].decode().strip()


def is_pointwise(name):
    overloads = operator_overloads(name.split(".")[1])
    return overloads and all(torch.Tag.pointwise in tags for _, tags in overloads)


def main(calls="400", seed="0", *names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    every = operations._functions()
    names = names or [
        name
        for name in every
        if name.startswith(("torch.", "Tensor.", "nn.", "linalg.", "special.", "fft."))
        if "__" not in name and schemas_of(name)
        # A method is its function, and what is pointwise has one loop for all.
        if not (name.startswith("Tensor.") and f"torch.{name[7:]}" in every)
        if not is_pointwise(name)
    ]
    outcomes = {name: outcome(name, int(calls), int(seed)) for name in names}
    passing = (0, NEVER_ACCEPTED, -signal.SIGPROF)
    killed = {name: one for name, one in outcomes.items() if one[0] not in passing}
    for name, (code, call) in killed.items():
        print(name, signal.Signals(-code).name if code < 0 else "failed", call)
    for code, what in ((NEVER_ACCEPTED, "No call was accepted"), (-signal.SIGPROF, "Out of time")):
        print(f"{what}:", *(name for name, one in outcomes.items() if one[0] == code))
    print(f"{len(killed)} of {len(names)} operations killed the process")
    return bool(killed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
