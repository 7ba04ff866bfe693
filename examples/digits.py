"""Cache a slow source that is sorted by class, and see what the order of training does to a classifier.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shufcache as sc

EPOCHS = 3
SEEDS = 10
DELAY = 0.002  # seconds a record: stands in for a download, a decoder or a model


def slow_records(images, labels):
    """All the zeros, then all the ones, and so on: what reading a folder for each class gives."""
    for index in np.argsort(labels, kind="stable"):
        time.sleep(DELAY)
        yield {"pixels": images[index], "label": int(labels[index])}


def train(data):
    """Softmax regression by plain SGD. Returns the weights."""
    weights = np.zeros((64, 10))
    for _ in range(EPOCHS):
        for batch in data.batch(16):  # each pass is the next epoch, with its own order
            scores = np.exp(batch["pixels"] @ weights)
            errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(10)[batch["label"]]
            weights -= 0.5 * batch["pixels"].T @ errors / len(errors)
    return weights


def main(path):
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(images / 16, labels, stratify=labels, random_state=0)

    start = time.perf_counter()
    data = sc.cache(slow_records(images, labels), path).adapt()  # the only pass over the source
    print(f"First pass:   {1000 * (time.perf_counter() - start):7.1f} ms for {len(data)} records")

    start = time.perf_counter()
    count = sum(len(batch["label"]) for batch in data.batch(16))
    print(f"Cached epoch: {1000 * (time.perf_counter() - start):7.1f} ms for {count} records")

    def through_buffer(share, seed):
        """A Stream has no random access, so it shuffles through a buffer, as tf.data does."""
        stream = sc.from_iterable(sc.load(path, return_shuffled=False))
        return stream.shuffle(int(share * len(data)), seed=seed)

    orders = {
        "no shuffle": lambda seed: sc.load(path, return_shuffled=False),
        "buffer of 1%": lambda seed: through_buffer(0.01, seed),
        "buffer of 10%": lambda seed: through_buffer(0.1, seed),
        "buffer of 50%": lambda seed: through_buffer(0.5, seed),
        "shufcache": lambda seed: sc.load(path, seed=seed),
    }
    print(f"\nAccuracy on {len(test_labels)} held-out digits after {EPOCHS} epochs: mean (range) of {SEEDS} seeds")
    for name, order in orders.items():
        guesses = [(test_images @ train(order(seed))).argmax(axis=1) for seed in range(SEEDS)]
        accuracy = np.mean(guesses == test_labels, axis=1)
        print(f"{name:14} {accuracy.mean():.1%}  ({accuracy.min():.1%} to {accuracy.max():.1%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # with a lasting path, the next run would skip the first pass
        main(folder)
