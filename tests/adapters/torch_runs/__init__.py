"""Training scripts for torchrun, and what they share. Each takes a folder, and writes there what its ranks saw."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import shufcache as sc
from tests.processes import ROOT

COUNT, SEED = 61, 3
PATIENCE = 600  # seconds; only a failing test waits this long
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
}


def torchrun(processes, *arguments):
    """Runs a script on this machine's loopback, and returns how torchrun ended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", f"--master-port={port}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | OFFLINE, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.terminate()  # not kill(): torchrun has its ranks to end
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def order(epoch):
    return list(sc.from_sequence(range(COUNT)).shuffle(seed=SEED).epoch(epoch))


def adapted(folder):
    """The cache, which every rank asks for. Each reading of the source leaves a line."""

    def source():
        with Path(folder, "readings").open("a") as file:
            print(os.getpid(), file=file)
        return ({"x": np.array([y / COUNT, 1], np.float32), "y": y} for y in range(COUNT))

    return sc.cache(source, Path(folder, "cache"), seed=SEED).adapt()


def report(folder, found):
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
