"""The examples for TensorFlow, Keras and JAX, and the tf.data benchmark, run as a user runs them."""

import re

import pytest

from benchmarks.tfdata import DROP_IN, OURS, PEER
from tests.support import require
from tests.test_examples import run


@pytest.mark.parametrize("framework", ["tensorflow", "keras", "jax"])
def test_an_example_learns_digits_that_were_sorted_by_class(framework):
    require(framework)
    require("sklearn")
    *_, last = re.findall(r"accuracy ([\d.]+)%", run(f"examples/train_{framework}.py"))
    assert float(last) > 85


def test_the_benchmark_reports_the_ratios_of_the_rates_that_it_measured():
    """It also fails by itself if an epoch lacks or repeats a record. How high the rates are is not for a test."""
    require("tensorflow")
    output = run("-m", "benchmarks.tfdata", "--scale", "0.001", "--rounds", "1", "--workloads", "tabular", "tokens")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    for workload in ("tabular", "tokens"):
        rates = {row[1]: float(row[2].replace(",", "")) for row in rows if row[0].startswith(f"{workload}, ")}
        assert list(rates) == [OURS, DROP_IN, PEER]
        [(_, against, _, ratio, _)] = [row for row in rows if row[0] == f"{OURS}, {workload}"]
        assert against == PEER
        assert float(ratio.removesuffix("x")) == pytest.approx(rates[OURS] / rates[PEER], rel=0.04, abs=0.001)
