"""Train on a tf.data pipeline that is sorted by class, with one line in place of .cache(path).shuffle(n).

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import tempfile

import tensorflow as tf
from sklearn.datasets import load_digits

import shufcache.tensorflow


def main(path):
    pixels, labels = load_digits(return_X_y=True)
    test_pixels, test_labels = tf.constant(pixels[:400] / 16, tf.float32), labels[:400]
    order = 400 + labels[400:].argsort(kind="stable")
    by_class = tf.data.Dataset.from_tensor_slices((pixels[order], labels[order]))
    by_class = by_class.map(lambda x, y: (tf.cast(x / 16, tf.float32), y))

    train = by_class.apply(shufcache.tensorflow.cache(path, seed=0)).batch(32).prefetch(2)

    weights = tf.Variable(tf.zeros([64, 10]))

    @tf.function
    def train_one_epoch():
        for x, y in train:  # a new full shuffle on each call
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x @ weights))
            weights.assign_sub(0.5 * tape.gradient(loss, weights))

    for epoch in range(5):
        train_one_epoch()
        correct = tf.argmax(test_pixels @ weights, axis=1) == test_labels
        print(f"epoch {epoch}: accuracy {correct.numpy().mean():.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # with a lasting path, the next run would not read the source
        main(folder)
