"""The shim notices what is undefined on a GPU, so that the tests that stand on it can fail."""

import struct

import pytest
import shim
import torch

from emberjit.backends.cuda.kernels import read_source

THREADS = 64
SCRATCH = "__shared__ int s[64];"
FAULTS = {
    "reads 4 bytes out of bounds": "a.out[t] = a.in[t + 1];",
    "writes 4 bytes out of bounds": "a.out[t - 1] = 0;",
    "out of bounds": f"{SCRATCH} int* p = s; p[t + 100000] = 0; __syncthreads(); a.out[t] = p[t];",
    "misaligned access": "a.out[t] = ((const Pack<int, 4>*)(a.in + t % 2))->get(0);",
    "divergent barrier": "if (t < 40) __syncthreads();",
    "divergent barrier: it": "if (t < 32) __syncthreads();\nelse __syncthreads();",
    "divergent shuffle": "if (t % 2) a.out[t] = __shfl_xor_sync(~0u, t, 2);",
    "race|has not written": f"{SCRATCH} s[t] = t; a.out[t] = s[63 - t];",
    "has not written": f"{SCRATCH} if (t) s[t] = t; __syncthreads(); a.out[t] = s[63 - t];",
    "writes .* in a race": "a.out[t / 2] = t;",
    "in a race": "int x = a.out[0]; if (t == 7) a.out[0] = x + 1; else a.in[t] = x;",
    "signed overflow": "a.out[t] = a.in[t] * 2000000000;",
}
SOUND = {
    "reverse": f"{SCRATCH} s[t] = a.in[t]; __syncthreads(); a.out[t] = s[63 - t];",
    "swap": "a.out[t] = __shfl_xor_sync(~0u, a.in[t], 1);",
    "count": "atomicAdd(a.out + t % 2, 1);",
    "copy": "a.out[t] = a.in[t];",
    "insist": "if (a.in[t] == 9) fail();",
}
NAMES = {key: f"kernel{number}" for number, key in enumerate([*FAULTS, *SOUND])}


@pytest.fixture(scope="module")
def run():
    kernels = "".join(
        f'extern "C" __global__ void __launch_bounds__({THREADS}) {NAMES[key]}(const Block a) {{\n'
        f"const int t = threadIdx.x; {body} }}\n"
        for key, body in (FAULTS | SOUND).items()
    )
    module = shim.Module(
        f"{read_source('prelude.cuh')} struct Block {{ int *in, *out; }};{kernels}"
    )

    def launch(key, blocks=1, threads=THREADS):
        tensors = torch.arange(THREADS, dtype=torch.int32), torch.zeros(THREADS, dtype=torch.int32)
        block = struct.pack("2q", *(one.data_ptr() for one in tensors))
        regions = [(one.data_ptr(), one.nbytes) for one in tensors]
        module.launch(NAMES[key], blocks, threads, block, regions)
        return tensors[1].tolist()

    return launch


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(run, fault):
    with pytest.raises(shim.Fault, match=fault):
        run(fault)


def test_barriers_shuffles_and_atomics(run):
    assert run("reverse") == list(reversed(range(THREADS)))
    assert run("swap") == [number ^ 1 for number in range(THREADS)]
    assert run("count", blocks=3)[:3] == [96, 96, 0]


def test_blocks_are_not_ordered(run):
    with pytest.raises(shim.Fault, match="race"):
        run("copy", blocks=2)


def test_an_assertion_and_a_bad_launch(run):
    with pytest.raises(shim.DeviceAssertion, match="thread 9: index or class out of range"):
        run("insist")
    with pytest.raises(shim.Fault, match="exceed the bound"):
        run("copy", threads=128)
