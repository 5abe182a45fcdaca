"""Checkpoints that ranks write together, restored on as many, on more, and in a plain process."""

import itertools
import json
import multiprocessing
import os
import shutil

import checkpoint_cases
import pytest
import safetensors.torch
import torch
from rank_pair import Pair
from torch import nn

from emberjit import Checkpoint
from emberjit.saving import _folders
from emberjit.saving._summaries import summarise


def ranks(size, factory):
    """Forks of one server, so that torch is imported once."""
    heavy = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
    multiprocessing.set_forkserver_preload([*heavy, "emberjit", "pytest"])
    group = Pair(lambda: factory.mktemp("ranks"), size, "forkserver")
    yield group
    group.stop()


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    yield from ranks(2, tmp_path_factory)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    yield from ranks(3, tmp_path_factory)


@pytest.fixture(scope="module")
def saved(two, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "é run"
    two.call(checkpoint_cases.save, path)
    two.call(checkpoint_cases.save, path, True)
    return path


def test_the_folder_has_each_ranks_shards_and_no_pickle(saved):
    shards = [safetensors.torch.load_file(one) for one in sorted(saved.glob("*.safetensors"))]
    others = {one.name for one in saved.iterdir() if one.suffix != ".safetensors"}
    assert others - {".emberjit.lock"} == {_folders.INDEX} and len(shards) == 2
    assert len(json.loads((saved / _folders.INDEX).read_text())["index"]["ranks"]) == 2
    assert torch.equal(shards[1]["columns[5 2 -:1,1]"], checkpoint_cases.COLUMNS[:, 1:])
    assert shards[0].keys().isdisjoint(shards[1]) and list(saved.parent.iterdir()) == [saved]
    assert "saved by 2 ranks" in str(summarise(saved))


def test_two_ranks_checkpoint_restores_on_two_on_three_and_alone(saved, two, three):
    two.call(checkpoint_cases.restore, saved)
    three.call(checkpoint_cases.restore, saved)
    checkpoint_cases.restore(saved)


def test_a_plain_process_hands_over_to_ranks(saved, three, tmp_path):
    for path in tmp_path / "file", shutil.copytree(saved, tmp_path / "folder"):
        checkpoint_cases.save(path)
        three.call(checkpoint_cases.restore, path)


def test_each_rank_has_its_own_state(two, tmp_path):
    two.call(checkpoint_cases.own_state, tmp_path / "run")
    stages = nn.ModuleDict({str(rank): nn.Linear(1, 1) for rank in range(2)})
    state = {"random": torch.Generator(), "position": None, "stage": stages}
    with pytest.warns(UserWarning, match="rank 0's 'random', 'position', of which"):
        Checkpoint(state).restore(tmp_path / "run")
    assert state["position"] == 0 and [one.bias.item() for one in stages.values()] == [5, 6]


def test_failures_reach_every_rank(two, tmp_path):
    two.call(checkpoint_cases.failures, tmp_path / "run")


@pytest.mark.parametrize(
    "pattern, damage, reason",
    [
        ("rank00001*", None, "shards are missing: rank00001"),
        ("rank00001*", lambda data: data[:-1], "rank00001.*truncated"),
        (
            "rank00001*",
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            "does not match its checksum",
        ),
        ("*.json", None, "no checkpoint"),
        ("*.json", lambda data: data[:-9], "not JSON"),
        ("*.json", lambda data: data.replace(b"0.999", b"0.998"), "does not match its checksum"),
        ("*.json", lambda data: data.replace(b"checkpoint 1", b"checkpoint 2"), "upgrade"),
    ],
)
def test_a_damaged_folder_changes_nothing(saved, tmp_path, pattern, damage, reason):
    (file,) = shutil.copytree(saved, tmp_path / "run").glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    state = checkpoint_cases.objects(2)
    with pytest.raises(ValueError, match=f"cannot read {tmp_path}.*{reason}"):
        Checkpoint(state).restore(tmp_path / "run")
    torch.testing.assert_close(*map(checkpoint_cases.whole, (state, checkpoint_cases.objects(2))))


def test_a_commit_that_stops_anywhere_leaves_one_checkpoint_or_the_other(saved, tmp_path):
    path, steps = shutil.copytree(saved, tmp_path / "run"), []
    for stop in itertools.count():
        calls, sync = itertools.count(), os.fsync
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                os, "fsync", lambda f, c=calls, s=stop, do=sync: do(f) or 1 / (next(c) - s)
            )
            try:
                Checkpoint({"step": 9, "x": torch.ones(2)}).save(path)
                break
            except ZeroDivisionError:
                pass
        steps.append(Checkpoint({"step": None}).restore(path, partial=True)["step"])
    assert steps == sorted(steps) and set(steps) == {1, 9}
    assert len(list(path.glob("*.safetensors"))) == 1
