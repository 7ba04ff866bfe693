"""Record a release: `PYTHONPATH=CHECKOUT python -P tests/released/record.py COMMIT`, with every framework installed.

`shufcache` is then the one in that checkout. A call that the release refuses is left out, since it promises nothing.
"""

import inspect
import json
import logging
import random
import signal
import sys
import tempfile
import warnings
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path

import shufcache as sc

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.released import inputs, observing  # noqa: E402

CACHE, STREAM = "sc.load('small', seed=1)", "sc.from_iterable(range(23)).shuffle(5, seed=1)"
SOURCES = [
    CACHE,
    STREAM,
    "sc.from_sequence(range(23))",
    "sc.from_sequence(range(23)).shuffle(seed=2)",
    "sc.from_iterable(range(23))",
    "sc.from_iterable(lambda: range(23))",
    "sc.from_iterable(sc.load('small'))",
    "sc.load('small', return_shuffled=False)",
    "sc.load('small', reshuffle_each_iteration=False)",
    "sc.load('large', seed=2**70)",
    "sc.list_files('text/**/*.txt')",
    "sc.sources.text_lines('text/*.txt')",
]
FILE_SOURCES = [
    "sc.list_files(['text/b.txt', 'odd [name]/d.txt'])",
    "sc.sources.text_lines('text')",
    "sc.sources.text_lines('text/?.txt', 'cp1252')",
    "sc.sources.text_lines('many/{000..007}.txt')",
    "sc.sources.jsonl('rows/part-[01].jsonl', encoding='UTF8')",
    "sc.sources.tfrecord('examples')",
    "sc.sources.tfrecord('examples/*.tfrecord', parse=False)",
    "sc.sources.tar('samples.tar')",
    "sc.sources.parquet(parquet_file())",
    "sc.sources.files('text')",
    "sc.sources.image_folder('pets')",
    "sc.sources.jsonl('rows').concatenate(sc.sources.text_lines('text'))",
]
OPERATIONS = [
    ".shuffle(seed=3)",
    ".shuffle(4, seed=3, reshuffle_each_iteration=False)",
    ".shuffle(6)",
    ".unshuffled()",
    ".epoch(4)",
    ".take(9)",
    ".skip(4)",
    ".shard(1, 0)",
    ".shard(3, 2)",
    ".shard(4, 3, remainder='pad')",
    ".shard(2, 0, remainder='drop')",
    ".repeat(2)",
    ".repeat()",
    ".repeat().take(30)",
    ".batch(4)",
    ".batch(3, drop_remainder=True)",
    ".batch(2, collate=number)",
    ".batch(5).unbatch()",
    ".map(ragged).padded_batch(3)",
    ".map(ragged).padded_batch(4, padding_values=-1, padded_shapes=[4], drop_remainder=True)",
    ".map(number)",
    ".map(number, workers=2)",
    ".map(draw, seed=4)",
    ".map(picky, on_error='skip')",
    ".filter(mostly)",
    ".flat_map(several)",
    ".flat_map(lambda x: sc.from_sequence(several(x)).shuffle())",
    ".interleave(several, 3)",
    ".interleave(several, 2, 2, workers=2)",
    ".window(3).map(number)",
    ".window(3, 2, 2, True).flat_map(list)",
    ".prefetch(3)",
    ".concatenate(sc.load('other'))",
    ".concatenate(sc.from_iterable(range(3)))",
    ".concatenate(sc.from_sequence(range(2))).concatenate(sc.load('other', return_shuffled=False))",
    ".zip(sc.load('other', seed=1))",
    ".zip(sc.from_sequence(range(9)), sc.from_iterable(range(30)))",
    ".apply(lambda data: data.zip(data.map(number)))",
    ".split([0.7, 0.3], seed=5)[0]",
    ".split([0.25, 0.25, 0.5])[2]",
    ".select([3, 0, 2, 2])",
    ".where(mostly)",
    ".apply(weighted)",
    ".apply(partial(weighted, count=7, seed=6))",
    ".map(ragged).bucket_batch(len, 3)",
    ".map(ragged).bucket_batch(len, max_tokens=6, seed=7)",
]
CHAINS = 600
CALLS = [
    *(
        f"sc.cache({arguments}).adapt()"
        for arguments in [
            "[1, 2], 'out'",
            "np.eye(2), 'out', key='v1'",
            "iter([1]), 'out', key={'b': [1, 2.5, None], 'a': 'é'}",
            "(n * 2 for n in range(3)), 'out'",
            "lambda scale=2: [n * scale for n in range(3)], 'out'",
            "partial(lambda n, text: [text] * n, 2, text='a'), 'out'",
            "sc.from_sequence(range(3)).map(lambda n: n + 1).filter(lambda n: n > 1).map(abs), 'out'",
            "sc.from_sequence(range(3)).map(abs, workers=1, processes=True), 'out'",
            "sc.from_sequence([{'a': [1]}]).padded_batch(1, padding_values={'a': np.int8(1)}), 'out'",
            "sc.from_sequence([[1.0]]).padded_batch(1, padding_values=0.5, padded_shapes=(None,)), 'out'",
            "sc.from_sequence(range(3)).shuffle(seed=2**1100), 'out'",
            "sc.sources.text_lines(io.BytesIO(b'line')), 'out'",
            "sc.sources.text_lines('many'), 'out'",
            "sc.sources.files('text/a.txt'), 'out', depends_on='rows'",
            "[1], 'out', depends_on='text'",
            "[1], 'out', depends_on=Path('text/a.txt')",
            "[1], 'out', depends_on='text/*.txt'",
            "[1], 'out', depends_on='text/**/*.txt'",
            "[1], 'out', depends_on='pets/**'",
            "[1], 'out', depends_on='pets/*'",
            "[1], 'out', depends_on='*/part-[0-9].json?'",
            "[1], 'out', depends_on='text/.*'",
            "[1], 'out', depends_on='odd [name]/*.txt'",
            "[1], 'out', depends_on=['text/b.txt', 'rows', 'text/a.txt']",
        ]
    ),
    "sc.merge(['small', 'other'], 'out')",
    "sc.load('small').copy_to('out')",
    "command('adapt text -o out')",
    "command('adapt rows/part-0.jsonl rows/part-1.jsonl --encoding cp1252 -o out')",
    "command('adapt examples --raw -o out')",
    "command('adapt pets -o out')",
    "sc.cache(tf.data.Dataset.range(8).shard(2, 1), 'out').adapt()",
    "tf.data.Dataset.range(6).apply(tf_cache('out'))",
    "tf.data.Dataset.range(9).shard(3, 0).batch(2).shard(2, 1).apply(tf_cache('out', key=1))",
    "tf.data.Dataset.from_tensor_slices({'x': np.eye(2, dtype='f4'), 'y': (['a', 'b'], [1, 2])})"
    ".filter(lambda _: True).apply(tf_cache('out'))",
    "tf.data.Dataset.from_tensors((tf.ragged.constant([[1], []]), tf.sparse.eye(2))).apply(tf_cache('out'))",
]
LOADERS = [
    *(f"DataLoader({CACHE}{operation}, None, shuffle=True)" for operation in OPERATIONS),
    *(
        f"DataLoader({source}, 3{options})"
        for source in SOURCES[:5]
        for options in ("", ", False", ", True", ", remainder='keep'", ", remainder='drop', drop_last=True")
    ),
]
COMMANDS = ["", "adapt", "cat", "copy", "export", "info", "verify"]


