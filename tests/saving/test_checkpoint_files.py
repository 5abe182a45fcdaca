"""The file of a checkpoint: its paths, its atomic commit, and what becomes of a damaged one."""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_fuzzing import fuzz
from saved_objects import Partitioned, tied_model
from stored_state import assert_same

from emberjit import Checkpoint, DynamicEmbedding, TensorMap
from emberjit.saving import _atomic, _container, _entries

HERE = Path(__file__).parent
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, links or resource limits")


def step_in(path):
    return Checkpoint({"step": None}).restore(path, partial=True)["step"]


@pytest.mark.parametrize("name", ["~/new folder/é 模型[1].ckpt", "x" * 255, "a.b/../c"])
def test_paths(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.b").mkdir()
    Checkpoint({"step": 1}).save(name)
    assert step_in(Path(name)) == 1
    assert [one for one in tmp_path.rglob("*") if one.is_file()] == [
        Path(name).expanduser().resolve()
    ]


@posix_only
def test_links_and_permissions_stay(tmp_path):
    (tmp_path / "plain").touch()
    Checkpoint({"step": 1}).save(tmp_path / "real")
    assert (tmp_path / "real").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    Checkpoint({"step": 2}).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and step_in(tmp_path / "real") == 2
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640


@posix_only
def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    checkpoint = Checkpoint({})
    for path in tmp_path, tmp_path / "pipe", tmp_path / "pipe" / "below":
        for action in checkpoint.save, checkpoint.restore:
            with pytest.raises((OSError, ValueError), match=str(path)):
                action(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        checkpoint.restore(tmp_path / "absent")
    with pytest.raises(TypeError, match="a path is a str or a Path"):
        checkpoint.save(io.BytesIO())


@posix_only
@pytest.mark.parametrize("background", [False, True])
def test_running_out_of_room_leaves_the_old_file(tmp_path, background):
    import resource

    Checkpoint({"step": 1}).save(tmp_path / "file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=str(tmp_path / "file")) as caught:
            big = Checkpoint({"step": 2, "big": torch.ones(1 << 19)})
            big.save(tmp_path / "file", background=background).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert step_in(tmp_path / "file") == 1 and len(list(tmp_path.iterdir())) == 1


@posix_only
def test_the_file_is_synced_before_its_name_and_that_after(tmp_path, monkeypatch):
    synced, sync = [], os.fsync

    def record(file):
        sync(file)
        inode = os.fstat(file if isinstance(file, int) else file.fileno()).st_ino
        synced.append((inode, (tmp_path / "file").exists()))

    monkeypatch.setattr(os, "fsync", record)
    Checkpoint({"step": 1}).save(tmp_path / "file")
    assert synced[-2:] == [
        ((tmp_path / "file").stat().st_ino, False),
        (tmp_path.stat().st_ino, True),
    ]


def test_a_save_leaves_the_draft_of_another_alone(tmp_path):
    with _atomic.replacing(tmp_path / "slow") as draft:
        Checkpoint({"step": 1}).save(tmp_path / "quick")
        draft.write_text("whole")
    assert {one.name for one in tmp_path.iterdir()} == {"slow", "quick"}


def test_a_background_save_works_on_a_snapshot(tmp_path, monkeypatch):
    may_write, commit = threading.Event(), _container.commit
    monkeypatch.setattr(_container, "commit", lambda *given: may_write.wait() and commit(*given))
    monkeypatch.chdir(tmp_path)
    checkpoint = Checkpoint(state := {"x": torch.ones(2), "array": np.ones(2), "history": [1]})
    future = checkpoint.save("file", background=True)
    for one in state.values():
        one[0] = 5
    monkeypatch.chdir(HERE)
    assert not future.cancel() and not (tmp_path / "file").exists()
    may_write.set()
    checkpoint.restore(tmp_path / "file")
    assert future.done() and [one[0] for one in state.values()] == [1, 1, 1]


@posix_only
def test_ctrl_c_waits_until_the_state_is_whole(tmp_path, monkeypatch):
    Checkpoint({"x": torch.ones(2), "step": 1}).save(tmp_path / "file")
    fill, state = _entries.Entries.fill, {"x": torch.zeros(2), "step": 0}
    monkeypatch.setattr(
        _entries.Entries, "fill", lambda *given: (fill(*given), signal.raise_signal(signal.SIGINT))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Checkpoint(state).restore(tmp_path / "file")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert state["x"].tolist() == [1, 1] and state["step"] == 1


@posix_only
def test_a_run_that_is_killed_and_resumed_ends_like_an_unbroken_one():
    command = [sys.executable, HERE / "killed_runs.py", "3", "background"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "the same end" in result.stdout, result.stderr


def test_damage_in_any_block_is_found_before_anything_changes(tmp_path):
    Checkpoint({"small": torch.ones(2), "big": torch.ones(5 << 20)}).save(path := tmp_path / "file")
    with path.open("r+b") as file:
        file.seek(18 << 20)
        file.write(b"\1")
    target = {"small": torch.zeros(2), "big": torch.zeros(5 << 20)}
    with pytest.raises(ValueError, match=f"{path}: it is corrupt: 'big' does not match"):
        Checkpoint(target).restore(path)
    assert not any(one.any() for one in target.values())


@pytest.mark.parametrize(
    "write, reason",
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: torch.save({}, path), "torch.save"),
        (lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not emberjit's"),
        (lambda path: path.write_bytes(b"\xff" * 8 + b"{}"), "over the limit"),
        (
            lambda path: _container.write(path, "program", 1, {}, {}),
            "program, and not a checkpoint",
        ),
        (lambda path: _container.write(path, "checkpoint", 2, {}, {}), "version 2.*upgrade"),
        (lambda path: Checkpoint({"text": "x" * 2000}).save(path), "the limit is 1,000"),
    ],
)
def test_unusable_files_are_named(tmp_path, monkeypatch, write, reason):
    Checkpoint({"step": 1}).save(path := tmp_path / "file")
    write(path)
    monkeypatch.setattr(_container, "MAX_DOCUMENT", 1000)
    with pytest.raises(ValueError, match=f"cannot read {path}: .*{reason}"):
        step_in(path)


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files(tmp_path):
    outcomes = fuzz(tmp_path, 60)
    assert outcomes["refused"] > 30 and outcomes["restored"]


def stored_objects(n):
    """With n = 1, what `checkpoint_1.safetensors` was saved from."""
    model, table = tied_model(0, width=2), DynamicEmbedding(2, max_size=9)
    for weight in model.parameters():
        weight.grad = torch.nn.init.constant_(weight, n).detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=n / 2)
    optimizer.step()
    table.insert(torch.arange(3 * n), torch.arange(6.0 * n).view(-1, 2))
    waves = torch.tensor([1j, 2 + 3j], dtype=torch.complex128)
    values = [
        waves,
        waves[1:].conj(),
        torch.eye(2).to_sparse(),
        (1 << 70, b"\0", {1.5}),
        np.int8(1),
    ]
    return {
        "model": model,
        "optimizer": optimizer,
        "table": table,
        "map": TensorMap({"a": torch.ones(n), 7: torch.tensor(n)}),
        "rows": Partitioned([(0, 2, 0, 4), (2, 4, 0, 4)], None if n else 0.0),
        "random": np.random.default_rng(n),
        "values": values * n,
    }


def test_the_stored_file_of_version_1():
    expected = stored_objects(1)
    restored = Checkpoint(stored_objects(0)).restore(HERE / "checkpoint_1.safetensors")
    for name in "model", "optimizer":
        assert_same(restored[name].state_dict(), expected[name].state_dict())
    assert_same(restored["table"](torch.arange(3)), expected["table"](torch.arange(3)))
    assert_same(restored["values"], expected["values"])
    assert_same(restored["rows"].blocks, expected["rows"].blocks)
    assert restored["map"] == expected["map"]
    assert restored["random"].random() == expected["random"].random()
