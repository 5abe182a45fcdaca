"""Public names are imported at their first use, wherever that happens."""

import subprocess
import sys

import pytest

import emberjit

PROGRAM = """
import pickle, sys
import emberjit
assert [name for name in sys.modules if name.startswith(("emberjit.", "torch"))] == []

import torch
from torch.utils._python_dispatch import TorchDispatchMode

class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"importing called {function}")

with Refusing(), torch.inference_mode(), torch.device("meta"):
    jit = emberjit.jit
assert not {"emberjit.layers", "emberjit.maps", "llvmlite"} & sys.modules.keys()

@jit(strict=True)
def uses_a_map(x):
    return emberjit.TensorMap.__name__, x + 1

for _ in range(4):
    assert uses_a_map(torch.ones(1)) == ("TensorMap", 2)
assert emberjit.stats(uses_a_map).replayed == 2
assert pickle.loads(b"cemberjit\\nLayer\\n.") is sys.modules["emberjit.layers"].Layer
with Refusing():
    from emberjit import *
"""


def test_names_are_imported_at_their_first_use():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_every_name_is_listed_and_found():
    assert sorted(name for names in emberjit._NAMES.values() for name in names) == emberjit.__all__
    assert {*emberjit.__all__, "maps", "saving"} <= set(dir(emberjit))
    assert all(getattr(emberjit, name).__name__ == name for name in emberjit.__all__)
    with pytest.raises(AttributeError, match="no attribute 'jitt'"):
        emberjit.jitt  # noqa: B018
