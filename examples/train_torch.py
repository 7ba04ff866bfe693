"""Train a small convolutional network on handwritten digits, on one process or several, with checkpoints.

    python examples/train_torch.py run
    torchrun --nproc-per-node 2 examples/train_torch.py run

Stop it at any time and start it again, with any number of processes: it goes on from the last checkpoint.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shufcache as sc
from shufcache.torch import DataLoader

STEPS_BETWEEN_CHECKPOINTS = 20


def digits():
    from sklearn.datasets import load_digits  # only the run that builds the cache pays for this

    for pixels, label in zip(*load_digits(return_X_y=True), strict=True):
        yield {"image": (pixels / 16).astype(np.float32).reshape(1, 8, 8), "label": int(label)}


def with_noise(record, rng):
    return record | {"image": record["image"] + 0.05 * rng.standard_normal((1, 8, 8), np.float32)}


@torch.no_grad()
def score(model, loader):
    """The right guesses and all guesses, over all ranks."""
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        right = model(batch["image"]).argmax(1) == batch["label"]
        counts += torch.tensor([right.sum(), len(right)])
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts.tolist()


def main(folder, epochs):
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    leads = not dist.is_initialized() or dist.get_rank() == 0

    data = sc.cache(digits, folder / "cache", seed=0).adapt()  # one rank builds it, and the others wait
    train, test = data.split([0.75, 0.25])
    loader = DataLoader(train.map(with_noise, seed=0), batch_size=16, num_workers=1, persistent_workers=True)
    test_loader = DataLoader(test, batch_size=256, remainder="keep")  # no record is counted twice

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    parts, checkpoint, first = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        first = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    def save(epoch):
        if leads:  # rank 0's state serves all ranks
            draft = checkpoint.with_suffix(".tmp")
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch}, draft)
            draft.replace(checkpoint)

    network = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for epoch in range(first, epochs):
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(batch["image"]), batch["label"]).backward()
            optimizer.step()
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                save(epoch)
        save(epoch + 1)
        right, count = score(model, test_loader)
        if leads:
            print(f"epoch {epoch}: {right / count:.1%} of {count} held-out digits")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a digit classifier from a cache.")
    parser.add_argument("folder", type=Path, help="for the cache and the checkpoint")
    parser.add_argument("--epochs", type=int, default=6)
    main(**vars(parser.parse_args()))
