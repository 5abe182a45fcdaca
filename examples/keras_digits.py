"""Fits a Keras model to scikit-learn's digits, plainly and jitted, and compares losses and times.

    python examples/keras_digits.py [EPOCHS]

It needs Keras and scikit-learn.
"""

import os
import sys
from time import perf_counter

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import emberjit

EPOCHS = 80
EPOCHS_PER_TURN = 5
TRAINING_IMAGES = 1440
BATCH_SIZE = 16
TOLERANCE = 1e-3


def build():
    keras.utils.set_random_seed(0)
    pixels = keras.Input((64,))
    x = layers.Dense(32)(pixels)
    for _ in range(2):
        wide = layers.Dense(64, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(32)(layers.Dropout(0.2)(wide))
    model = keras.Model(pixels, layers.Dense(10)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-4), loss, metrics=["accuracy"])
    return model


def fit(model, images, labels, epochs):
    """The loss and the seconds of each of a range of epochs. The first includes `fit`'s set-up."""
    keras.utils.set_random_seed(epochs.start)
    ends = [perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(perf_counter()))
    options = {"initial_epoch": epochs.start, "verbose": 0, "callbacks": [clock]}
    history = model.fit(images, labels, BATCH_SIZE, epochs.stop, **options).history
    return zip(history["loss"], np.diff(ends))


def main(epochs):
    digits = load_digits()
    images, held_out = np.split((digits.data / 16).astype("float32"), [TRAINING_IMAGES])
    labels, answers = np.split(digits.target.astype("int32"), [TRAINING_IMAGES])
    models = {"plain": build(), "jitted": emberjit.jit(build(), strict=True)}
    rows = {name: [] for name in models}
    # They take turns, so that a noisy machine slows both alike.
    for start in range(0, epochs, EPOCHS_PER_TURN):
        for name, model in models.items():
            rows[name] += fit(model, images, labels, range(start, epochs)[:EPOCHS_PER_TURN])
    losses, seconds = np.moveaxis(np.array(list(rows.values())), 2, 0)
    whole, typical = seconds.sum(1), np.median(seconds, 1)
    print("          whole fit   median epoch   last loss   held-out accuracy")
    for at, (name, model) in enumerate(models.items()):
        accuracy = np.mean(model.predict_on_batch(held_out).argmax(1) == answers)
        times = f"{whole[at]:9.1f} s{typical[at] * 1e3:12.0f} ms"
        print(f"{name:8}{times}{losses[at, -1]:12.6f}{accuracy:20.3f}")
    print(f"speed-up{whole[0] / whole[1]:11.2f}{typical[0] / typical[1]:15.2f}")
    difference = np.abs(losses[1] / losses[0] - 1).max()
    if not difference <= TOLERANCE:
        sys.exit(f"An epoch's loss differs from plain Keras's by {difference:.1e} of it")
    print(f"\nEvery epoch's loss agrees to {difference:.1e} of it.")
    print(emberjit.stats(models["jitted"]))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else EPOCHS)
