"""Sources that tell what was asked of them."""

import pytest

import shufcache as sc


class SourceError(Exception):
    pass


class Maker:
    """A function for `map` that notes its calls, and raises at one record."""

    def __init__(self, fail_at=None, error=SourceError):
        self.asked, self._fail_at, self._error = [], fail_at, error

    def __call__(self, number):
        if number == self._fail_at:
            raise self._error
        self.asked.append(number)
        return record(number)


def record(number):
    """Sizes and layouts change along the way, so a continued build has to carry on its index and its layouts."""
    return {"n": number, "text": "x" * (number // 20)} | ({"extra": 0.5} if number % 45 == 44 else {})


RECORDS = [record(number) for number in range(100)]


def mapped(maker, length=100):
    return sc.from_sequence(range(length)).map(maker)


def interrupt(path, at=60, **options):
    """Leaves a build of `mapped` that stopped after `at` records."""
    with pytest.raises(SourceError):
        sc.cache(mapped(Maker(at)), path, **options).adapt()


def stored(path):
    return list(sc.load(path, return_shuffled=False))


def leftovers(path):
    """The files that the folder's manifest does not name."""
    manifest = (path / "manifest.json").read_text()
    names = {file.name for file in path.iterdir() if file.stem.removeprefix("part-") not in manifest}
    return names - {"manifest.json", "shufcache.lock"} | set(path.glob("shufcache.[bcd]*"))
