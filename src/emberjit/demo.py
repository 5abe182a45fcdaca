"""`emberjit demo` runs two programs eagerly and jitted, checks them and times them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

import emberjit
from emberjit.report.progress import progress

Program = Callable[[Tensor], Tensor]

WARM_UP_PASSES = 3
TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = self.project(self.attention_norm(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.transpose(-2, -1) / math.sqrt(width // self.heads)
        position = torch.arange(length)
        weights = scores.masked_fill(position > position[:, None], -math.inf).softmax(-1)
        x = x + self.merge((weights @ value).transpose(1, 2).reshape(batch, length, width))
        result: Tensor = x + self.feed_forward(x)
        return result


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        logits: Tensor = self.head(self.blocks(x))
        return logits


def gelu_then_norm(x: Tensor) -> Tensor:
    """Eager makes a pass over memory for each of these operations."""
    y = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-6)


@dataclass(frozen=True)
class Comparison:
    """Times are in seconds. The warm-up is what the first calls take beyond eager's."""

    eager: float
    jitted: float
    warm_up: float
    difference: float


def seconds_per_pass(program: Program, inputs: Sequence[Tensor], passes: int) -> float:
    start = perf_counter()
    for _ in range(passes):
        for x in inputs:
            program(x)
    return (perf_counter() - start) / passes


def compare(program: Program, inputs: Sequence[Tensor], rounds: int = 15) -> Comparison:
    """Raises AssertionError if the jitted program disagrees with eager."""
    expected = [program(x) for x in inputs]
    start = perf_counter()
    jitted = emberjit.jit(program, strict=True)
    seconds_per_pass(jitted, inputs, WARM_UP_PASSES)
    first_calls = perf_counter() - start

    found = [jitted(x) for x in inputs]
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
    difference = max(float((a - b).abs().max()) for a, b in zip(found, expected))

    # The two take turns, so that a busy machine slows both alike.
    turns = [[seconds_per_pass(f, inputs, 3) for f in (program, jitted)] for _ in range(rounds)]
    eager, compiled = (median(times) for times in zip(*turns))
    warm_up = max(first_calls - WARM_UP_PASSES * eager, 0)
    return Comparison(eager / len(inputs), compiled / len(inputs), warm_up, difference)


def main() -> None:
    torch.manual_seed(0)
    model = Transformer(vocabulary=256, width=64, heads=4, layers=4, context=64).eval()
    programs: dict[str, tuple[Program, list[Tensor]]] = {
        "transformer, 4 lengths": (model, [torch.randint(256, (1, n)) for n in (9, 14, 23, 32)]),
        "GELU and RMS norm": (gelu_then_norm, [torch.randn(1024, 1024)]),
    }
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(f"{'':24}{'eager':>11}{'jitted':>11}{'speed-up':>10}{'warm-up':>10}{'difference':>12}")
    with torch.no_grad():
        for name, (program, inputs) in programs.items():
            with progress(f"timing {name}"):
                result = compare(program, inputs)
            print(
                f"{name:24}{result.eager * 1e3:8.3f} ms{result.jitted * 1e3:8.3f} ms"
                f"{result.eager / result.jitted:9.2f}x{result.warm_up:8.2f} s"
                f"{result.difference:12.1e}"
            )
    print(f"\nBoth agree with eager to {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
