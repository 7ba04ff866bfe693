"""Fit, resume, validate and predict with Lightning's Trainer, and loop with its Fabric."""

import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

from shufcache.torch import DataLoader
from tests.adapters.torch_runs import COUNT, adapted, report


class Model(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.line, self.make_loader = torch.nn.Linear(2, 1), make_loader
        self.seen, self.validated = {}, []

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(batch["y"].tolist())
        return (self.line(batch["x"])[:, 0] - batch["y"] / COUNT).square().mean()

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch["y"].tolist()

    def predict_step(self, batch):
        return batch["y"].tolist()

    def predict_dataloader(self):
        return self.make_loader()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Streaming(Model):
    def train_dataloader(self):
        loader = self.make_loader()
        # Without a length, Lightning takes a batch before it names the epoch. Here current_epoch may be one behind.
        loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return loader


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.found = batch_indices[0]


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"callbacks": list(callbacks), "enable_checkpointing": saves, "max_epochs": 3} | options
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet, **options)


def main(folder):
    data, found = adapted(folder), {}

    def fit(loader, *callbacks, checkpoint=None, validate=True, **options):
        model = Model()
        validation = DataLoader(data, 4, shuffle=False, remainder="keep") if validate else None
        trainer(*callbacks, **options).fit(
            model, loader, validation, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt"
        )
        return {"seen": model.seen, "validated": model.validated}

    def saver(name, **options):
        return ModelCheckpoint(folder, name, save_top_k=-1, auto_insert_metric_name=False, **options)

    savers = saver("step-{step}", every_n_train_steps=1), saver("epoch-{epoch}")
    found["whole"] = fit(DataLoader(data, 4, num_workers=1, persistent_workers=True), *savers)
    for name in ("step-11", "step-16", "epoch-1"):
        found[name] = fit(DataLoader(data, 4, num_workers=1), checkpoint=name)
    for name in ("step-11", "step-16"):
        found[f"by-steps-{name}"] = fit(DataLoader(data, 4), checkpoint=name, max_steps=24, max_epochs=-1)
    with warnings.catch_warnings(record=True) as caught:
        found["larger"] = fit(DataLoader(data, 6), checkpoint="step-11")
    found["larger"]["warnings"] = [str(each.message) for each in caught]

    bare = saver("bare-step-{step}", every_n_train_steps=1), saver("bare-epoch-{epoch}")
    fit(DataLoader(data, 4), *bare, validate=False)
    for name in ("step-11", "step-16", "epoch-1"):
        found[f"bare-{name}"] = fit(DataLoader(data, 4), checkpoint=f"bare-{name}", validate=False)

    for name, savers, checkpoint in [
        ("stream", [saver("stream-{epoch}")], None),
        ("stream-1", [], folder / "stream-1.ckpt"),
    ]:
        model = Streaming(lambda: DataLoader(data.filter(bool), 4))
        trainer(*savers).fit(model, ckpt_path=checkpoint)
        found[name] = {"seen": model.seen}

    fit(DataLoader(data.filter(bool), 4), saver("unsized-{step}", every_n_train_steps=11), validate=False)
    found["unsized-11"] = fit(DataLoader(data.filter(bool), 4), checkpoint="unsized-11", validate=False)

    plain = data.unshuffled()
    makers = {
        "dataset": lambda: DataLoader(plain, 4, remainder="keep", num_workers=1),
        "batches": lambda: DataLoader(plain.batch(4), None, remainder="keep"),
        "stream": lambda: DataLoader(plain.filter(bool), 4, remainder="keep"),
    }
    for name, make in makers.items():
        indices = Indices("epoch")
        by_hook, by_argument = trainer(indices).predict(Model(make)), trainer().predict(Model(), make())
        found[f"predict-{name}"] = {"by_hook": by_hook, "by_argument": by_argument, "indices": indices.found}

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    first, second = DataLoader(data, 4), DataLoader(data, 4)
    wrapped = fabric.setup_dataloaders(first)
    list(wrapped)
    next(iter(wrapped))
    second.load_state_dict(first.state_dict())
    wrapped = fabric.setup_dataloaders(second)
    found["fabric"] = [[y for batch in wrapped for y in batch["y"].tolist()] for _ in range(2)]
    report(folder, found)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
