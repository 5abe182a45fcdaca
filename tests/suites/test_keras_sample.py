"""A sample of `make test-keras`."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
import keras_layers
import keras_models
import watching
from keras_models import (  # noqa: F401  (pytest collects them)
    test_a_fitted_model_is_freed,
    test_the_original_stays_eager_whichever_is_fitted_first,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("name", ["GroupNormalization", "Embedding", "MultiHeadAttention"])
def test_layer_agrees_and_replays(name):
    outcome = watching.run_case(lambda trial: keras_layers.run_layer(name, trial), ("keras",))
    assert (outcome.verdict, outcome.cuts) == ("ok", []), outcome.why + outcome.explanation


def test_fit_evaluate_and_predict():
    keras_models.test_fit_evaluate_and_predict("sequential")


def test_saving(tmp_path):
    keras_models.test_saving_names_the_original_class("subclassed", tmp_path)


def test_the_manuals_example_runs():
    page = Path(__file__).parents[2] / "docs" / "keras.md"
    exec(page.read_text("utf-8").split("```python")[1].split("```")[0], {})
