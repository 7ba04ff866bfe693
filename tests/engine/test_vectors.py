"""Results that users' runs depend on. If one of these fails, change the code back: the numbers never change."""

import shufcache as sc
from tests.engine.probes import draw, flat, resumed

TEN, MILLION = sc.from_sequence(range(10)), sc.from_sequence(range(10**6))


def test_split():
    assert [list(part) for part in TEN.split([0.5, 0.3, 0.2], seed=1)] == [[1, 3, 8, 4, 7], [0, 6, 5], [2, 9]]
    assert list(MILLION.split([0.9, 0.1])[1].take(4)) == [610888, 96391, 262800, 534194]
    assert list(MILLION.shuffle(seed=2).split([0.9, 0.1])[0].take(4).epoch(1)) == [487484, 609328, 155768, 453196]


def test_sample():
    assert list(TEN.sample([1] * 10).epoch(0)) == [0, 8, 8, 2, 7, 9, 0, 8, 7, 3]
    repetitions = TEN.sample(range(10), 8, seed=1).repeat(2).epoch(3)
    assert list(repetitions) == [9, 3, 8, 7, 4, 9, 9, 4, 6, 4, 7, 2, 4, 6, 6, 7]


def test_bucket_batch():
    batches = sc.from_sequence([[n] * (1 + n % 3) for n in range(14)]).bucket_batch(len, 2, seed=1)
    assert [[batch[:, 0].tolist() for batch in batches] for _ in range(2)] == [
        [[6, 9], [2, 5], [12, 3], [4, 7], [10, 1], [13, 0], [8, 11]],
        [[13, 0], [11, 5], [2, 8], [10, 7], [9, 6], [3, 12], [4, 1]],
    ]


def test_buffer_shuffle():
    stream = sc.from_iterable(range(10)).shuffle(4, seed=1)
    assert list(stream) == [0, 3, 2, 4, 6, 5, 7, 1, 9, 8]
    assert list(stream.repeat(2)) == [3, 4, 2, 5, 6, 1, 0, 8, 7, 9, 2, 4, 3, 5, 0, 7, 6, 8, 9, 1]
    assert list(sc.from_iterable(range(1000)).shuffle(100))[-5:] == [893, 988, 887, 777, 987]


def test_the_generator_of_a_seeded_map():
    words = [word for _, word in TEN.take(2).repeat(2).map(draw, seed=1).epoch(3)]
    assert words == [3871135829294987831, 7945533166958357664, 14558665953103751896, 5809027498052643382]


def test_the_repetitions_of_nested_repeats():
    nested = TEN.shuffle().repeat().take(12).repeat(2).epoch(1)
    assert list(nested) == [1, 4, 3, 2, 6, 8, 9, 0, 5, 7, 5, 0, 9, 5, 8, 6, 0, 7, 4, 1, 2, 3, 6, 4]


def test_a_state_of_version_1_is_restored():
    steps = ["from_sequence()", "shuffle(seed=1)", "map(fn=<function>)", "10 records"]
    state = {"version": 1, "epoch": 1, "taken": 1, "steps": steps, "offset": 0, "shards": 2, "batch": 2}
    data = sc.from_sequence(range(10)).shuffle(seed=1)
    assert flat(resumed(data.shard(1, 0).map(abs).batch(3), state)) == list(data.epoch(1))[4:]
