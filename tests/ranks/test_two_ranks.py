"""torch.distributed inside and around jitted code, on two processes."""

import pytest
import rank_cases
from rank_pair import Pair, compare


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = Pair(lambda: tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()


@pytest.mark.parametrize("place", ["inside", "around", "step"])
@pytest.mark.parametrize("option", ["no_sync", "find_unused_parameters", "gradient_as_bucket_view"])
def test_distributed_data_parallel(pair, place, option):
    pair.call(compare, rank_cases.data_parallel, place, option)


@pytest.mark.parametrize("owner", ["node", "parameter"])
def test_gradients_arrive_in_eagers_order(pair, owner):
    pair.call(compare, rank_cases.reducing_from_hooks, owner)


def test_communication_overlaps_the_backward(pair):
    pair.call(rank_cases.overlap)


@pytest.mark.parametrize("place", ["before", "after", "blocks", "step"])
def test_fully_shard(pair, place):
    pair.call(compare, rank_cases.fully_sharded, place)


@pytest.mark.parametrize("place", ["around", "step"])
def test_tensor_parallelism(pair, place):
    pair.call(compare, rank_cases.tensor_parallel, place)


@pytest.mark.parametrize(
    "name",
    ["redistribution", "collectives", "functional_collectives", "point_to_point", "failed_checks"],
)
def test_communication_inside_a_function(pair, name):
    pair.call(compare, getattr(rank_cases, name))


@pytest.mark.parametrize(
    "name, dtype", [*((name, "float32") for name in rank_cases.UPDATES), ("adamw", "bfloat16")]
)
def test_replicas_keep_the_same_bits(pair, name, dtype):
    pair.call(rank_cases.replicas, name, dtype)
