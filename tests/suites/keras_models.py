"""Keras models under `jit` beside plain twins. `make test-keras` gives this file to pytest."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import pytest
import torch
from keras import layers

from emberjit import explain, jit, stats
from emberjit.runtime.api import dispatcher_of

RANDOM = np.random.default_rng(0)
# In batches of 8, the last has 3.
X, Y = RANDOM.normal(size=(35, 6)).astype("float32"), RANDOM.integers(0, 3, 35)
WORDS = RANDOM.integers(1, 9, (35, 3)) * (np.arange(3) < RANDOM.integers(1, 4, (35, 1)))
TOLERANCE = {"rtol": 2e-4, "atol": 2e-5}


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(3)

    def call(self, x, training=False):
        hidden = self.hidden(x)
        self.add_loss(0.01 * keras.ops.mean(hidden**2))
        return self.head(hidden * 2 if training else hidden)


def stack(*middle, shape=(6,)):
    return keras.Sequential([keras.Input(shape), *middle, layers.Dense(3)])


def with_dict_inputs():
    inputs = {name: keras.Input((6,), name=name) for name in ("right", "left")}
    shared = layers.Dense(3, kernel_regularizer="l2")
    return keras.Model(inputs, shared(inputs["left"]) - 2 * shared(inputs["right"]))


def with_masks():
    embedding = layers.Embedding(9, 4, mask_zero=True)
    return stack(embedding, layers.GRU(3, return_sequences=True), layers.LSTM(3), shape=(3,))


def with_torch_module():
    module = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Dropout(0.3))
    return stack(layers.TorchModuleWrapper(module))


# By name: a function that makes the model, and its data.
MODELS = {
    "sequential": (lambda: stack(layers.Dense(4, "relu"), layers.Dropout(0.3, seed=1)), X),
    "functional": (with_dict_inputs, {"left": X, "right": X[::-1].copy()}),
    "subclassed": (Subclassed, X),
    "batch_norm": (lambda: stack(layers.Dense(4, "tanh"), layers.BatchNormalization()), X),
    "group_norm": (lambda: stack(layers.Dense(4), layers.GroupNormalization(1)), X),
    "masks": (with_masks, WORDS),
    "torch_module": (with_torch_module, X),
}


def seeded(make, *args, **keywords):
    keras.utils.set_random_seed(0)
    return make(*args, **keywords)


def compiled(model, optimizer="adam", **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def pair(make=stack):
    return compiled(seeded(make)), jit(compiled(seeded(make)), strict=True)


def fit(model, x=X, epochs=2, **options):
    return seeded(model.fit, x, Y, batch_size=8, epochs=epochs, verbose=0, **options).history


def state(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, **TOLERANCE)


def assert_replays(jitted, run):
    before = stats(jitted)
    result = run()
    after = stats(jitted)
    assert after.replayed - before.replayed == after.calls - before.calls > 0, explain(jitted)
    return result


def assert_trains_alike(plain, jitted, x=X, **options):
    assert_close(fit(jitted, x, **options), fit(plain, x, **options))
    history = assert_replays(jitted, lambda: fit(jitted, x, epochs=1, **options))
    assert_close(history, fit(plain, x, epochs=1, **options))
    assert_close(state(jitted), state(plain))


def cuts_of(jitted):
    replays = dispatcher_of(jitted).replays
    return {each.segment.exit.reason for each in replays if each.following is not None}


@pytest.mark.parametrize("name", MODELS)
def test_fit_evaluate_and_predict(name):
    make, x = MODELS[name]
    plain, jitted = pair(make)
    assert_trains_alike(plain, jitted, x)
    for run in (
        lambda model: model.evaluate(x, Y, batch_size=8, verbose=0),
        lambda model: model.predict(x, batch_size=8, verbose=0),
    ):
        assert_close(run(jitted), run(plain))
        assert_close(assert_replays(jitted, lambda run=run: run(jitted)), run(plain))
    assert name == "masks" or cuts_of(jitted) == {"a native call of backward"}, explain(jitted)


OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05, momentum=0.9, nesterov=True, global_clipnorm=0.5),
    "adamw": lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 12)),
    "rmsprop": lambda: keras.optimizers.RMSprop(use_ema=True, clipvalue=0.1),
    "accumulating": lambda: keras.optimizers.Adam(gradient_accumulation_steps=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compile_after_jitting_and_again(name):
    plain, jitted = seeded(stack), jit(seeded(stack), strict=True)
    for optimizer in (OPTIMIZERS[name], keras.optimizers.SGD):
        for model in (plain, jitted):
            compiled(model, optimizer())
        assert_trains_alike(plain, jitted)


def test_callbacks_change_the_learning_rate_and_freeze_a_layer():
    plain, jitted = pair(lambda: stack(layers.Dense(4)))
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 3)
    assert_trains_alike(plain, jitted, callbacks=[decay])
    for model in (plain, jitted):
        model.layers[0].trainable = False
    assert_trains_alike(plain, jitted)


def test_validation_weights_and_several_steps_at_once():
    plain, jitted = pair()
    for model in (plain, jitted):
        compiled(model, steps_per_execution=2)
    weights = np.linspace(0, 2, len(X), dtype="float32")
    assert_trains_alike(plain, jitted, validation_data=(X, Y), sample_weight=weights)


def test_an_own_train_step_is_compiled():
    class Halving(Subclassed):
        def train_step(self, data):
            return {"half": super().train_step(data)["loss"] / 2}

    plain, jitted = pair(Halving)
    assert_trains_alike(plain, jitted)
    batch = torch.tensor(X[:8]), torch.tensor(Y[:8])
    for _ in range(2):
        assert_close(jitted.train_step(batch), plain.train_step(batch))
    assert_close(assert_replays(jitted, lambda: jitted.train_step(batch)), plain.train_step(batch))


def test_the_original_stays_eager_whichever_is_fitted_first():
    original = compiled(stack())
    jitted = jit(original, strict=True)
    for model in (original, jitted, original):
        fit(model, epochs=1)
    assert stats(jitted).calls == 5 and int(jitted.optimizer.iterations) == 15


def test_stateless_call_leaves_the_variables_alone():
    plain, jitted = pair(MODELS["batch_norm"][0])
    before = state(jitted)

    def run(model, scale):
        trained = [variable.value.detach() * scale for variable in plain.trainable_variables]
        others = [variable.value.detach() + scale for variable in plain.non_trainable_variables]
        return model.stateless_call(trained, others, torch.tensor(X), training=True)

    for scale in (1, 2, 3):
        assert_close(run(jitted, scale), run(plain, scale))
    assert_close(assert_replays(jitted, lambda: run(jitted, 4)), run(plain, 4))
    assert_close(state(jitted), before)


def test_errors_are_keras_own():
    plain, jitted = (model := stack()), jit(model, strict=True)
    for _ in range(3):
        jitted(X)
    messages = []
    for model in (plain, jitted):
        with pytest.raises(ValueError) as caught:
            model(X[:, :5])
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert_close(jitted(X), plain(X))


LOADING = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1])
np.save(sys.argv[2], model.predict(np.ones((2, 6)), verbose=0))
assert int(model.optimizer.iterations) == 10 and "emberjit" not in sys.modules
"""


