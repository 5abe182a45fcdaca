"""Builds and loads `machine.cpp`, which must happen before torch is imported."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def _load():
    assert "torch" not in sys.modules, "the simulated GPUs must be set up before torch is imported"
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_name("machine.cpp")
    key = f"{source.read_text()}{torch}{importlib.metadata.version('torch')}"
    folder = Path(tempfile.gettempdir(), f"emberjit-tests-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    built = folder / f"machine-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        draft = built.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
        linking = ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib,-soname,libcuda.so.1"]
        subprocess.run(["g++", *options, source, *linking, "-o", draft], check=True)
        draft.rename(built)
    return ctypes.PyDLL(built)


machine = _load()
machine.current_stream.restype = machine.new_stream.restype = ctypes.c_long
machine.set_stream.argtypes = ctypes.c_int, ctypes.c_long
machine.next_freed.restype = ctypes.c_void_p