def public_names():
    for module in ("shufcache", *(f"shufcache.{name}" for name in ("sources", "torch", "tensorflow", "keras", "ray"))):
        for name in import_module(module).__all__:
            yield f"{module}:{name}"
            if inspect.isclass(value := getattr(import_module(module), name)):
                own = [*vars(value), *(["__init__"] if name == "DataLoader" else [])]
                # Stream has stand-ins for the methods of a Dataset, which only raise.
                for member in own:
                    is_public = not member.startswith("_") or (name, member) == ("DataLoader", "__init__")
                    if is_public and getattr(getattr(value, member), "__name__", member) == member:
                        yield f"{module}:{name}.{member}"


def aspects(expression):
    """A filter over an endless repeat may never give an element, so there is a time limit."""
    seen = {}
    for observe in observing.OF_A_PIPELINE:
        signal.alarm(2)
        with suppress(ValueError, TypeError, IndexError):
            seen[observe.__name__] = observe(expression)
        signal.alarm(0)
    return seen if "order" in seen else {}


def chains():
    rng, found = random.Random(0), {}
    while len(found) < CHAINS:
        expression = rng.choice(SOURCES + [CACHE] * 6) + "".join(rng.choices(OPERATIONS, k=rng.randint(2, 4)))
        with suppress(KeyboardInterrupt):
            if seen := aspects(expression):
                found[expression] = {name: observing.digest(value) for name, value in seen.items()}
    return found


def unless_refused(observe, expressions):
    found = {}
    for expression in expressions:
        with suppress(ValueError, TypeError):
            found[expression] = observe(expression)
    return found


def main(commit):
    print("Recording", Path(sc.__file__).parent)
    (folder := ROOT / "tests" / "fixtures" / "released" / commit).mkdir()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as work, chdir(work):
        inputs.write_files()
        single = SOURCES + FILE_SOURCES + [source + operation for source in (CACHE, STREAM) for operation in OPERATIONS]
        recorded = {
            "operations": {expression: seen for expression in single if (seen := aspects(expression))},
            "chains": chains(),
            "origins": {call: observing.origin(call) for call in CALLS},
            "loaders": unless_refused(observing.loader, LOADERS),
            "names": {name: observing.parameters(name) for name in public_names()},
            "flags": {command: observing.flags(command) for command in COMMANDS},
        }
    for name, cases in recorded.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in cases.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
