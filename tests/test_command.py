"""The `emberjit` command, and the back end of torch.compile."""

import importlib.metadata
import os
import pty
import subprocess
import sys

import pytest
import torch
from torch import nn

import emberjit
from emberjit.backends import disk_cache
from emberjit.cli import main
from emberjit.report.progress import progress
from emberjit.runtime.dispatch import Dispatcher

SCRIPT = """\
import pickle, sys, torch
from beside import WIDTH

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.layer(x.sin() * 2 + 1).tanh()

if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net()
    for step in range(5):
        loss = torch.nn.MSELoss()(net(torch.randn(6, WIDTH)), torch.ones(6, 3))
        loss.backward()
        net.layer.weight.data -= 0.1 * net.layer.weight.grad
        print(f"{loss.item():.3f}")
    print("é", sys.argv[1:], type(pickle.loads(pickle.dumps(net))) is Net)
    sys.exit(3)
"""


def test_run_gives_the_scripts_own_output_and_a_summary(tmp_path):
    script = tmp_path / "my script é.py"
    script.write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "beside.py").write_text("WIDTH = 8")
    plain, jitted = (
        subprocess.run(
            [sys.executable, *way, script, "--", "--version", "-h", "a b"],
            capture_output=True,
            text=True,
        )
        for way in ((), ("-m", "emberjit", "run"))
    )
    assert (jitted.stdout, jitted.returncode) == (plain.stdout, 3), jitted.stderr
    net, loss = jitted.stderr.splitlines()
    assert net.startswith("emberjit: Net: 5 calls, 4 replayed")
    assert loss.startswith("emberjit: MSELoss: 5 calls, 4 replayed")


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_a_missing_file_is_named(command, tmp_path):
    for path in (tmp_path / "gone é", tmp_path):
        with pytest.raises(SystemExit) as exit:
            main([command, str(path)])
        assert str(path) in exit.value.code and "\n" not in exit.value.code


def test_inspect_describes_both_kinds_of_file(tmp_path, capsys):
    class Gate(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    model, path = Gate(3, 3), tmp_path / "file"
    emberjit.Checkpoint({"model": model, "step\x1b[2J": 7}).save(path)
    main(["inspect", str(path)])
    text = capsys.readouterr().out
    assert "checkpoint, format version 1" in text and "weight" in text and "\x1b" not in text
    with pytest.warns(match="never"):
        emberjit.save(emberjit.jit(model), path, examples=[(torch.ones(2, 3),)])
    main(["inspect", str(path)])
    text = capsys.readouterr().out
    for words in ("Gate, format version 1", "linear(1)", "untaken branches:", "float32 [3, 3]"):
        assert words in text
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SystemExit, match="cannot read"):
        main(["inspect", str(path)])


def test_no_command_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "name a command" in capsys.readouterr().err


def test_cache_shows_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("EMBERJIT_CACHE", str(tmp_path))
    disk_cache.cached(lambda: b"code", "a key")
    for arguments, words in (([], "1 entry,"), (["clear"], "removed 1 entry"), ([], "0 entries")):
        main(["cache", *arguments])
        line = capsys.readouterr().out
        assert words in line and str(tmp_path) in line


def test_version_names_the_back_ends(capsys):
    main(["--version"])
    text = capsys.readouterr().out
    for words in (
        importlib.metadata.version("emberjit"),
        torch.__version__,
        "-bit vectors",
        "CUDA",
    ):
        assert words in text


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    with progress("working"):
        pass
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with progress("working"):
            assert b"working..." in os.read(screen, 100)
        assert os.read(screen, 100).endswith(b"\x1b[K")
    os.close(screen)


def test_torch_compile_finds_the_back_end(monkeypatch):
    made, start = [], Dispatcher.__init__
    monkeypatch.setattr(
        Dispatcher, "__init__", lambda self, *a, **k: made.append(self) or start(self, *a, **k)
    )
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64))
    compiled = torch.compile(model, backend="emberjit", options={"strict": True})
    with torch.no_grad():
        for rows in (4, 4, 5, 6, 7):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(compiled(x), model(x))
    assert all(one.strict and emberjit.stats(one).kernels for one in made)
    assert sum(one.replayed for one in made) >= 2
    grads = [
        torch.autograd.grad(f(x).sin().sum(), [*model.parameters()]) for f in (compiled, model)
    ]
    torch.testing.assert_close(*grads)
