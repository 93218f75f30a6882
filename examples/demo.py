"""Generate pictures, build a cache, and train a tiny captioner from it. Nothing is downloaded."""

import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from gpucache import GpuCachedLoader, build_cache
from gpucache.bench.photos import generated, write_dataset


class TinyCaptioner(nn.Module):
    """Takes what VisualGLM takes: the picture's features replace the 32 tokens after `pre_image`."""

    def __init__(self, vocabulary=263, width=32):
        super().__init__()
        self.eyes = nn.Conv2d(3, width, kernel_size=(56, 28), stride=(56, 28))
        self.words = nn.Embedding(vocabulary, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, image, input_ids, labels, pre_image):
        words, seen = self.words(input_ids), self.eyes(image).flatten(2).mT
        inputs = torch.cat([words[:, :pre_image], seen, words[:, pre_image + 32 :]], dim=1)
        logits = self.head(self.memory(inputs)[0])
        return nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


with tempfile.TemporaryDirectory() as folder:
    data = write_dataset(Path(folder), generated(), 960)
    cache = build_cache(data, out=Path(folder, "cache"), model="bytes")

    with GpuCachedLoader(cache, batch_size=32, max_target_length=16) as loader:
        model = TinyCaptioner().to(loader.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        print(f"\nTraining on {loader.device} with the {loader.backend} backend")
        for step, batch in enumerate(loader, 1):
            loss = model(**batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1 or step % 10 == 0:
                print(f"  step {step:2}  loss {loss.item():.2f}")

        began = time.perf_counter()
        images = sum(len(batch["image"]) for batch in loader)
        print(f"The loader alone: {images / (time.perf_counter() - began):,.0f} images/s")
