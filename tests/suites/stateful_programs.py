"""Random programs with branches and loops on data, and with every kind of state that can be saved.

Tensors hold small whole numbers, so that results are exact.
"""

import textwrap

WORLD = """
import collections, contextlib, dataclasses, torch

G, BIAS = 1, torch.tensor([1.0, 0.0, 2.0])
Pair = collections.namedtuple("Pair", "left right")

@dataclasses.dataclass
class Box:
    value: object
    count: int = 0

def counter():
    total = 0
    def add(n):
        nonlocal total
        total = (total + n) % 5
        return total
    return add

add = counter()

def halves(x):
    for i in range(3):
        yield (x + i) % 3

def fold(x):
    return x if x.sum() % 2 == 0 else 1 - x

class Model(torch.nn.Module):
    shared = 0

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.eye(3).roll(i, 0) + i for i in range(2))
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("steps", torch.zeros(()))
        self.count, self.flag, self.last, self.scale = 0, False, None, 2
        self.cache, self.history, self.settings = torch.ones(1, 3), [0], {"shift": 1}
        self.noise = torch.Generator().manual_seed(1)

    @contextlib.contextmanager
    def scaled(self, scale):
        before, self.scale = self.scale, scale
        try:
            yield
        finally:
            self.scale = before

    def state(self):
        names = ("count", "flag", "last", "scale", "cache", "history", "settings")
        own = [getattr(self, name) for name in names], self.state_dict(), self.noise.get_state()
        return own, getattr(self, "late", 0), G, BIAS, add(0), Model.shared

    def forward(self, x, k, extra=None):
        global G
        y, n, outs, box, table = x + 1, 0, [x], Box(x), {"a": x}
"""
EPILOGUE = "return Pair(x, Box(y, n)), len(outs), outs[-1], box.value, box.count, table"

NUMBERS = (
    *("1", "2", "k", "n", "G", "self.count", "self.scale", "x.shape[0]", "len(outs)", "box.count"),
    *("self.settings['shift']", "self.history[-1]", "add(1)", "Model.shared", "int(y.sum()) % 3"),
    *("self.steps.item()", "len(self.cache)", "getattr(self, 'late', 4)", "len(self.history)"),
)
TENSORS = (
    *("x", "y", "x + {n}", "y * {n}", "x - y", "box.value", "table['a']", "outs[-1]", "fold(y)"),
    *("x + BIAS", "y + self.total", "x @ self.weights[1]", "y + self.cache.sum(0)", "x.flip(0)"),
    *("x if self.last is None else x + self.last", "x if extra is None else x + extra"),
    *("y + x[x > 2].sum()", "x + len(y[y > 3])", "torch.stack(outs).sum(0)", "sum(halves(y))"),
    *("x + torch.randint(3, (3,))", "y + torch.randint(3, x.shape, generator=self.noise)"),
    *("x.reshape(-1).cumsum(0).view(x.shape[0], 3)", "y + torch.arange(len(x))[:, None]"),
    *("x.add(fold(y))", "torch.zeros(x.shape) + fold(x)", "x + x[1:].sum(0)"),
)
TESTS = (
    *("x.sum() % 2 == 0", "y[0, 0] > 2", "(x > y).any()", "x.max().item() > 4", "self.flag"),
    *("{n} > 1", "{n} % 2", "x.shape[0] == 1", "x.shape[0] > 3", "self.last is None"),
    *("x[0, 1] > 1 and y[0, 2] < 4", "self.training"),
)
STATEMENTS = (
    *("x = ({t}) % 7", "y = ({t}) % 7", "x = ({t}) % 7", "x, y = y, x", "n += 1", "n = {n}"),
    *("outs.append(({t}) % 7)", "box.value = {t}", "box.count += 1", "table['a'] = {t}"),
    *("self.count += 1", "self.count = {n}", "self.flag = not self.flag", "G += 1"),
    *("self.total += ({t}).detach().sum(0) % 3", "self.steps += 1", "BIAS.add_(1).remainder_(3)"),
    *("self.last = ({t}).detach()[0] % 5", "self.last = None", "self.history.append({n})"),
    *("self.cache = torch.cat([self.cache, y.detach()[:1]])", "self.settings['shift'] += 1"),
    *("Model.shared += 1", "self.late = {n}", "table['b'] = box = Box({t}, {n})"),
    *("y = y.clone(); y[0] += 1", "if {c}: " + EPILOGUE),
)
BLOCKS = (
    *("if {c}:\n{b}", "if {c}:\n{b}\nelse:\n{b}", "if {c}:\n{b}\nelse:\n{b}"),
    "for _ in range(3):\n{b}\n    if {c}: break",
    "for weight in self.weights:\n    x = x @ weight % 7\n{b}",
    "for y in halves(x):\n{b}",
    "for _ in range(k):\n{b}",
    "left{d} = y[0, 0].detach() % 5\nwhile left{d} > 0:\n    left{d} = left{d} - 1\n{b}",
    *("with torch.no_grad():\n{b}", "with self.scaled({n}):\n{b}", "try:\n{b}\nfinally:\n{b}"),
)


def _filled(template, draw, depth):
    choices = {"n": NUMBERS, "t": TENSORS, "c": TESTS}
    first, *parts = template.replace("{d}", str(depth)).split("{")
    for part in parts:
        if part[0] == "b":
            first += textwrap.indent(_statements(draw, depth + 1, 2), "    ") + part[2:]
        else:
            first += _filled(draw.choice(choices[part[0]]), draw, depth) + part[2:]
    return first


def _statements(draw, depth, most):
    kinds = [BLOCKS if draw.random() < (0.4, 0.2, 0)[depth] else STATEMENTS for _ in range(most)]
    chosen = kinds[: draw.randint(1 + 2 * (depth == 0), most)]
    return "\n".join(_filled(draw.choice(kind), draw, depth) for kind in chosen)


def source_of(draw):
    """The body of `Model.forward`, from a `random.Random`."""
    return f"{_statements(draw, 0, 6)}\n{EPILOGUE}"


def model_of(body):
    """A model in a world of its own."""
    world = {"__name__": __name__}
    exec(compile(WORLD + textwrap.indent(body, " " * 8), "<program>", "exec"), world)
    return world["Model"]()
