"""`cat`: records as lines."""

import os
import select
import stat
import sys
from typing import Any

import numpy as np

from shufcache._base.progress import progress_bar
from shufcache._export.jsonl import Json, json_bytes
from shufcache.cli.reading import Epoch
from shufcache.cli.running import report
from shufcache.cli.terminal import say_lines


class _Shown(Json):
    """JSON for looking at. Unlike an export, it has a form for every type."""

    def __init__(self) -> None:
        super().__init__(allow_nan=True)

    def with_text_keys(self, mapping: dict[Any, Any]) -> Any:
        named = {str(key) if isinstance(key, str) else self.text(key): member for key, member in mapping.items()}
        return named if len(named) == len(mapping) else list(mapping.items())

    def of_bytes(self, data: bytes) -> Any:
        try:
            return {"$utf8": data.decode()} if b"\0" not in data else super().of_bytes(data)
        except UnicodeDecodeError:
            return super().of_bytes(data)

    def of_other(self, value: Any) -> Any:
        return [self.of_other(row) for row in value] if isinstance(value, np.ndarray) and value.ndim else str(value)


class Lines:
    def __init__(self) -> None:
        self._json, self._warned = _Shown().text, False

    def of_json(self, run: list[Any]) -> bytes:
        return json_bytes("\n".join([*map(self._json, run), ""]))

    def of_text(self, run: list[Any]) -> bytes:
        try:
            text = "\n".join([*run, ""])
        except TypeError:  # a record whose layout was too large for the table
            return self.of_text([each if type(each) is str else self._json(each) for each in run])
        try:
            data = text.encode()
        except UnicodeEncodeError:
            self._warn("has a lone surrogate, which is printed as an escape")
            data = json_bytes(text)
        if b"\r" in data or np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) > len(run):
            self._warn("has a line break, and so can be read as more than one line")
        return data

    def _warn(self, fault: str) -> None:
        if not self._warned:
            self._warned = True
            report(f"A record {fault}. --json prints each record exactly, on one line.")


def print_records(epoch: Epoch, limit: int | None, as_json: bool) -> None:
    if sys.stdout is None:
        raise ValueError("Standard output is closed.")
    sys.set_int_max_str_digits(0)  # or a very long number would have no form
    lines, count = Lines(), len(epoch.records) if limit is None else min(limit, len(epoch.records))
    encode = lines.of_text if not as_json and epoch.reader.decoder.fields() == {"": "str"} else lines.of_json
    write = _show if sys.stdout.isatty() else _send
    # A bar would be drawn among the records on a terminal, also where a pipe leads there.
    to_file = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    with progress_bar(None if to_file else False, "cat", " records", count) as show:
        done = 0
        for run in epoch.runs(count):
            write(encode(run))
            show(done := done + len(run))


def _show(data: bytes) -> None:
    say_lines(data.decode())


def _send(data: bytes) -> None:
    """With no buffer, which after Ctrl-C would still wait to be emptied."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
        except BlockingIOError:  # a pipe that was handed over in non-blocking mode is full for now
            select.select([], [sys.stdout], [])
