"""A flipped byte or a cut in one of a cache's files. Every read must give the right record or CorruptCacheError."""

import random
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

import shufcache as sc
from stress.scenarios import LENGTH, record, small_parts, without_syncs
from stress.trial import Child, Tally, expect, limit_memory

_CASES_PER_CHILD = 250
_TARGETS = {"data": "*.flat", "index": "*.index", "manifest": "manifest.json", "LMDB pages": "*.lmdb"}


def _harmed(content, rng):
    at = rng.randrange(len(content))
    if rng.random() < 0.25:
        return content[:at]
    if rng.random() < 0.25:
        at -= at % 4096 - min(rng.randrange(64), len(content) - 1 - at + at % 4096)  # a page's header
    flip = rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return content[:at] + bytes([content[at] ^ flip]) + content[at + 1 :]


def _read(stream):
    """What a pass gives, and whether it reached its end."""
    found = []
    with suppress(sc.CorruptCacheError):
        for element in stream:
            found.append(element)
        return found, True
    return found, False


def _outcome(path, records):
    try:
        data = sc.load(path)
    except sc.CorruptCacheError:
        return "refused at open"
    expect(len(data) == len(records), "the length changed")
    in_order, lost = data.unshuffled(), []
    for number, right in enumerate(records):
        try:
            expect(in_order.at(number) == right, f"record {number} is wrong")
        except sc.CorruptCacheError:
            lost.append(number)
    expect(data.verify() == lost, "verify() disagrees with reading")
    shuffled = list(sc.from_sequence(records).shuffle())
    singles, singles_ended = _read(data.epoch(0))
    batches, batches_ended = _read(data.epoch(0).batch(16))
    rows = [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]
    for found, ended in (singles, singles_ended), (rows, batches_ended):
        expect(found == shuffled[: len(found)], "a pass gave a wrong record")
        expect(ended == (not lost) == (len(found) == len(records)), "a pass skipped records")
    return "refused at the damaged records" if lost else "harmless"


def _trials(caches, numbers, seed):
    limit_memory()
    tally = Tally()
    for number in numbers:
        rng = random.Random(f"{seed} {number}")
        target, pattern = rng.choice(list(_TARGETS.items()))
        file = rng.choice([file for path in caches for file in sorted(path.glob(pattern))])
        content = file.read_bytes()
        file.write_bytes(_harmed(content, rng))
        with tally.case(f"case {number}, in {file}"):
            tally[f"in {target}"] += 1
            tally[_outcome(file.parent, caches[file.parent])] += 1
        file.write_bytes(content)
    return dict(tally)


def _caches(root):
    caches = {}
    for backend, compression, ragged in product(("flat", "lmdb"), (None, "zstd"), (False, True)):
        path = root / f"{backend}-{compression}-{ragged}"
        caches[path] = [record("only", number, ragged) for number in range(LENGTH)]
        if ragged:
            caches[path][30]["bytes"] = random.Random(0).randbytes(5000)  # on LMDB's overflow pages
        with small_parts(), without_syncs():
            sc.cache(caches[path], path, backend=backend, compression=compression).adapt(progress=False)
    return caches


def run(cases, seed):
    tally = Tally()
    for start in range(0, cases, _CASES_PER_CHILD):
        numbers = range(start, min(start + _CASES_PER_CHILD, cases))
        with tempfile.TemporaryDirectory(prefix="shufcache-stress-") as root, tally.case(numbers):
            counts = Child(_trials, _caches(Path(root)), numbers, seed).wait()
            expect(counts, "the reader was killed")
            tally.update(counts)
    return tally.counts()