def test_a_saved_model_loads_without_emberjit(tmp_path):
    _, jitted = pair()
    fit(jitted)
    paths = tmp_path / "model.keras", tmp_path / "predicted.npy"
    jitted.save(paths[0])
    subprocess.run([sys.executable, "-c", LOADING, *paths], check=True)
    assert_close(np.load(paths[1]), jitted.predict(np.ones((2, 6)), verbose=0))


@pytest.mark.parametrize("name", ["functional", "subclassed"])
def test_saving_names_the_original_class(name, tmp_path):
    make, x = MODELS[name]
    jitted = jit(original := compiled(make()), strict=True)
    path = tmp_path / "model.keras"
    fit(jitted, x, epochs=1, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    serialize = keras.saving.serialize_keras_object
    assert serialize(jitted) == serialize(original)
    for twin in (
        keras.saving.load_model(path),
        pickle.loads(pickle.dumps(jitted)),
        copy.deepcopy(jitted),
    ):
        assert twin.__class__ is type(original)
        assert_close(state(twin), state(original))


def test_a_fitted_model_is_freed():
    jitted = jit(compiled(stack()), strict=True)
    fit(jitted, epochs=1)
    assert jitted.history.model is jitted
    weight = weakref.ref(jitted.weights[0].value)
    del jitted
    gc.collect()
    gc.collect()
    assert weight() is None
