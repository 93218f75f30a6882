"""The real Lightning. The test with two ranks starts this same file under torchrun."""

import os
import sys
from pathlib import Path

import pytest
import torch

from gpucache import GpuCachedLoader
from tests.support import models
from tests.support.data import build, chat_rows, torchrun

lightning = pytest.importorskip("lightning")

SAMPLES = 13
STEPS_IN_EPOCH = 4


class Tuner(lightning.LightningModule):
    def __init__(self, cache, batch_size):
        super().__init__()
        self.model = models.model("smolvlm").train()
        self.cache, self.batch_size, self.seen = cache, batch_size, []

    def train_dataloader(self):
        return GpuCachedLoader(self.cache, batch_size=self.batch_size, device=self.device)

    def on_train_batch_start(self, batch, number):
        self.loss_weight = batch.loss_weight
        self.seen += batch.sample_ids

    def training_step(self, batch):
        return self.model(**batch).loss * self.loss_weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(folder, run, checkpoint=None, **options):
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / run, "{step}", save_top_k=-1, every_n_train_steps=2
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_find_unused_parameters_true" if ranks > 1 else "auto",
        max_epochs=3,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    tuner = Tuner(folder / "cache", batch_size=4 // ranks)
    trainer.fit(tuner, ckpt_path=checkpoint)
    return tuner


def fit_and_resume(folder, name):
    """From the middle of an epoch, and from the last step of one."""
    whole = fit(folder, name)
    for step in (STEPS_IN_EPOCH + 2, STEPS_IN_EPOCH):
        resumed = fit(folder, f"{name}-{step}", checkpoint=folder / name / f"step={step}.ckpt")
        assert resumed.seen == whole.seen[-len(resumed.seen) :]
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    if whole.global_rank == 0:
        torch.save(whole.state_dict(), folder / f"{name}.pt")
    return whole


@pytest.fixture
def folder(tmp_path):
    build(tmp_path, chat_rows(tmp_path, SAMPLES), model=models.processor("smolvlm"))
    return tmp_path


def test_each_epoch_has_every_sample_in_a_new_order_and_a_resumed_run_ends_alike(folder):
    seen = fit_and_resume(folder, "one").seen
    epochs = [tuple(seen[start : start + SAMPLES]) for start in range(0, len(seen), SAMPLES)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * 3
    assert len(set(epochs)) == 3


def test_epochs_that_are_cut_short_differ_too(folder):
    seen = fit(folder, "short", limit_train_batches=1).seen
    assert len({tuple(seen[start : start + 4]) for start in (0, 4, 8)}) == 3


@pytest.mark.slow
def test_two_ranks_train_as_one_and_resume_exactly(folder):
    one = fit(folder, "one").state_dict()
    torchrun("-m", __name__, folder, "two")
    torch.testing.assert_close(torch.load(folder / "two.pt"), one, rtol=0, atol=1e-4)


if __name__ == "__main__":
    fit_and_resume(Path(sys.argv[1]), sys.argv[2])
