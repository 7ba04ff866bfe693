"""Trains in many ways on the back end that KERAS_BACKEND names, and prints the record numbers that the models saw."""

import json
import sys

if sys.argv[1] != "tensorflow":
    sys.modules["tensorflow"] = None  # as if it were not installed

import keras
import numpy as np

import shufcache as sc
import shufcache.keras
from shufcache.keras import as_dataset

COUNT, BATCH, ROOM = 22, 4, 200


class Recorder(keras.layers.Layer):
    """Keeps the first column of every batch that it trains on in a variable, which works in any compiled step."""

    def build(self, _):
        self.log = self.add_weight(shape=(ROOM, BATCH), initializer="zeros", trainable=False)
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        ops = keras.ops
        if training:
            row = ops.concatenate([x[:, 0], ops.zeros(BATCH)])[:BATCH]
            self.log.assign(self.log + ops.outer(ops.one_hot(ops.cast(self.steps, "int32"), ROOM), row))
            self.steps.assign(self.steps + 1)
        return ops.mean(x, axis=1, keepdims=True)


class Meddler(keras.callbacks.Callback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_train_batch_end(self, batch, logs=None):
        self.action(batch)


class Training:
    def __init__(self, **options):
        self.recorder = Recorder()
        self.model = keras.Sequential([keras.Input([None]), self.recorder, keras.layers.Dense(1)])
        self.model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False, **options)

    def fit(self, batches, **options):
        self.model.fit(batches, verbose=0, **options)
        return self

    def seen(self):
        rows = self.recorder.log.numpy()[: int(self.recorder.steps.numpy())]
        return [[int(n) - 1 for n in row if n] for row in rows]


def records(width=lambda n: 2):
    """Each holds its number plus one, so that zero is free for padding."""
    return sc.cache(((np.full(width(n), n + 1, np.float32), n % 2) for n in range(COUNT)), seed=5).adapt()


def interrupted():
    def interrupt(batch):
        if batch == 1:
            raise KeyboardInterrupt

    batches = as_dataset(data.batch(BATCH))
    try:
        Training().fit(batches, callbacks=[Meddler(interrupt)])
    except KeyboardInterrupt:
        return Training().fit(batches).seen()


def resumed():
    later = records()
    later.set_epoch(2)
    return Training().fit(as_dataset(later.batch(BATCH)), initial_epoch=2, epochs=4).seen()


def meddled():
    batches = as_dataset(data.batch(BATCH))
    meddler = Meddler(lambda batch: batch == 0 and (batches[3], len(batches), batches.num_batches))
    return Training().fit(batches, epochs=2, callbacks=[meddler]).seen()


def unrecognised():
    """As with a Keras whose private functions have other names."""
    original, shufcache.keras._is_within = shufcache.keras._is_within, lambda *_, **__: False
    try:
        return Training().fit(as_dataset(data.batch(BATCH)), epochs=2).seen()
    finally:
        shufcache.keras._is_within = original


def evaluated():
    model = keras.Sequential([keras.layers.Identity()])
    model.compile(loss="mae")
    batches = as_dataset(data.unshuffled().map(lambda pair: (pair[0][:1], [0.0])).batch(BATCH))
    return model.predict(batches, verbose=0).ravel().tolist(), model.evaluate(batches, verbose=0)


def text():
    model = keras.Sequential([keras.Input([], dtype="string"), keras.layers.StringLookup(vocabulary=["é", "bc"])])
    words = sc.cache([("é",), ("bc",), ("def",)] * 2).adapt().unshuffled()
    return model.predict(as_dataset(words.batch(2)), verbose=0).tolist()


data, twice = records(), as_dataset(records().batch(BATCH))
widening = records(lambda n: 2 + (n == COUNT - 1)).unshuffled()
results = {
    "plain": Training().fit(as_dataset(data.batch(BATCH)), epochs=3, class_weight={0: 1, 1: 2}).seen(),
    "twice": Training()
    .fit(twice, shuffle=False)
    .fit(twice, epochs=2, validation_data=as_dataset(data.batch(3)))
    .seen(),
    "in steps": Training().fit(as_dataset(data.batch(BATCH)), epochs=6, steps_per_epoch=2).seen(),
    "endless": Training()
    .fit(as_dataset(data.repeat().batch(BATCH)), epochs=3, steps_per_epoch=5, shuffle=False)
    .seen(),
    "one batch": Training().fit(as_dataset(data.take(BATCH).batch(BATCH)), epochs=2).seen(),
    "padded": Training().fit(as_dataset(widening.padded_batch(BATCH))).seen(),
    "padded alone": Training().fit(as_dataset(widening.skip(COUNT - BATCH).padded_batch(BATCH))).seen(),
    "several at once": Training(steps_per_execution=4).fit(as_dataset(data.batch(BATCH)), epochs=3).seen(),
    "interrupted": interrupted(),
    "resumed": resumed(),
    "meddled": meddled(),
    "unrecognised": unrecognised(),
    "evaluated": evaluated(),
    "text": text() if sys.argv[1] == "tensorflow" else None,
}
print(json.dumps(results))
