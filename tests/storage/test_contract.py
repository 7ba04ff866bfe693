"""What every store promises, whatever its back end and compression."""

import os
import pickle
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shufcache as sc
from stress.scenarios import small_parts, without_syncs
from tests.processes import run
from tests.support import assert_same


def noise(number, size):
    return random.Random(number).randbytes(size)


SHAPES = {
    "none": list,
    "one": lambda: [{"x": 1}],
    "empty values": lambda: [b"", "", None, (), {}, []] * 3,
    "alike": lambda: [{"x": np.full(5, n, np.float32), "y": n} for n in range(700)],
    "alike but for the last": lambda: [noise(n, 8) for n in range(700)] + [b"longer than the others"],
    "ragged": lambda: [{"text": "ab" * (n % 97), "n": n} for n in range(700)],
    "around a page": lambda: [noise(n, n) for n in [*range(1990, 2050), *range(4050, 4110), *range(8150, 8200)]],
    "large among small": lambda: [b"a", noise(0, 5 << 20), b"b", bytes(9 << 20), b"c"],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_records_come_back_in_stored_and_in_shuffled_order(store, shape):
    records = SHAPES[shape]()
    data = sc.load(store(records), seed=5)
    assert (len(data), data.verify()) == (len(records), [])
    assert_same(list(data.unshuffled()), records)
    assert_same([data.unshuffled()[n] for n in range(len(records))], records)
    data.set_epoch(0)
    in_memory = sc.from_sequence(records).shuffle(seed=5)
    assert_same([list(data), list(data)], [list(in_memory), list(in_memory)])


def test_batches_span_the_parts_of_a_cache(store):
    records = [{"x": np.arange(n % 9), "n": n} for n in range(400)]
    with small_parts(), without_syncs():
        data = sc.load(store(records))
    assert data.info().parts > 1
    assert_same(list(data.padded_batch(64)), list(sc.from_sequence(records).shuffle().padded_batch(64)))


def test_info_tells_how_the_records_are_stored(store, backend, compression):
    path = store(SHAPES["ragged"]())
    info = sc.load(path).info()
    assert (info.backend, info.compression) == (backend, compression)
    assert info.nbytes == sum(file.stat().st_size for file in path.iterdir() if file.suffix != ".lock")


def test_a_folder_can_be_moved_or_copied(store, tmp_path):
    records = SHAPES["ragged"]()
    copy = shutil.copytree(store(records), tmp_path / "copy")
    moved = (tmp_path / "cache").rename(tmp_path / "möved [1]")
    assert list(sc.load(copy).unshuffled()) == list(sc.load(moved).unshuffled()) == records


def test_writing_to_a_record_or_a_batch_never_reaches_the_cache(store):
    data = sc.load(store([np.ones(4)] * 3))
    for array in data[0], next(iter(data)), next(iter(data.batch(2))):
        array[...] = 7
    assert [array.tolist() for array in data] == [[1, 1, 1, 1]] * 3


@pytest.mark.parametrize("sizes", [[40], [3, 40, 700]], ids=["alike", "ragged"])
def test_a_flat_cache_takes_its_payload_and_24_bytes_a_record(tmp_path, compression, sizes):
    count, rng = 20_000, random.Random(0)
    records = [{"x": np.frombuffer(rng.randbytes(rng.choice(sizes)), np.uint8), "y": n} for n in range(count)]
    sc.cache(records, tmp_path, compression=compression).adapt()
    payload = sum(record["x"].nbytes + 8 for record in records)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= payload + 24 * count + (64 << 10)


def test_zstd_shrinks_what_it_can_and_costs_a_byte_where_it_cannot(tmp_path):
    def size(records, compression):
        path = tmp_path / str(len(os.listdir(tmp_path)))
        sc.cache(records, path, compression=compression).adapt()
        return sum(file.stat().st_size for file in path.glob("*.flat"))

    dull, noisy = [bytes([n]) * 5000 for n in range(100)], [noise(n, 5000) for n in range(100)]
    assert size(dull, "zstd") < size(dull, None) / 50
    assert size(noisy, "zstd") <= size(noisy, None) + 100


def test_a_cache_opens_many_times_in_one_process(store):
    path = store(range(50))
    opened = [sc.load(path, return_shuffled=False) for _ in range(200)]
    for data in opened[::2]:
        data.close()
    assert [list(data) for data in opened[1::2]] == [list(range(50))] * 100


def test_threads_read_one_cache_at_once(store):
    records = [{"n": n, "text": "x" * (n % 50)} for n in range(600)]
    data = sc.load(store(records))

    def read(epoch):
        view = data.epoch(epoch)
        return list(view), [n for batch in view.batch(32) for n in batch["n"].tolist()], view[epoch]

    with ThreadPoolExecutor(8) as pool:
        for epoch, found in enumerate(pool.map(read, range(16))):
            right = list(sc.from_sequence(records).shuffle().epoch(epoch))
            assert found == (right, [record["n"] for record in right], right[epoch])


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_and_spawned_workers_read_what_the_parent_has_open(store):
    records = ["x" * n for n in range(100)]
    code = """
        import multiprocessing
        data = sc.load(sys.argv[1]).epoch(0)
        found = [list(data)]
        if (child := os.fork()) == 0:
            os._exit(list(data) != found[0] or list(sc.load(sys.argv[1])) != found[0])
        assert os.waitpid(child, 0)[1] == 0
        for method in "fork", "spawn":
            with multiprocessing.get_context(method).Pool(1) as pool:
                found += pool.map(list, [data, data])
        print(json.dumps([*found, list(data)]))
    """
    assert run(code, store(records)) == [list(sc.from_sequence(records).shuffle())] * 6


def test_a_pickled_cache_carries_no_records(store):
    records = [noise(n, 1000) for n in range(100)]
    pickled = pickle.dumps(sc.load(store(records), return_shuffled=False))
    assert len(pickled) < 5000
    assert list(pickle.loads(pickled)) == records


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs rlimits")
def test_2000_parts_work_under_a_limit_of_256_descriptors(store, tmp_path):
    code = """
        import resource
        from stress.scenarios import without_syncs
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        root = sys.argv[1]
        with without_syncs():
            sc.merge([f"{root}/a", f"{root}/b"] * 20, f"{root}/40")
            data = sc.merge([f"{root}/40"] * 50, f"{root}/2000")
        batches = [text for batch in data.epoch(0).batch(100) for text in batch]
        print(json.dumps([data.info().parts, data.verify(), list(data.epoch(0)), batches]))
    """
    store(["a", "bb"], "a"), store(["ccc"], "b")
    right = list(sc.from_sequence(["a", "bb", "ccc"] * 1000).shuffle())
    assert run(code, tmp_path) == [2000, [], right, right]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_private_memory_stays_flat_while_a_cache_is_read(store):
    code = """
        def private():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))

        data = sc.load(sys.argv[1], memory_budget="8MB")  # the system may drop the files from its cache at any time
        sizes = [private() for view in (data, data.batch(16)) for _ in view]
        print(max(sizes) - sizes[0])
    """
    assert run(code, store(np.full(64 << 10, n % 256, np.uint8) for n in range(1024))) < 32 << 20
