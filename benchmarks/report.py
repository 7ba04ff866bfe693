"""Markdown tables, and a description of the machine that filled them."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.harness import proc_bytes, proc_field


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A titled Markdown table, padded so that it also reads well in a terminal."""
    cells = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    return "\n".join([f"## {title}", "", *lines, ""])


@dataclass(frozen=True)
class Verdict:
    what: str
    against: str
    ratio: float
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.ratio <= self.bound if self.at_most else self.ratio >= self.bound


Findings = Iterator[tuple[str, str] | Verdict]


def targets(verdicts: Sequence[Verdict]) -> str:
    rows = [
        [
            verdict.what,
            verdict.against,
            f"{'at most' if verdict.at_most else 'at least'} {verdict.bound:g}x",
            f"{verdict.ratio:.3f}x" if verdict.ratio < 2 else f"{verdict.ratio:.1f}x",
            "met" if verdict.met else "missed",
        ]
        for verdict in verdicts
    ]
    return table("Targets", ["measure", "against", "target", "measured", "result"], rows)


def findings(title: str, setup: dict[str, str], found: Sequence[tuple[str, str] | Verdict]) -> None:
    """Print a run whose results are single figures and verdicts."""
    print(table("Machine and versions", ["item", "value"], setup.items()))
    print(table(title, ["measure", "result"], [row for row in found if isinstance(row, tuple)]))
    print(targets([row for row in found if isinstance(row, Verdict)]))


def rounded(value: float) -> str:
    """Three significant digits, which is more than a timing can vouch for."""
    return f"{float(f'{value:.3g}'):,.10g}"


def machine(folder: Path, distributions: Iterable[str]) -> dict[str, str]:
    """The hardware, the file system under `folder` and the versions of those distributions installed."""
    versions = {name: found.version for name in distributions for found in metadata.distributions(name=name)}
    return {
        "CPU": f"{proc_field('cpuinfo', 'model name')} ({platform.machine()})",
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{proc_bytes('meminfo', 'MemTotal') / 2**30:.0f} GiB",
        "file system": _file_system(folder),
        "system": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        **versions,
    }


def _file_system(folder: Path) -> str:
    mounts = {Path(line.split()[1]): line.split()[2] for line in Path("/proc/mounts").read_text().splitlines()}
    folder = folder.resolve()
    return next((mounts[path] for path in [folder, *folder.parents] if path in mounts), "unknown")
