"""A seeded sample of the random Python programs."""

from suites import python_programs


def test_random_programs_agree_with_plain_python():
    totals = python_programs.run(count=100, number=1)
    assert totals["programs"] >= 90 and totals["replayed"] > totals["calls"] / 4
