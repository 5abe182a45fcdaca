#!/usr/bin/env python
"""Time a jitted model of `emberjit.Layer`s beside the same jitted model of `nn.Module`s.

    python layers.py [--seconds 3] [--only tiny,mlp]

The two make the same tensor calls on equal weights, on one thread, and take turns. Times are the
process's CPU time. The ratio is the median over rounds of the layers' time over the modules'.
"""

import argparse
from statistics import median
from time import process_time

import torch
from torch import nn
from torch.nn import functional

import emberjit

# Batch, width and number of residual blocks.
SIZES = {"tiny": (1, 16, 1), "deep": (4, 32, 12), "mlp": (64, 256, 4)}


class DenseLayer(emberjit.Layer):
    def __init__(self, units):
        super().__init__()
        self.units = units

    def build(self, input_shape):
        self.kernel = self.add_weight((input_shape[-1], self.units))
        self.bias = self.add_weight((self.units,), "zeros")

    def call(self, x):
        return x @ self.kernel + self.bias


class BlockLayer(emberjit.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            DenseLayer(2 * width),
            DenseLayer(width),
        )

    def call(self, x, training=None):
        return x + self.down(functional.dropout(self.up(self.norm(x)).relu(), 0.1, training))


class StackLayer(emberjit.Layer):
    def __init__(self, width, depth):
        super().__init__()
        self.blocks = [BlockLayer(width) for _ in range(depth)]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class DenseModule(nn.Module):
    def __init__(self, inputs, units):
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(inputs, units))
        self.bias = nn.Parameter(torch.empty(units))

    def forward(self, x):
        return x @ self.kernel + self.bias


class BlockModule(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = DenseModule(width, 2 * width), DenseModule(2 * width, width)

    def forward(self, x):
        return x + self.down(functional.dropout(self.up(self.norm(x)).relu(), 0.1, self.training))


class StackModule(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.blocks = nn.ModuleList(BlockModule(width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def inference(model):
    return emberjit.jit(model.eval(), strict=True)


def explicit(model):
    """The layers are told by `training=False`, which must switch their plain modules too."""
    keywords = {"training": False} if isinstance(model, emberjit.Layer) else {}
    model.train(bool(keywords))
    return emberjit.jit(lambda x: model(x, **keywords), strict=True)


def training(model):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
    return emberjit.jit(step, strict=True)


def timed(function, x, calls):
    start = process_time()
    for _ in range(calls):
        function(x)
    return (process_time() - start) / calls


def measure(size, use, seconds):
    batch, width, depth = SIZES[size]
    x, layers, modules = (
        torch.randn(batch, width),
        StackLayer(width, depth),
        StackModule(width, depth),
    )
    layers(x)
    modules.load_state_dict(layers.state_dict())
    functions, results, rounds = [use(layers), use(modules)], [], []
    with torch.set_grad_enabled(use is training):
        for function in functions:
            torch.manual_seed(0)
            results.append([function(x) for _ in range(6)])
        torch.testing.assert_close(*results)
        calls, end = max(1, int(0.005 / timed(functions[0], x, 5))), process_time() + seconds
        while process_time() < end:
            first, second, third, fourth = (timed(functions[i], x, calls) for i in (0, 1, 1, 0))
            rounds.append(((first + fourth) / 2, (second + third) / 2))
    return *map(median, zip(*rounds)), median(ours / plain for ours, plain in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each row")
    parser.add_argument("--only", default=",".join(SIZES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'model':6} {'use':10} {'layers (us)':>12} {'modules (us)':>13} {'ratio':>6}")
    for size in options.only.split(","):
        for use in (inference, explicit, training):
            ours, plain, ratio = measure(size, use, options.seconds)
            print(f"{size:6} {use.__name__:10} {ours * 1e6:12.1f} {plain * 1e6:13.1f} {ratio:6.3f}")


if __name__ == "__main__":
    main()
