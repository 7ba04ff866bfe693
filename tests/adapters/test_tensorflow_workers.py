"""A real cluster of two workers on loopback, under MultiWorkerMirroredStrategy."""

import json
import os
import socket
from contextlib import ExitStack

import pytest

import shufcache as sc
from tests import processes
from tests.support import require

COUNT, BATCH, EPOCHS = 103, 10, 3
WORKER = f"""
    import tensorflow as tf
    from shufcache.tensorflow import as_dataset, cache

    folder, rank = sys.argv[1], int(sys.argv[2])
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    data = sc.cache(range({COUNT}), folder + "/own", seed=7).adapt()
    applied = tf.data.Dataset.range({COUNT}).apply(cache(folder + "/applied", seed=7))

    def own_shard(context):
        shard = data.shard(context.num_input_pipelines, context.input_pipeline_id)
        return as_dataset(shard.batch(context.get_per_replica_batch_size({BATCH})))

    distribute = strategy.experimental_distribute_dataset
    datasets = dict(
        batches=distribute(as_dataset(data.batch({BATCH}))),
        records=distribute(as_dataset(data).batch({BATCH})),
        applied=distribute(applied.batch({BATCH}).prefetch(tf.data.AUTOTUNE)),
        sharded=distribute(as_dataset(data.shard(2, rank).batch({BATCH}))),
        function=strategy.distribute_datasets_from_function(own_shard),
    )

    @tf.function(autograph=False, reduce_retracing=True)
    def total(batch):
        return strategy.reduce("sum", strategy.run(tf.reduce_sum, (batch,)), axis=None)

    def step(batch):
        [own] = strategy.experimental_local_results(batch)
        return own.numpy().tolist(), int(total(own))

    seen = dict()
    for name, dataset in datasets.items():
        if rank == 0:
            iter(dataset)  # as Keras makes them: an iterator that is never used
        seen[name] = [list(map(step, dataset)) for _ in range({EPOCHS})]
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """What each worker saw, and what it logged."""
    require("tensorflow")
    folder = tmp_path_factory.mktemp("cluster")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    plain = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with ExitStack() as stack:
        started = []
        for rank in range(2):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
            # The message about an unshardable source is verbose logging in some versions.
            logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "auto_shard=2"}
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            environment = plain | logging | {"TF_CONFIG": json.dumps(config)}
            started.append(stack.enter_context(processes.started(WORKER, folder, rank, env=environment, stderr=log)))
        outputs = [process.communicate(timeout=3 * processes.PATIENCE)[0] for process in started]
    logs = [(folder / f"{rank}.log").read_text() for rank in range(2)]
    assert [process.returncode for process in started] == [0, 0], [log[-3000:] for log in logs]
    return [json.loads(output.splitlines()[-1]) for output in outputs], logs


@pytest.mark.parametrize("way", ["batches", "records", "applied", "sharded", "function"])
def test_each_record_is_seen_once_in_each_epoch(workers, way):
    for epoch in range(EPOCHS):
        order = list(sc.from_sequence(range(COUNT)).shuffle(seed=7).epoch(epoch))
        steps = [seen[way][epoch] for seen in workers[0]]
        shares = [[n for batch, _ in own for n in batch] for own in steps]
        assert sorted(shares[0] + shares[1]) == list(range(COUNT))
        assert all(len(share) >= 50 and share == sorted(share, key=order.index) for share in shares)
        assert [sum(total for _, total in own) for own in steps] == [sum(range(COUNT))] * 2


def test_no_worker_complains_of_an_unshardable_source(workers):
    assert [line for log in workers[1] for line in log.splitlines() if "unshardable" in line.lower()] == []
