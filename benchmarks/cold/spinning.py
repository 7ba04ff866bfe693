"""A simulated spinning disk: real reads, each of which first waits for as long as one head would take."""

import threading
import time
from argparse import Namespace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.cold import epochs
from benchmarks.harness import seconds
from benchmarks.report import Findings, Verdict, rounded
from shufcache._storage.local import LocalStore

SEEK_SECONDS, BYTES_A_SECOND = 0.008, 150e6


class Disk:
    """Serves waiting requests as a lift does. Any that does not begin where the last one ended costs a whole seek."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[tuple[str, int]] = []
        self._head, self._busy = ("", 0), False

    def serve(self, file: str, offset: int, size: int) -> None:
        place = file, offset
        with self._changed:
            self._waiting.append(place)
            self._changed.wait_for(lambda: not self._busy and place == self._next())
            self._waiting.remove(place)
            self._busy = True
        time.sleep(SEEK_SECONDS * (place != self._head) + size / BYTES_A_SECOND)
        with self._changed:
            self._head, self._busy = (file, offset + size), False
            self._changed.notify_all()

    def _next(self) -> tuple[str, int]:
        return min(self._waiting, key=lambda place: (place < self._head, place))


def measure(folder: Path, args: Namespace) -> Findings:
    info, disk, read = epochs.build("image", args.scale, folder).info(), Disk(), LocalStore.read

    def slowly(store: LocalStore, reads: Any, *rest: Any) -> None:
        for offset, size, _ in reads.requests.tolist():
            disk.serve(reads.file, offset, size)
        read(store, reads, *rest)

    size, numbers = info.nbytes // info.count, np.random.default_rng(0).permutation(info.count)[:200].tolist()
    naive = len(numbers) / seconds(lambda: [disk.serve("", number * size, size) for number in numbers])
    with mock.patch.multiple(LocalStore, read=slowly, is_warm=lambda *_: False):
        epoch = epochs.run(folder, max(info.nbytes // 8, 10**6))
    yield "spinning disk: records a second, and with one seek each", f"{rounded(epoch.rate)}, {rounded(naive)}"
    yield f"spinning disk: {epochs.MODEL}", epoch.beside_model()
    yield Verdict("spinning disk, image, budget 1/8", "one seek a record", epoch.rate / naive, 30)
