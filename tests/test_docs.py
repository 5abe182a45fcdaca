"""The examples in the manual run, and what it points to exists."""

import re
from pathlib import Path

import pytest

import emberjit

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", text, re.S) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    exec("\n".join(EXAMPLES[page]), {"__name__": "example"})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_files_exist(page):
    for link, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (link, anchor)
    files = [one.as_posix() for top in ("src", "tests") for one in (ROOT / top).rglob("*.py")]
    for name in re.findall(r"`([a-z_/]+/[a-z_]+\.py)`", PAGES[page]):
        assert (ROOT / name).exists() or any(one.endswith(f"/{name}") for one in files), name


def test_the_readme_lists_every_page_and_the_reference_every_name():
    assert all(f"]({page})" in PAGES["README.md"] for page in PAGES if page != "README.md")
    for name in (*emberjit.__all__, *emberjit.maps.__all__, *emberjit.saving.__all__):
        assert re.search(rf"`(\w+\.)?{name}[`(]", PAGES["docs/api.md"]), name
