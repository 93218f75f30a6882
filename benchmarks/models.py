"""Qwen2-VL and SmolVLM batches against the stock processor in a DataLoader, with pixel errors and sizes."""

import argparse
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from benchmarks.data import PhotoSet, photo_set, pictures
from benchmarks.harness import CORES, interleave, isolated, print_rates, print_table, run_parts
from gpucache import GpuCachedLoader
from tests.support import models
from tests.support.data import levels

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def qwen(options: argparse.Namespace) -> None:
    files = photo_set(options)
    _compare("qwen2", files, batch_size=8, timed=files.count, rounds=options.rounds)
    inputs = files.manifest.stat().st_size + sum(Path(path).stat().st_size for path in files.paths())
    size = sum(path.stat().st_size for path in _cache("qwen2", files).iterdir())
    print(f"\nThe cache is {size / inputs:.3f} times its photographs and text.")


def smolvlm(options: argparse.Namespace) -> None:
    _compare("smolvlm", photo_set(options), batch_size=2, timed=512, rounds=options.rounds)


def pixels(options: argparse.Namespace) -> None:
    """Every photograph once, upright, against each family's own preprocessing."""
    files, rows = photo_set(options, len(pictures(options))), []
    for family in ("qwen2", "llava", "smolvlm"):
        rows.append([family, *isolated(partial(_pixel_errors, family, files))])
    print_table(["Pixel error (mean, worst)", "cpu", "dali on CPU operators", "cpu, --store fit"], rows)


def _processor(family: str, backend: str = "pil") -> Any:
    """Qwen's and LLaVA's have their checkpoints' image settings, and a tiny tokenizer."""
    if family == "smolvlm":
        return transformers.AutoProcessor.from_pretrained(SMOLVLM, backend=backend)
    if family == "llava":
        return models.processor(family, size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
    processor = models.processor(family, size=size)
    if backend != "pil":
        processor.image_processor = transformers.Qwen2VLImageProcessor(size=size)
    return processor


def _cache(family: str, files: PhotoSet, store: str = "raw") -> Path:
    return files.cache(f"{family}-{store}", model=_processor(family), store=store)


def _compare(family: str, files: PhotoSet, batch_size: int, timed: int, rounds: int) -> None:
    """Times the first `timed` images of a shuffled epoch."""
    isolated(partial(_cache, family, files))
    trials = {
        f"stock processor, {backend}": partial(_stock_rate, family, backend, files, batch_size, timed)
        for backend in ("torchvision", "pil")
    }
    trials["gpucache"] = partial(_our_rate, family, files, batch_size, timed)
    print_rates(f"{family}, batches of {batch_size}", interleave(trials, rounds))


def _stock_batch(processor: Any, folder: Path, rows: list[dict[str, str]]) -> Any:
    chats = [
        [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": row["label"]}]},
        ]
        for row in rows
    ]
    images = [[ImageOps.exif_transpose(Image.open(folder / row["img"])).convert("RGB")] for row in rows]
    texts = processor.apply_chat_template(chats)
    return dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))


def _rate(batches: Iterable[Mapping[str, torch.Tensor]], timed: int) -> float:
    began, images = time.perf_counter(), 0
    for batch in batches:
        if (images := images + len(batch["input_ids"])) >= timed:
            return images / (time.perf_counter() - began)
    raise SystemExit(f"The epoch ended after {images} images.")


def _stock_rate(family: str, backend: str, files: PhotoSet, batch_size: int, timed: int) -> float:
    collate = partial(_stock_batch, _processor(family, backend), files.folder)
    rows: Any = files.rows()
    return _rate(DataLoader(rows, batch_size, shuffle=True, num_workers=CORES, collate_fn=collate), timed)


def _our_rate(family: str, files: PhotoSet, batch_size: int, timed: int) -> float:
    cache = files.cache(f"{family}-raw")
    return _rate(GpuCachedLoader(cache, batch_size=batch_size, device="cpu"), timed)


def _pixel_errors(family: str, files: PhotoSet) -> list[str]:
    processor, errors = _processor(family), []
    loaders = [
        GpuCachedLoader(
            _cache(family, files, store), batch_size=1, shuffle=False, device="cpu", backend=backend
        )
        for backend, store in (("cpu", "raw"), ("dali", "raw"), ("cpu", "fit"))
    ]
    for row, *batches in zip(files.rows(), *loaders, strict=True):
        stock = _stock_batch(processor, files.folder, [row])["pixel_values"]
        errors.append(
            [levels(each["pixel_values"], stock, processor.image_processor.image_std) for each in batches]
        )
    return [f"{own.mean():.2f}, {own.max():.2f}" for own in np.array(errors).T]


if __name__ == "__main__":
    run_parts(__doc__, qwen, smolvlm, pixels)
