"""The examples for TensorFlow, Keras and JAX, and the tf.data benchmark, run as a user runs them."""

import re

import pytest

from tests.support import require
from tests.test_examples import run


@pytest.mark.parametrize("framework", ["tensorflow", "keras", "jax"])
def test_an_example_learns_digits_that_were_sorted_by_class(framework):
    require(framework)
    require("sklearn")
    *_, last = re.findall(r"accuracy ([\d.]+)%", run(f"examples/train_{framework}.py"))
    assert float(last) > 85


def test_the_benchmark_gives_a_verdict_for_each_workload():
    require("tensorflow")
    output = run("-m", "benchmarks.tfdata", "--scale", "0.001", "--rounds", "1", "--workloads", "tabular", "tokens")
    assert len(re.findall(r"\| (?:met|missed) +\|", output)) == 2
