"""Many copies on one GPU in one launch, so that a graph's inputs and outputs cost two in all."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

from emberjit.backends.cuda import driver, nvrtc

NAME = "ember_copy"
_SPANS = 64
_THREADS = 256
_BYTES_PER_BLOCK = 1 << 14
_MOST_BLOCKS_PER_SPAN = 512

# Block `b` works on span `b % count`, along with every `count`-th other block.
SOURCE = f"""
typedef unsigned long long word;
struct alignas(16) Piece {{ word low, high; }};
struct Span {{ char* to; const char* from; word size; }};
struct Spans {{ word count; Span spans[{_SPANS}]; }};

extern "C" __global__ void __launch_bounds__({_THREADS}) {NAME}(const Spans a) {{
  const unsigned count = (unsigned)a.count;
  const Span span = a.spans[blockIdx.x % count];
  const word first = (word)(blockIdx.x / count) * {_THREADS} + threadIdx.x;
  const word step = (word)(gridDim.x / count) * {_THREADS};
  const bool is_aligned = ((word)span.to | (word)span.from) % sizeof(Piece) == 0;
  const word pieces = is_aligned ? span.size / sizeof(Piece) : 0;
  for (word i = first; i < pieces; i += step) ((Piece*)span.to)[i] = ((const Piece*)span.from)[i];
  for (word i = pieces * sizeof(Piece) + first; i < span.size; i += step) span.to[i] = span.from[i];
}}
"""


@functools.cache
def prepare(gpu: driver.Gpu) -> int:
    return gpu.function(gpu.load(nvrtc.compile_source(SOURCE, gpu.capability)), NAME)


def copy(gpu: driver.Gpu, spans: Sequence[tuple[int, int, int]]) -> None:
    """Each is a target, a source and a number of bytes. No target overlaps anything else."""
    for start in range(0, len(spans), _SPANS):
        words = [word for span in spans[start : start + _SPANS] for word in span]
        count, longest = len(words) // 3, max(words[2::3])
        blocks = count * min(longest // _BYTES_PER_BLOCK + 1, _MOST_BLOCKS_PER_SPAN)
        block = struct.pack(f"{1 + len(words)}Q{24 * (_SPANS - count)}x", count, *words)
        gpu.launch(prepare(gpu), blocks, _THREADS, block)
