"""Draws docs/shuffle.png: where each record of one epoch comes from, under three ways to shuffle.

Run it as `python -m benchmarks.picture`. It needs matplotlib, and TensorFlow for the first two orders.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray
from PIL import Image

import shufcache as sc

RECORDS = 100_000
BUFFER = 2_000
SHARDS = 50
CYCLE = 4
SEED = 0
DRAWN_EVERY = 10  # drawing every record would fill each panel's reachable area with solid ink

Order = NDArray[np.int64]


def _collect(dataset: tf.data.Dataset) -> Order:
    return next(dataset.batch(RECORDS).as_numpy_iterator())


def buffer_order() -> Order:
    return _collect(tf.data.Dataset.range(RECORDS).shuffle(BUFFER, seed=SEED))


def shards_order() -> Order:
    size = RECORDS // SHARDS
    starts = tf.data.Dataset.range(0, RECORDS, size).shuffle(SHARDS, seed=SEED)
    records = starts.interleave(lambda start: tf.data.Dataset.range(start, start + size), cycle_length=CYCLE)
    return _collect(records.shuffle(BUFFER, seed=SEED))


def shufcache_order() -> Order:
    with sc.cache(range(RECORDS), seed=SEED).adapt(progress=False) as data:
        return data.batch(RECORDS).at(0)


def draw(path: Path) -> None:
    panels = [
        ("Shuffle buffer", f"tf.data, buffer of {BUFFER:,}", buffer_order(), "#555555"),
        ("Shuffled shards and a buffer", f"tf.data, {SHARDS} shards, {CYCLE} interleaved", shards_order(), "#555555"),
        ("shufcache", "full shuffle, no buffer", shufcache_order(), "#0b63b6"),
    ]
    figure = Figure(figsize=(9, 3.5), dpi=130, layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, sharey=True)
    positions = np.arange(0, RECORDS, DRAWN_EVERY)
    for axes, (title, detail, order, colour) in zip(row, panels, strict=True):
        if not np.array_equal(np.sort(order), np.arange(RECORDS)):
            raise RuntimeError(f"{title} did not give every record exactly once.")
        axes.scatter(positions, order[positions], s=0.9, color=colour, linewidths=0)
        axes.set_title(title, fontweight="bold", fontsize=11, pad=19)
        axes.text(0.5, 1.025, detail, transform=axes.transAxes, ha="center", fontsize=9.5, color="#555555")
        axes.set(xlim=(0, RECORDS), ylim=(0, RECORDS), aspect="equal", xlabel="position in the output")
        axes.spines[:].set_color("#aaaaaa")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks([0, RECORDS // 2, RECORDS])
            axis.set_major_formatter(EngFormatter(sep=""))
    row[0].set_ylabel("position in the source")
    figure.savefig(path, format="png")
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(16, Image.Quantize.MAXCOVERAGE)
    small.save(path, format="png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.picture", description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "shuffle.png")
    path = parser.parse_args().output
    draw(path)
    print(f"Wrote {path}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
