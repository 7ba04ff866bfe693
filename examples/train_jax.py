"""Train a two-layer network in plain JAX, which needs no adapter: a batch is a pytree of NumPy arrays.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import shufcache as sc


def records_by_class():
    pixels, labels = load_digits(return_X_y=True)
    return ({"x": jnp.float32(pixels[n] / 16), "y": int(labels[n])} for n in labels.argsort(kind="stable"))


def scores(parameters, batch):
    return jax.nn.relu(batch["x"] @ parameters["hidden"]) @ parameters["output"]


def loss(parameters, batch):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(scores(parameters, batch)) * jax.nn.one_hot(batch["y"], 10), axis=1))


@jax.jit
def update(parameters, batch):
    return jax.tree.map(lambda value, slope: value - 0.3 * slope, parameters, jax.grad(loss)(parameters, batch))


if __name__ == "__main__":
    parameters = {"hidden": jax.random.normal(jax.random.key(0), (64, 64)) / 6, "output": jnp.zeros((64, 10))}
    with sc.cache(records_by_class, seed=0).adapt() as data:  # give it a path, and the next run skips the source
        train, test = data.split([0.8, 0.2])
        [held_out] = test.batch(len(test))
        # Whole batches have one shape, so update() is compiled once. The next ones move to the device meanwhile.
        batches = train.batch(32, drop_remainder=True).map(jax.device_put).prefetch()
        for epoch in range(8):
            for batch in batches:  # a new full shuffle on each pass
                parameters = update(parameters, batch)
            correct = scores(parameters, held_out).argmax(axis=1) == held_out["y"]
            print(f"epoch {epoch}: accuracy {correct.mean():.1%}")
