"""Machine code that outlives its process."""

import errno
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberjit.backends import disk_cache
from emberjit.backends.cpu import loader
from emberjit.backends.cpu.target import Target, host_target
from emberjit.backends.disk_cache import cached

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs owners and modes")

PROGRAM = """
import sys, torch, emberjit
from emberjit.backends.cpu import loader

compile_object, compiled = loader.compile_object, []
loader.compile_object = lambda *args: compiled.append(args) or compile_object(*args)

def f(x, w):
    return ((x @ w).sin() + 1).softmax(-1)

fast, x, w = emberjit.jit(f, strict=True), torch.randn(8, 16), torch.randn(16, 32)
for _ in range(3):
    torch.testing.assert_close(fast(x, w), f(x, w))
table, ids = emberjit.DynamicEmbedding(4), torch.tensor([5, 9, 5])
rows = table(ids)
assert torch.equal(rows[0], rows[2])
print(len(compiled))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBERJIT_CACHE", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def get(code, *key):
    return cached(lambda: code, *key)


def files(home):
    return [path for path in home.rglob("*") if path.is_file()]


def test_a_second_process_compiles_nothing():
    first, second = (int(subprocess.check_output([sys.executable, "-c", PROGRAM])) for _ in "12")
    assert first == disk_cache.usage().entries >= 5
    assert second == 0


def test_every_part_of_a_key_counts():
    keys = [("ab", "c"), ("a", "bc"), ("abc",), ("ab", "c", ""), ("ab", "\ud800")]
    for number, key in enumerate(keys):
        assert get(bytes([number]), *key) == bytes([number])
    assert [get(b"new", *key)[0] for key in keys] == list(range(len(keys)))


def test_text_target_and_compiler_are_in_the_key(monkeypatch):
    host, text = host_target(), "define i64 @f() { ret i64 1 }"
    loader.build(text, host)
    loader.build(text, host)
    loader.build(text.replace("1", "2"), host)
    loader.build(text, Target(host.triple, host.cpu, "", host.vector_bytes))
    monkeypatch.setattr("llvmlite.binding.llvm_version_info", (1, 0, 0))
    loader.build(text, host)
    assert disk_cache.usage().entries == 4


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(home, damage):
    get(b"first", "key")
    (path,) = files(home)
    path.write_bytes(damage(path.read_bytes()))
    assert get(b"second", "key") == get(b"third", "key") == b"second"


def test_an_entry_under_another_name_is_not_used(home):
    get(b"one", "a")
    get(b"two", "b")
    first, second = files(home)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert get(b"new", "a") == get(b"new", "b") == b"new"


@posix
def test_what_others_can_write_is_not_trusted(home, monkeypatch):
    before = os.umask(0)
    try:
        get(b"first", "key")
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in home.rglob("*"))
    files(home)[0].chmod(0o620)
    assert get(b"second", "key") == b"second"

    disk_cache.folder().chmod(0o777)
    assert [get(b"third", "key"), get(b"fourth", "key")] == [b"third", b"fourth"]
    with pytest.raises(PermissionError, match="not private"):
        disk_cache.usage()
    disk_cache.folder().chmod(0o700)
    assert get(b"fifth", "key") == b"second"

    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert get(b"sixth", "key") == b"sixth"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_costs_only_time(home, monkeypatch, caplog, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    get(b"kept", "old")
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    with caplog.at_level(logging.INFO, "emberjit"):
        assert [get(b"made", "old"), get(b"made", "new")] == [b"kept", b"made"]
    assert os.strerror(number) in caplog.text
    assert len(files(home)) == 1


def test_the_null_device_keeps_nothing(monkeypatch):
    monkeypatch.setenv("EMBERJIT_CACHE", os.devnull)
    assert [get(b"first", "key"), get(b"second", "key")] == [b"first", b"second"]


def test_the_size_is_bounded_and_what_is_in_use_stays(home, monkeypatch):
    monkeypatch.setattr(disk_cache, "SHELVES", 2)
    monkeypatch.setattr(disk_cache, "LIMIT", 100_000)
    get(b"busy", "busy")
    for number in range(40):
        for path in files(home):
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert get(b"lost", "busy") == b"busy"
        get(bytes(9000), str(number))
        assert disk_cache.usage().size <= 100_000
    assert disk_cache.usage().entries >= 8
    assert get(bytes(60_000), "too large") == bytes(60_000)
    assert get(b"lost", "busy") == b"busy"


def test_writers_readers_and_clearing_at_once(monkeypatch):
    monkeypatch.setattr(disk_cache, "SHELVES", 1)
    monkeypatch.setattr(disk_cache, "LIMIT", 200_000)

    def work(number):
        if number % 50 == 0:
            disk_cache.clear()
        code = bytes([number % 7]) * 40_000
        return get(code, str(number % 7)) == code

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(300)))


def test_clearing_leaves_other_files(home):
    assert disk_cache.usage().entries == 0
    disk_cache.clear()
    get(b"code", "key")
    (home / "notes.txt").write_text("mine")
    assert disk_cache.usage().entries == 1
    disk_cache.clear()
    assert files(home) == [home / "notes.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's cache folder")
def test_where_the_folder_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("EMBERJIT_CACHE", "~/kernels")
    assert disk_cache.folder().parent == tmp_path / "kernels"
    monkeypatch.setenv("EMBERJIT_CACHE", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert disk_cache.folder().parent == tmp_path / ".cache" / "emberjit"
