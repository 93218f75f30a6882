"""Two real gloo processes. The tests start this same file under torchrun."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gpucache import CachedDataset, Collator, GpuCachedLoader
from tests.support.data import build, chat_rows, torchrun

pytestmark = pytest.mark.slow


def ordinary_loader(cache):
    dataset = CachedDataset(cache)
    sampler = torch.utils.data.DistributedSampler(dataset, shuffle=False)

    def pad(items):
        return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(item["input_ids"]) for item in items], True)

    batch = next(iter(torch.utils.data.DataLoader(dataset, 16, sampler=sampler, collate_fn=pad)))
    print(f"shape {list(batch.shape)}", flush=True)  # one write, or the ranks' words interleave
    dist.barrier()
    dist.all_gather([torch.empty_like(batch) for _ in range(2)], batch)


def our_loader(cache):
    for shuffle in (False, True):
        for batch in GpuCachedLoader(cache, batch_size=16, shuffle=shuffle, device="cpu"):
            for tensor in batch.values():
                dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)
            print(f"shape {list(batch['input_ids'].shape)}", flush=True)


def test_an_ordinary_loader_cannot_gather_and_ours_can(tmp_path):
    lengths = [173, 166, *range(20, 53)]
    cache = build(tmp_path, [{"prompt": "x" * length, "response": "y" * (length // 3)} for length in lengths])
    ordinary = torchrun("-m", __name__, "ordinary_loader", cache, check=False)
    assert ordinary.returncode != 0
    assert "shape [16, 174]" in ordinary.stdout
    assert "shape [16, 167]" in ordinary.stdout
    assert torchrun("-m", __name__, "our_loader", cache).stdout.count("shape [16, 176]") >= 2


def train_under_ddp(cache):
    """In every step, the weighted gradient over the ranks is one process's gradient for the same samples."""
    from gpucache import Decoder
    from tests.support import models

    dataset, alone = CachedDataset(cache), models.model("qwen2")
    model, collate, decode = (
        torch.nn.parallel.DistributedDataParallel(models.model("qwen2")),
        Collator(dataset),
        Decoder(dataset, device="cpu"),
    )
    for options in ({"batch_size": 1}, {"batch_size": 4}, {"batch_size": 1, "pack": True, "max_length": 300}):
        for batch in GpuCachedLoader(cache, device="cpu", **options):
            model.zero_grad()
            alone.zero_grad()
            (model(**batch).loss * batch.loss_weight).backward()
            samples = [None, None]
            dist.all_gather_object(samples, batch.sample_ids)
            alone(**decode(collate([dataset[number] for number in samples[0] + samples[1]]))).loss.backward()
            for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, expected.grad, atol=1e-4, rtol=1e-3)
    print("trained")


def test_mixed_text_and_images_train_under_ddp_with_the_exact_mean_loss(tmp_path):
    from tests.support import models

    cache = build(tmp_path, chat_rows(tmp_path, 11), model=models.processor("qwen2"))
    assert torchrun("-m", __name__, "train_under_ddp", cache).stdout.count("trained") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
