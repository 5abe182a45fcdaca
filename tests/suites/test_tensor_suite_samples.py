"""A quick, seeded sample of each tensor suite."""

import random

from suites import modules, opinfo, tensor_programs
from suites.tensor_comparison import Tally


def sample_of(entries, run, count):
    tally = Tally()
    for name in random.Random(0).sample(sorted(entries), count):
        run(name, entries[name], 1, 0, tally)
    assert not tally.wrong
    assert tally["replayed"] >= count and not tally["right but not replayed"]


def test_operations_of_opinfo():
    sample_of(opinfo.operations(), opinfo.run_operation, 80)


def test_modules_of_module_db():
    sample_of(modules.modules(), modules.run_module, 20)


def test_generated_tensor_programs():
    tally = tensor_programs.run_programs(60, seed=0, shrink=False)
    assert tally["replayed"] and not tally["right but not replayed"]
