"""A real S3 server on loopback, behind a proxy that delays each request. All of them share this machine's cores."""

import os
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cold import epochs
from benchmarks.harness import Child, seconds
from benchmarks.report import Findings, Verdict, rounded
from tests import servers

DELAY_SECONDS, THREADS = 0.02, 16
URL = f"s3://{servers.BUCKET}/image"


def _naive_rate(options: dict[str, Any], name: str, size: int, count: int) -> float:
    import s3fs

    client = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": THREADS})
    starts = (np.random.default_rng(0).permutation(count)[:3000] * size).tolist()

    def read(start: int) -> bytes:
        return client.cat_file(f"{URL}/{name}", start=start, end=start + size)

    read(0)
    with ThreadPoolExecutor(THREADS) as pool:
        return len(starts) / seconds(lambda: list(pool.map(read, starts)))


def measure(folder: Path, args: Namespace) -> Findings:
    os.environ.update(servers.ENVIRONMENT)
    (folder / "server").mkdir()
    data = epochs.build("image", args.scale, folder / "cache")
    info, [file] = data.info(), (folder / "cache").glob("*.flat")
    budget = max(info.nbytes // 4, 10**6)
    with servers.seaweedfs(folder / "server") as port, servers.Proxy(port) as proxy:
        data.copy_to(URL, storage_options=servers.s3_options(port))
        os.sync()
        proxy.delay, options = DELAY_SECONDS, servers.s3_options(proxy.port)
        with Child() as child:
            naive = child.run(_naive_rate, options, file.name, file.stat().st_size // info.count, info.count)
        runs, peaks = [], []
        for shards in [*[1] * args.rounds, 16]:
            with Child() as child, child.private_memory(0.01) as samples:
                runs.append(child.run(epochs.run, URL, budget, options, np.inf, shards))
            peaks.append(max(samples))
    shard = runs.pop()
    epoch, first = sorted(runs, key=lambda run: run.rate)[len(runs) // 2], np.median([r.first_batch for r in runs])
    yield "S3: records a second, and with one request each", f"{rounded(epoch.rate)}, {rounded(naive)}"
    yield "S3: seconds to the first batch, with the client's import", f"{first:.2f}"
    yield f"S3: {epochs.MODEL}", epoch.beside_model()
    yield f"S3, one of 16 shards: {epochs.MODEL}", shard.beside_model()
    yield "S3: MB of private memory at the peak, and the budget", f"{max(peaks) / 1e6:.0f}, {budget / 1e6:.0f}"
    what = "S3, image, budget 1/4"
    yield Verdict(what, f"one request a record on {THREADS} threads", epoch.rate / naive, 10)
    yield Verdict(what, "the same, if requests took only their delay", epoch.rate * DELAY_SECONDS / THREADS, 10)
    yield Verdict("S3, first batch", "2 s", first / 2, 1, at_most=True)
    yield Verdict("S3, private memory", "budget + 100 MB", max(peaks) / (budget + 100e6), 1, at_most=True)
