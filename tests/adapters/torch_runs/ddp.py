"""Train for three epochs with DistributedDataParallel. A run without a checkpoint is killed in the second."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from shufcache.torch import DataLoader
from tests.adapters.torch_runs import COUNT, adapted, report


def main(folder, batch_size, workers):
    data = adapted(folder)
    loader = DataLoader(data, batch_size, num_workers=workers, persistent_workers=workers > 0, remainder="keep")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
    checkpoint, first, seen = folder / "checkpoint.pt", 0, {}
    if resumed := checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        first = saved["epoch"]

    for epoch in range(first, 3):
        seen[epoch] = []
        with model.join():  # with remainder="keep", a rank may have one step fewer
            for step, batch in enumerate(loader, 1):
                optimizer.zero_grad()
                (model(batch["x"])[:, 0] - batch["y"] / COUNT).square().mean().backward()
                optimizer.step()
                seen[epoch] += batch["y"].tolist()
                if not resumed and (epoch, step) == (1, 3):
                    if dist.get_rank() == 0:
                        torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "epoch": 1}, checkpoint)
                    report(folder, {"seen": seen})
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
    report(folder, {"seen": seen, "weights": model.module.weight.tolist()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
