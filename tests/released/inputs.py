"""The files and functions that the recorded expressions use. Add to them, but change none."""

import io
import os
import shlex
import subprocess
import sys
import tarfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import shufcache as sc
from tests.support import require

CACHES = {"small": range(23), "other": range(100, 123), "large": range(1100)}
_TIME = 1_700_000_000_123_456_700  # in steps of 100 ns, which every file system keeps
_FILES = {
    "text/a.txt": b"one\ntwo\n\nfour\n",
    "text/b.txt": b"five\r\nsix\r\nseven\r\neight",
    "text/deep/c.txt": b"nine\n",
    "text/.hidden.txt": b"hidden\n",
    "odd [name]/d.txt": b"ten\n",
    "rows/part-0.jsonl": b'{"y": 1}\n{"y": 2}\n{"y": 3}\n',
    "rows/part-1.jsonl": b'{"y": 4}\n{"y": 5}\n{"y": 6}\n{"y": 7}\n',
    "pets/cat/1.png": b"c1",
    "pets/cat/young/2.JPG": b"c2",
    "pets/dog/1.png": b"d1",
    **{f"many/{number:03}.txt": b"%d\n" % number for number in range(105)},
}


def write_files():
    """Fills the current folder."""
    for name, content in _FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    with tarfile.open("samples.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(7):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % number))
    sc.export([{"y": number} for number in range(7)], "examples", shards=2)
    for path in Path().rglob("*"):
        os.utime(path, ns=(_TIME, _TIME))
    for name, numbers in CACHES.items():
        sc.cache(numbers, name).adapt().close()


def parquet_file():
    """Other versions of pyarrow write other sizes, so this one is kept."""
    require("pyarrow")
    Path("rows.parquet").write_bytes((Path(__file__).parents[1] / "fixtures/released/rows.parquet").read_bytes())
    os.utime("rows.parquet", ns=(_TIME, _TIME))
    return "rows.parquet"


def plain(element):
    """An element as a JSON value."""
    if hasattr(element, "tolist"):
        return element.tolist()
    if isinstance(element, dict):
        return {key: plain(value) for key, value in element.items()}
    if isinstance(element, list | tuple | sc.Dataset):
        return [plain(item) for item in element]
    return element.decode("latin-1") if isinstance(element, bytes) else element


def number(element):
    return zlib.crc32(repr(plain(element)).encode()) % 1000


def draw(element, rng):
    return int(rng.bit_generator.random_raw() >> 44)


def mostly(element):
    return number(element) % 4 > 0


def picky(element):
    return 1000 // (number(element) % 4) + number(element)


def several(element):
    return [number(element) + n for n in range(number(element) % 4)]


def ragged(element):
    return np.full(1 + number(element) % 3, number(element))


def weighted(data, count=None, seed=0):
    return data.sample([1 + n % 3 for n in range(len(data))], count, seed=seed)


def command(line):
    subprocess.run([sys.executable, "-m", "shufcache", *shlex.split(line)], check=True, capture_output=True)


def evaluate(expression):
    functions = command, draw, mostly, number, parquet_file, picky, ragged, several, weighted, partial, Path
    names = {"sc": sc, "np": np, "io": io} | {function.__name__: function for function in functions}
    if "tf." in expression:
        names |= {"tf": require("tensorflow"), "tf_cache": require("shufcache.tensorflow").cache}
    if "DataLoader(" in expression:
        names["DataLoader"] = require("shufcache.torch").DataLoader
    return eval(expression, names)
