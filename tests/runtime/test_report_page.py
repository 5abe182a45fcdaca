"""`explain` as HTML. Where Chromium is installed, the page is also laid out in it."""

import html
import os
import re
import runpy
import shutil
import subprocess

import pytest
import torch

from emberjit import explain, jit
from emberjit.recorder.reasons import Fallback
from emberjit.report.facts import ADVICE

PROGRAM = """
import sys

def counted(x):
    return sys.getrefcount(x)

def step(x, label):
    y = x.sin() * 2 + 1  # </td><script>document.title = "broken"</script>
    if y.sum() > 0 and label != "<b>é</b>":
        y = y.exp() - y
    return y.softmax(0) * y
"""


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "a <i> & é.py"
    path.write_text(PROGRAM, "utf-8")
    return runpy.run_path(str(path))


@pytest.fixture
def report(program):
    step = jit(program["step"])
    for size, label in ((4000, "a"), (4000, "a"), (4000, "<img src=x>"), (900, "a"), (900, "a")):
        step(torch.rand(size), label)
    return explain(step)


def words_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_the_page_has_source_causes_and_shares(report, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    report.save("~/my report é.html")
    page = (tmp_path / "my report é.html").read_text("utf-8")
    assert not re.search("<(script|img|link|i)[ >]|https?:|url\\(", page)
    text = words_of(page)
    for line in PROGRAM.splitlines()[6:]:
        assert line in text
    assert "cut Python needs a value" in text and "x had shape [4000], and now [900]" in text
    assert "it is now '<img src=x>'" in text
    shares = [float(share) for share in re.findall(r"</span> ([\d.]+)%</span>", page)]
    assert len(shares) > 1 and sum(shares) == pytest.approx(100, abs=1)
    assert report._repr_html_() in page


def test_each_fallback_says_what_to_change(program):
    counted = jit(program["counted"])
    counted(1)
    for text in (words_of(explain(counted)._repr_html_()), str(explain(counted))):
        assert ADVICE[Fallback.INTERNALS] in text and "def counted(x):" in text
    assert set(ADVICE) == set(Fallback)


def test_a_function_without_source_or_calls_has_a_page():
    jitted = jit(eval("lambda x: x.sin() + 1"))
    assert "Nothing is recorded yet" in explain(jitted)._repr_html_()
    jitted(torch.ones(3)), jitted(torch.ones(3))
    assert "<string>:1" in words_of(explain(jitted)._repr_html_())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_programs_text_as_text(report, tmp_path):
    report.save(tmp_path / "page.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    tree = done.stdout.decode()
    assert "<title>step · emberjit</title>" in tree and "<script" not in tree
    assert PROGRAM.splitlines()[7] in words_of(tree)
