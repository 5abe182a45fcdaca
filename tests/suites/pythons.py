"""Finds an interpreter for each supported CPython version, and runs the torch-free tests on each.

python tests/suites/pythons.py [--full] [3.12 3.14 ...]
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSIONS = ("3.11", "3.12", "3.13", "3.14", "3.15")
CREATED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "emberjit" / "pythons"

_DESCRIBE = """
import os, sys, sysconfig
if sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print("%d.%d" % sys.version_info[:2])
    print(os.path.join(sysconfig.get_path("stdlib"), "test"))
"""


class MissingPythonError(Exception):
    pass


@functools.cache
def _describe(python):
    """An interpreter's version and the folder of its `test` package, or None if it does not run."""
    run = subprocess.run([python, "-S", "-c", _DESCRIBE], capture_output=True, text=True)
    lines = run.stdout.splitlines()
    return (lines[0], Path(lines[1])) if run.returncode == 0 and lines else None


def _installed(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [
        sys.executable,
        *sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True),
        shutil.which(f"python{version}"),
        CREATED / version / "bin" / "python",
    ]
    for python in map(str, filter(None, candidates)):
        if os.path.exists(python) and (_describe(python) or [None])[0] == version:
            yield python


def find(version):
    """An interpreter that is installed, or else one that micromamba installs."""
    python = next(_installed(version), None)
    if python is None and shutil.which("micromamba"):
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", CREATED / version]
        subprocess.run([*create, "--channel", "conda-forge", f"python={version}"])
        python = next(_installed(version), None)
    if python is None:
        raise MissingPythonError(
            f"Python {version} is missing: put python{version} on PATH, or install micromamba"
        )
    return python


def test_package(version):
    """CPython's own tests: this version's, or where builds leave them out, the nearest older."""
    for older in reversed(VERSIONS[: VERSIONS.index(version) + 1]):
        for python in _installed(older):
            folder = _describe(python)[1]
            if (folder / "test_grammar.py").exists():
                return folder
    raise MissingPythonError(f"no Python up to {version} has its `test` package installed")


def without_torch(python):
    """The command and the environment of an interpreter that sees emberjit and no other package."""
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])
    return [python, "-S"], {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "0"}


def _passes(version, full):
    command, environment = without_torch(find(version))
    language = [*command, "-m", "unittest", "discover", "--start-directory", ROOT / "tests/python"]
    suite = [sys.executable, Path(__file__).with_name("cpython.py"), version]
    runs = [
        subprocess.run(language, env=environment),
        subprocess.run(suite if full else [*suite, "--quick"]),
    ]
    return all(run.returncode == 0 for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("versions", nargs="*", default=VERSIONS)
    parser.add_argument("--full", action="store_true", help="all of CPython's tests, not a sample")
    options = parser.parse_args()
    if unknown := set(options.versions) - set(VERSIONS):
        parser.error(f"not supported: {', '.join(sorted(unknown))}")
    failed = []
    for version in options.versions:
        print(f"== Python {version}", flush=True)
        try:
            if not _passes(version, options.full):
                failed.append(f"the tests fail on Python {version}")
        except MissingPythonError as missing:
            print(missing, flush=True)
            if os.environ.get("CI"):
                failed.append(str(missing))
    return "\n".join(failed) or 0


if __name__ == "__main__":
    sys.exit(main())
