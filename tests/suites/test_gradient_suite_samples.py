"""A quick, seeded sample of each gradient suite."""

import random
import warnings
from unittest import mock

import pytest
from suites import gradient_programs, gradients, opinfo
from suites.tensor_comparison import Tally

from emberjit.ops import elementary
from emberjit.ops.gradients.declarations import DERIVATIVES

# These have changed between versions of torch, or decide the most.
ALWAYS = ["extra.clamp", "extra.clamp_min", "maximum", "nn.functional.cross_entropy"]


def run(names):
    tally, entries = Tally(), opinfo.operations() | gradients.EXTRA
    with gradients.every_call_a_node(), warnings.catch_warnings(action="ignore"):
        for name in names:
            gradients.run_operation(name, entries[name], 1, 0, tally)
    return tally


def test_rules_on_opinfo():
    tally = run(ALWAYS + random.Random(0).sample(sorted(opinfo.operations()), 24))
    assert not tally.wrong
    assert tally["operations"] > len(ALWAYS) and tally["replayed"] > 50


@pytest.mark.parametrize(
    "wrong", [lambda grad, x: grad * x.sin(), lambda grad, x: (grad * x.cos()).nan_to_num()]
)
def test_a_wrong_rule_is_noticed(wrong):
    (right,) = DERIVATIVES[elementary.sine]
    with mock.patch.dict(DERIVATIVES, {elementary.sine: [right._replace(rules={"x": wrong})]}):
        assert run(["sin"]).wrong


def test_generated_programs_and_uses_of_their_graphs():
    assert gradient_programs.run_programs(30, seed=0, shrink=False)["replayed"] > 20
