"""A seeded sample of the audit on torch's OpInfo database."""

import random
from collections import Counter

import pytest
from ops.opinfo_audit import DTYPES, audit_operation, operations


def test_claims_hold_on_opinfo_samples():
    pytest.importorskip("expecttest")  # torch's test utilities import it
    chance, tally = random.Random(0), Counter()
    for info in chance.sample(operations(), 60):
        audit_operation(info, chance.choice(DTYPES[:3]), 2, tally)
    assert tally["lowered"] > 50 and tally["resized"] > 50
