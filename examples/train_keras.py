"""Train a small convolutional network with Keras 3. Set KERAS_BACKEND to tensorflow, torch or jax.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import keras
from sklearn.datasets import load_digits

import shufcache as sc
from shufcache.keras import as_dataset


def images_by_class():
    digits = load_digits()
    for number in digits.target.argsort(kind="stable"):
        yield digits.images[number, :, :, None].astype("float32") / 16, digits.target[number]


keras.utils.set_random_seed(0)
layers = [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
model = keras.Sequential([keras.Input([8, 8, 1]), *layers])
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])

with sc.cache(images_by_class, seed=0).adapt() as data:  # give it a path, and the next run skips the source
    train, test = data.split([0.8, 0.2])
    history = model.fit(as_dataset(train.batch(32)), validation_data=as_dataset(test.batch(128)), epochs=4, verbose=0)

for epoch, accuracy in enumerate(history.history["val_accuracy"]):
    print(f"epoch {epoch}: accuracy {accuracy:.1%}")
