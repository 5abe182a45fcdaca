"""torch.distributed inside and around jitted code, on two processes."""

import embedding_cases
import pytest
import rank_cases
from rank_pair import Pair, compare


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = Pair(lambda: tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()


@pytest.mark.parametrize(
    "place, option",
    [
        ("inside", "no_sync"),
        ("around", "find_unused_parameters"),
        ("step", "gradient_as_bucket_view"),
        ("step", "no_sync"),
    ],
)
def test_distributed_data_parallel(pair, place, option):
    pair.call(compare, rank_cases.data_parallel, place, option)


@pytest.mark.parametrize("owner", ["node", "parameter"])
def test_gradients_arrive_in_eagers_order(pair, owner):
    pair.call(compare, rank_cases.reducing_from_hooks, owner)


def test_trials_of_kernels_are_not_seen(pair):
    pair.call(compare, rank_cases.watched_update)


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


@pytest.mark.parametrize(
    "sparse, has_head, place", [(True, False, None), (False, True, "step"), (True, True, "around")]
)
def test_dynamic_embeddings_in_parallel(pair, sparse, has_head, place):
    pair.call(embedding_cases.data_parallel, sparse, has_head, place)


@pytest.mark.parametrize(
    "name", ["averaging_by_hand", "wrapping_copies_the_first_rank", "refusals"]
)
def test_dynamic_embeddings_agree_or_refuse(pair, name):
    pair.call(getattr(embedding_cases, name))
