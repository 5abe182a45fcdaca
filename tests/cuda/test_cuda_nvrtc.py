"""What the real NVRTC makes of kernels. `make test-nvrtc` compiles all those of the test suite."""

import pickle
import sys

import compile_collected
import pytest
import torch
import torch.nn.functional as F
from planning import Compiled
from test_cuda_kernels import chain, planning_for_the_shim

from emberjit.backends.cuda import copies, nvrtc, tables
from emberjit.backends.cuda.kernels import module_source, render

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")


def kernels_of(function, *shapes, dtype=torch.float32):
    with planning_for_the_shim():
        plan = Compiled(function, *(torch.zeros(shape, dtype=dtype) for shape in shapes)).plan
    return [kernel.loops for kernel in plan.kernels]


def ptx_of(kernels):
    options = [*nvrtc.OPTIONS, "--gpu-architecture=compute_80"]
    return nvrtc.run(module_source(kernels), options)[0].decode()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_moves_in_vectors_and_nothing_is_contracted(dtype):
    ptx = ptx_of(kernels_of(chain, 1 << 16, 1 << 16, dtype=dtype))
    assert (ptx.count("ld.global.v4"), ptx.count("st.global.v4")) == (2, 1)
    assert "mul.rn.f32" in ptx and "fma" not in ptx and ".local" not in ptx


def test_a_norm_keeps_its_row_in_registers():
    kernels = kernels_of(lambda x, w: F.layer_norm(x * 2, (4096,), w, w), (256, 4096), 4096)
    ((spilled, registers),) = compile_collected.usage(module_source(kernels), 90).values()
    assert not spilled and registers <= 64


def test_images_are_cached_by_source_and_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("EMBERJIT_CACHE", str(tmp_path))
    kernels = kernels_of(lambda x, y: (chain(x, x), chain(y, y)), 5, 7)
    image = nvrtc.compile_kernels(kernels, (8, 0))
    assert image.startswith(b"\x7fELF") and all(render(k).name.encode() in image for k in kernels)
    monkeypatch.setattr(nvrtc, "run", lambda *_: (b"another", ""))
    assert nvrtc.compile_kernels(kernels[::-1], (8, 0)) == image
    assert nvrtc.compile_kernels(kernels, (9, 0)) == b"another"


def test_gpus_that_nvrtc_does_not_know():
    kernels = kernels_of(chain, 5, 5)
    ptx = nvrtc.compile_kernels(kernels, (99, 0))
    assert b".entry " + render(kernels[0]).name.encode() in ptx and ptx.endswith(b"\0")
    with pytest.raises(nvrtc.CompileError, match=r"no longer compiles for compute capability 3\.5"):
        nvrtc.compile_kernels(kernels, (3, 5))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_the_kernels_that_are_written_out(capability):
    assert b"ember_table_pool" in nvrtc.compile_source(tables.source(), capability)
    assert b"ember_copy" in nvrtc.compile_source(copies.SOURCE, capability)


def test_an_error_has_the_log():
    with pytest.raises(nvrtc.CompileError, match='"nonsense" is undefined'):
        nvrtc.compile_source("__global__ void f() { nonsense(); }", (8, 0))


@pytest.mark.parametrize("cuda, library", [("12.8", "nvrtc-cu12==12"), ("13.0", "nvrtc==13")])
def test_what_is_missing_is_named(monkeypatch, cuda, library):
    from cuda.bindings import nvrtc as bindings

    def missing():
        raise RuntimeError("libnvrtc.so was not found")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(bindings, "nvrtcVersion", missing)
    assert library in nvrtc.unavailable.__wrapped__()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert f'"emberjit[cuda]" "cuda-bindings=={cuda[:2]}.*"' in nvrtc.unavailable.__wrapped__()


def test_collected_kernels_are_compiled(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--architectures", "90"])
    assert "no kernels were collected" in compile_collected.main()
    (tmp_path / "1.pickle").write_bytes(pickle.dumps(*kernels_of(chain, 5, 5)) * 2)
    assert compile_collected.main() == 0
    assert "sm_90: 1 kernels compiled" in capsys.readouterr().out
