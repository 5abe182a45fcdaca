"""Comparing with eager where the program's own classes must also be inlined."""

import sys
from types import CodeType

import torch
from checking import observe
from conformance.harness import difference

import emberjit
from emberjit.interpreter import stubs


def check_inlined(function, make, *, log=None, cuts=None, around=lambda call: call, calls=4):
    """`make` gives fresh arguments, `log` is a list that the program fills, and `around` wraps
    each call. The last call must replay, with no code of the function's file run natively."""
    jitted, native = emberjit.jit(function, strict=True), []
    file = function.__code__.co_filename
    stub_codes = {code.co_code for code in vars(stubs).values() if type(code) is CodeType}

    def profile(frame, event, arg):
        code = frame.f_code
        if event == "call" and code.co_filename == file and code.co_code not in stub_codes:
            native.append(code.co_name)

    def watched(*args):
        native.clear()
        sys.setprofile(profile)
        try:
            return jitted(*args)
        finally:
            sys.setprofile(None)

    def run(call, seed):
        torch.manual_seed(seed)
        args = make()
        if log is not None:
            log.clear()
        return observe(around(call), args, lambda: list(log or ()))

    for seed in range(calls):
        before = emberjit.stats(jitted).replayed
        found = difference(run(function, seed).tree, run(watched, seed).tree, exact=False)
        assert found is None, found
    counts = emberjit.stats(jitted)
    assert counts.replayed > before and not native, (native, emberjit.explain(jitted))
    assert cuts in (None, counts.cuts), emberjit.explain(jitted)
    return jitted
