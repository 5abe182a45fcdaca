"""Beside torch's own compilers."""

import pytest
import torch
from torch import nn

from emberjit import explain, jit, stats

X = torch.linspace(-1, 1, 8)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def swish(x):
    return x * x.sigmoid()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.function, self.module = jit(swish), jit(nn.Linear(8, 8))

    def forward(self, x):
        return self.module(self.function(x))


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: torch.export.export(model, (X,), strict=True).module(),
        lambda model: torch.jit.trace(model, (X,), check_trace=False),
    ],
    ids=["compile", "export", "strict export", "trace"],
)
def test_under_a_tracer_it_is_plain_python(trace):
    model = Wrapper()
    result = trace(model)(X * 3)
    assert stats(model.function).recordings == stats(model.module).recordings == 0
    torch.testing.assert_close(result, model(X * 3))


@pytest.mark.parametrize("target", [swish, nn.GELU()])
def test_a_compiled_callable_is_a_cut(check, target):
    graphs = []
    compiled = torch.compile(target, backend=lambda graph, inputs: graphs.append(graph) or graph)
    jitted = check(lambda x: compiled(x + 1) * 2, X, cuts=1)
    assert len(graphs) == 1
    assert "native call" in str(explain(jitted))


def test_dynamos_disable_is_inlined(check):
    disabled = torch.compiler.disable(swish)
    check(lambda x: (disabled(x + 1), torch.compiler.is_compiling()), X, cuts=0)
