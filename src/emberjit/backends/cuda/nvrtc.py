"""CUDA C to a GPU's machine code, by NVRTC. It needs neither a driver nor a toolkit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from emberjit.backends import disk_cache
from emberjit.backends.cuda.kernels import module_source
from emberjit.ir.loops import Kernel

Capability = tuple[int, int]

# The defaults round as IEEE 754 does, and keep denormals.
OPTIONS = ("--std=c++17",)


class CompileError(RuntimeError):
    """NVRTC refused. The message has its log."""


@functools.cache
def unavailable() -> str | None:
    """What keeps kernels from being compiled and what to install, or None if they can be."""
    major = (torch.version.cuda or "13").partition(".")[0]
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        wanted = f'"emberjit[cuda]" "cuda-bindings=={major}.*"'
        return f"cuda-bindings cannot be imported ({error}): pip install {wanted}"
    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        library = "nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc"
        wanted = f'"cuda-bindings=={major}.*" "{library}=={major}.*"'
        cause = str(error).partition("\n")[0]
        return f"NVRTC cannot be loaded ({cause}): pip install {wanted}"
    return None


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def compile_kernels(kernels: Sequence[Kernel], capability: Capability) -> bytes:
    """One image for `cuModuleLoadData`, with a function for each kernel's rendered name."""
    return compile_source(module_source(kernels), capability)


def compile_source(source: str, capability: Capability) -> bytes:
    """Machine code, or for a GPU that is newer than NVRTC, PTX that the driver finishes."""
    options = (*OPTIONS, f"--gpu-architecture={architecture(capability)}")
    key = f"nvrtc {version()}", *options, source
    return disk_cache.cached(lambda: run(source, options)[0], *key)


def run(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The code for the architecture among the options, and the log. Nothing is cached."""
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"emberjit.cu", 0, [], [])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [one.encode() for one in options])
        except CompileError as error:
            raise CompileError(f"{error}\n{_log(program)}") from None
        is_virtual = any("=compute_" in option for option in options)
        return _fetch(program, "PTX" if is_virtual else "CUBIN"), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def architecture(capability: Capability) -> str:
    number, (known,) = 10 * capability[0] + capability[1], _call("nvrtcGetSupportedArchs")
    if number in known:
        return f"sm_{number}"
    if number < min(known):
        raise CompileError(
            "NVRTC {}.{} no longer compiles for compute capability {}.{}".format(
                *version(), *capability
            )
        )
    return f"compute_{max(one for one in known if one < number)}"


def _log(program: object) -> str:
    return _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def _fetch(program: object, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(name: str, *arguments: object) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{name} failed with {status.name}")
    return list(results)
