import gc
import os
import sys
import tempfile

import pytest
from checking import check as check_against_eager


@pytest.fixture
def check():
    return check_against_eager


def pytest_configure(config):
    """Tests, their workers and what they start share a cache that is not the user's own."""
    if not os.environ.get("EMBERJIT_CACHE"):
        folder = tempfile.TemporaryDirectory(prefix="emberjit-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["EMBERJIT_CACHE"] = folder.name


@pytest.fixture(scope="session", autouse=True)
def compiled_under_coverage():
    """Jitted functions step aside for a coverage tool, unless it is emberjit that it measures."""
    with pytest.MonkeyPatch.context() as patch:
        if watchers := sys.modules.get("emberjit.runtime.watchers"):
            patch.setattr(watchers, "are_lines_watched", lambda: False)
        yield


def pytest_collection_modifyitems(items):
    """The files that take longest go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("tests", "suites"))
    items.sort(key=lambda item: item.path.name != "test_conformance.py")


def pytest_collection_finish():
    """Collections of garbage need not visit all that torch and transformers hold."""
    gc.freeze()
