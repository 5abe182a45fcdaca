"""DynamicEmbedding under torch.distributed, on two processes."""

import embedding_cases
import pytest
from rank_pair import Pair


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = Pair(lambda: tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()


@pytest.mark.parametrize(
    "sparse, has_head, place", [(True, False, None), (False, True, "step"), (True, True, "around")]
)
def test_distributed_data_parallel(pair, sparse, has_head, place):
    pair.call(embedding_cases.data_parallel, sparse, has_head, place)


@pytest.mark.parametrize(
    "name", ["averaging_by_hand", "wrapping_copies_the_first_rank", "refusals"]
)
def test_ranks_agree_or_refuse(pair, name):
    pair.call(getattr(embedding_cases, name))
