"""Measure shufcache beside its peers with the page cache warm, and print the results as Markdown."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import shufcache as sc
from benchmarks import report
from benchmarks.harness import options
from benchmarks.peers import DISTRIBUTIONS, PEERS
from benchmarks.speed import rates, scaling, tables, targets
from benchmarks.workloads import SHAPES, WORKLOADS

SECTIONS = ("workloads", "shapes", "scaling")


def parse_arguments() -> argparse.Namespace:
    parser = options("speed", __doc__)
    for flag, names in {"sections": SECTIONS, "workloads": WORKLOADS | SHAPES, "peers": PEERS}.items():
        text = f"any of {', '.join(names)} (default: all)"
        parser.add_argument(f"--{flag}", nargs="+", choices=names, default=names, metavar="NAME", help=text)
    parser.add_argument("--default-malloc", action="store_true", help="let glibc trim the heap as it likes")
    parser.add_argument("--json", type=Path, help="a file for the results, with every single timing")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a folder")
    if "workloads" in args.sections and (missing := [p for p in args.peers if not PEERS[p].installed]):
        parser.error(f"{', '.join(missing)} not found: install benchmarks/requirements.txt, or use --peers")
    return args


def describe(settings: rates.Settings) -> dict[str, str]:
    with sc.cache([0]).adapt(progress=False) as data:
        kernel = "C" if data.info().native else "NumPy"
    run = {"shufcache kernel": kernel, "scale": f"{settings.scale:g}", "rounds": str(settings.rounds)}
    run["heap trimming"] = "default" if settings.default_malloc else "off while rates are measured"
    return report.machine(settings.folder, DISTRIBUTIONS) | run


def main() -> None:
    args = parse_arguments()
    settings = rates.Settings(args.dir, args.scale, args.rounds, args.default_malloc)

    def section(name: str, workloads: list[str], peers: list[str]) -> rates.Results:
        chosen = [workload for workload in workloads if name in args.sections and workload in args.workloads]
        return {workload: rates.measure(workload, peers, settings) for workload in chosen}

    setup = describe(settings)
    print(report.table("Machine and versions", ["item", "value"], setup.items()), flush=True)
    if workloads := section("workloads", [*WORKLOADS], [peer for peer in PEERS if peer in args.peers]):
        print(*tables.workloads(workloads), sep="\n", flush=True)
    if shapes := section("shapes", [*SHAPES], ["shufcache", "lmdb"]):
        print(tables.shapes(shapes), flush=True)
    if sizes := scaling.measure(settings) if "scaling" in args.sections else []:
        print(tables.scaling(sizes))
    if verdicts := targets.judge(workloads, sizes):
        print(report.targets(verdicts))
    if args.json:
        judged = [asdict(verdict) | {"met": verdict.met} for verdict in verdicts]
        run = {"setup": setup, "workloads": workloads, "shapes": shapes, "scaling": sizes, "targets": judged}
        args.json.write_text(json.dumps(run, indent=2, default=asdict) + "\n")


if __name__ == "__main__":
    main()
