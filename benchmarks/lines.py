"""Shuffle 10 million lines of text with the command line, against GNU shuf. Each time is of whole processes."""

import shutil
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import report
from benchmarks.harness import log, options, proc_bytes, sync_tree
from benchmarks.report import Findings, Verdict, rounded

LINES = 10_000_000
MEMORY_BOUND = 300e6
SHUFCACHE = [sys.executable, "-m", "shufcache"]


def write_lines(path: Path, count: int) -> None:
    """Distinct lines: a number, and 0 to 80 characters of words."""
    random = np.random.default_rng(0)
    words = bytes(random.choice(list(b"etaoinshrdlu   "), 1 << 20).tolist())
    with path.open("wb") as file:
        for first in range(0, count, 100_000):
            numbers = range(first, min(first + 100_000, count))
            starts, sizes = random.integers(len(words) - 80, size=len(numbers)), random.integers(81, size=len(numbers))
            spans = zip(numbers, starts.tolist(), (starts + sizes).tolist(), strict=True)
            file.writelines(b"%d %b\n" % (number, words[start:stop]) for number, start, stop in spans)


def run(command: list[str | Path], output: Path) -> tuple[float, int]:
    """The seconds that a command takes, and the peak of its private memory."""
    with output.open("wb") as file:
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                with suppress(OSError, ValueError):  # it is just ending
                    peak = max(peak, proc_bytes(f"{process.pid}/status", "RssAnon"))
                time.sleep(0.005)
            took = time.perf_counter() - start
            if process.returncode:
                raise RuntimeError(process.communicate()[1].decode())
    return took, peak


def fingerprint(path: Path) -> int:
    """The same for files that have the same lines, in any order."""
    with path.open("rb") as file:
        return sum(map(zlib.crc32, file))


def measure(folder: Path, scale: float, rounds: int) -> Findings:
    source, cache, output = folder / "lines.txt", folder / "cache", folder / "output"
    write_lines(source, count := max(1, round(LINES * scale)))
    sync_tree(folder)
    commands: dict[str, list[str | Path]] = {
        "shuf": ["shuf", source],
        "adapt": [*SHUFCACHE, "adapt", source, "-o", cache],
        "cat": [*SHUFCACHE, "cat", cache],
    }
    times, peaks = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        log(f"round {number + 1} of {rounds}")
        shutil.rmtree(cache, ignore_errors=True)
        for name, command in commands.items():
            output.unlink(missing_ok=True)
            took, peak = run(command, output)
            times[name].append(took)
            peaks[name].append(peak)
    if fingerprint(output) != fingerprint(source):
        raise RuntimeError("cat did not print the lines of the source")
    yield "lines, and MB", f"{count:,}, {rounded(source.stat().st_size / 1e6)}"
    for name in commands:
        yield f"{name}: seconds, and MB of private memory", f"{median(times[name]):.2f}, {max(peaks[name]) / 1e6:.0f}"
    ratios = [(adapt + cat) / shuf for shuf, adapt, cat in zip(*times.values(), strict=True)]
    yield Verdict("time of adapt, then cat", "GNU shuf", median(ratios), 4, at_most=True)
    yield Verdict("their private memory", "300 MB", max(peaks["adapt"] + peaks["cat"]) / MEMORY_BOUND, 1, at_most=True)


def main() -> None:
    args = options("lines", __doc__).parse_args()
    with TemporaryDirectory(dir=args.dir) as folder:
        findings = list(measure(Path(folder), args.scale, args.rounds))
    version = subprocess.run(["shuf", "--version"], capture_output=True, text=True, check=True).stdout
    setup = report.machine(args.dir, ["shufcache", "numpy"]) | {"shuf": version.splitlines()[0]}
    report.findings("Shuffling lines", setup, findings)


if __name__ == "__main__":
    main()
