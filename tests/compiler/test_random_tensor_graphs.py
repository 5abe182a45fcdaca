"""Plans of random programs agree with eager. `random_graphs.py` runs any range of seeds."""

import pytest
from random_graphs import check_seed
from targets import runnable_targets


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(0, 160, 16))
def test_random_programs(first):
    targets = runnable_targets()
    target = targets[first // 16 % len(targets)]
    assert sum(check_seed(seed, target) for seed in range(first, first + 16)) >= 16
