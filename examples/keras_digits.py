"""Fits a Keras model to scikit-learn's digits, plainly and jitted, and compares losses and times.

    python examples/keras_digits.py [EPOCHS]

It needs Keras and scikit-learn.
"""

import os
import sys
from statistics import median
from time import perf_counter

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import emberjit

EPOCHS = 80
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
    """Each epoch's loss, and its seconds. The first epoch's include all that `fit` does before."""
    ends = [perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(perf_counter()))
    history = model.fit(images, labels, BATCH_SIZE, epochs, verbose=0, callbacks=[clock]).history
    return np.array(history["loss"]), np.diff(ends)


def main(epochs):
    digits = load_digits()
    images, labels = (digits.data / 16).astype("float32"), digits.target.astype("int32")
    is_held_out = np.arange(len(images)) >= TRAINING_IMAGES
    results = {}
    print("         whole fit   median epoch   last loss   held-out accuracy")
    for name, wrap in (("plain", lambda model: model), ("jitted", emberjit.jit)):
        model = wrap(build())
        losses, seconds = fit(model, images[~is_held_out], labels[~is_held_out], epochs)
        results[name] = losses, seconds.sum(), median(seconds)
        guesses = model.predict_on_batch(images[is_held_out]).argmax(1)
        print(
            f"{name:6}{seconds.sum():10.1f} s{median(seconds) * 1e3:12.0f} ms"
            f"{losses[-1]:12.6f}{np.mean(guesses == labels[is_held_out]):20.3f}"
        )
    (expected, *plain), (found, *jitted) = results.values()
    print(f"speed-up{plain[0] / jitted[0]:10.2f}{plain[1] / jitted[1]:15.2f}")
    difference = np.abs(found / expected - 1).max()
    if not difference <= TOLERANCE:
        sys.exit(f"An epoch's loss differs from plain Keras's by {difference:.1e} of it")
    print(f"\nEvery epoch's loss agrees to {difference:.1e} of it.\n{emberjit.stats(model)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else EPOCHS)
