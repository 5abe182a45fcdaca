"""Tensors and values of every kind that a file must bring back, and a strict comparison."""

import collections
import datetime
import decimal
import fractions
import pathlib
import struct
import warnings

import numpy as np
import torch


def awkward_tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=torch.float32):
        return torch.randn(*shape, dtype=dtype, generator=generator)

    base, wave, other = random(4, 6), random(3, dtype=torch.complex128), random(12)
    weight = torch.nn.Parameter(random(2, 3))
    holes = random(4, 6).relu()
    tensors = {
        "base": base,
        "row": base[1],
        "columns": base.t()[2:5],
        "bits": base.view(torch.uint8)[1, 1:],
        "left": other[1:7],
        "right": other[5:].view(torch.int16),
        "weight": weight,
        "tied": weight,
        "detached": weight.detach(),
        "transposed": random(3, 5).t(),
        "channels_last": random(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "gaps": random(10)[1::3],
        "expanded": random(3, 1).expand(3, 1000),
        "windows": random(8).unfold(0, 3, 1),
        "wave": wave,
        "conjugate": wave.conj(),
        "negated": wave.conj().imag,
        "lone conjugate": random(2, 2, dtype=torch.complex64).conj(),
        "lone negated": random(3, dtype=torch.complex64).conj().imag,
        "scalar": torch.tensor(2.5, requires_grad=True),
        "empty": torch.empty(0, 3),
        "empty too": torch.empty(2, 0, dtype=torch.complex128),
        "mask": random(5) > 0,
        "many dimensions": random(*[1] * 20, 2),
        "meta": torch.empty(3, 2, device="meta").t(),
        "__metadata__": random(1),
        "emberjit.document": random(1),
        "\ud800 \n é": random(1),
        "long" * 100: random(1),
        "long" * 101: random(1),
    }
    for name in [
        "complex32",
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "bits16",
        "uint4",
        "uint64",
    ]:
        dtype = getattr(torch, name)
        tensors[name] = random(2, 4).view(dtype)
        tensors[f"{name} transposed"] = random(2, 4).view(dtype).t()
    with warnings.catch_warnings(action="ignore"):
        scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
        return tensors | {
            "coo": holes.to_sparse(),
            "uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], random(3, 2), (5, 2)),
            "no entries": torch.zeros(2, 2).to_sparse(),
            "csr": holes.to_sparse_csr(),
            "csc": holes.to_sparse_csc(),
            "bsr": holes.to_sparse_bsr((2, 2)),
            "quantized": torch.quantize_per_tensor(random(2, 3), 0.1, 3, torch.qint8),
            "nibbles": torch.quantize_per_tensor(random(5), 0.3, 3, torch.quint4x2),
            "channels": torch.quantize_per_channel(base, scales, zeros, 0, torch.quint8),
            "nested": torch.nested.nested_tensor([random(2, 3), random(1, 4)]),
        }


def awkward_values():
    return [
        *(None, True, 0, -(1 << 53) - 1, 10**5000, 0.1, -0.0, float("inf"), -float("nan")),
        *(complex(-0.0, float("inf")), "é\0", "\ud83d\ude00", "😀", b"\xff", bytearray(b"a")),
        *((), (1, [2, (3,)]), {1, "a", (2,)}, frozenset({None}), {1: 2, (1, 2): {}, "dict": []}),
        *(range(1, 9, 2), slice(None, 2), ..., collections.deque([1], 3)),
        *(collections.OrderedDict(b=1, a=2), collections.Counter({3: 1, 5: 2})),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), pathlib.Path("a b/é")),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)),
        *(datetime.timedelta(1, 2, 3), torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])),
        *(torch.sparse_coo, torch.channels_last, np.dtype(">i2"), np.float32(1.5), np.float64(2)),
        *(np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020-01-02"), np.zeros((0, 2))),
        *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.ones(2, "i1,(2,)f4")),
    ]


def assert_same(actual, expected, where=""):
    """The same types and the same bits."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected, where)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert (actual.strides, actual.tobytes()) == (expected.strides, expected.tobytes()), where
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key!r}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for n, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}/{n}")
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), where
    else:
        assert actual == expected, where
        assert isinstance(expected, int | set) or repr(actual) == repr(expected), where


def _assert_same_tensor(actual, expected, where):
    for name in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(actual, name) == getattr(expected, name), (where, name)
    actual, expected = actual.detach(), expected.detach()
    if expected.is_nested:
        return assert_same(actual.unbind(), expected.unbind(), where)
    assert actual.shape == expected.shape, where
    if expected.is_quantized:
        assert actual.qscheme() == expected.qscheme(), where
        assert torch.equal(actual.int_repr(), expected.int_repr()), where
        assert torch.equal(actual.dequantize(), expected.dequantize()), where
    elif expected.layout is not torch.strided:
        assert not expected.is_sparse or actual.is_coalesced() == expected.is_coalesced(), where
        assert torch.equal(actual.to_dense(), expected.to_dense()), where
    else:
        assert actual.stride() == expected.stride(), where
        assert (actual.is_conj(), actual.is_neg()) == (expected.is_conj(), expected.is_neg()), where
        assert expected.is_meta or _bytes(actual) == _bytes(expected), where


def _bytes(tensor):
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.itemsize]).tolist()
