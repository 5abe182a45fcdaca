"""Installs emberjit as a user would, outside the checkout, and runs it with no program on the PATH.

    python tests/suites/installing.py [--torch torch==2.13.0] [wheel] [git] [oldest]

`wheel` is built here, and `git` is the last commit. `oldest` is the wheel with the lowest version
of each dependency but torch, beside Numba. They take turns in one new environment.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# It needs every dependency, and each file of the package that is not Python.
USE = """
import emberjit, torch
from emberjit.backends.cuda import tables
assert "site-packages" in emberjit.__file__ and "ember_table_find" in tables.source()
model = torch.nn.Sequential(emberjit.DynamicEmbedding(8), torch.nn.Linear(8, 8), torch.nn.GELU())
fast, ids = emberjit.jit(model, strict=True), torch.arange(5)
with torch.no_grad():
    for _ in range(3):
        torch.testing.assert_close(fast(ids), model(ids))
assert emberjit.stats(fast).kernels
emberjit.explain(fast).save("report.html")
emberjit.save(fast, "program")
state = {"model": emberjit.load("program"), "map": emberjit.TensorMap({1: ids})}
emberjit.Checkpoint(state).save("checkpoint")
assert emberjit.Checkpoint(state).restore("checkpoint")["map"].size() == 1
torch.testing.assert_close(state["model"](ids), model(ids))
"""
NUMBA = "import numba; assert numba.njit(lambda x: x + 1)(1) == 2\n"


def lowest_versions():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    return [one.replace(">=", "==") for one in wanted if not one.startswith("torch")]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ways", nargs="*", default=["wheel", "git", "oldest"])
    parser.add_argument("--torch", default="torch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, programs = Path(name), Path(name, "env", "Scripts" if os.name == "nt" else "bin")
        venv.create(programs.parent, with_pip=True)

        def pip(*args):
            command = [programs / "python", "-m", "pip", "-q", "--disable-pip-version-check"]
            subprocess.run([*command, *args], check=True, cwd=folder)

        def run(program, *args):
            bare = os.environ | {"PATH": "", "PYTHONPATH": "", "EMBERJIT_CACHE": f"{name}/cache"}
            subprocess.run([programs / program, *args], check=True, cwd=folder, env=bare)

        pip("wheel", "--no-deps", ROOT)
        (wheel,) = folder.glob("*.whl")
        sources = {
            "wheel": [wheel],
            "git": [f"git+{ROOT.as_uri()}"],
            "oldest": [wheel, "numba", *lowest_versions()],
        }
        for way in options.ways:
            print(f"== {way}", flush=True)
            pip("install", options.torch, *sources[way])
            run("emberjit", "--version")
            run("emberjit", "demo")
            run("python", "-c", NUMBA * (way == "oldest") + USE)
            pip("uninstall", "--yes", "emberjit")


if __name__ == "__main__":
    sys.exit(main())
