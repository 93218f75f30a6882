"""TRL's real tokens a second on samples with images: its own pipeline, and a cache, packed or not."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from transformers import PrinterCallback

from benchmarks.data import photo_set
from benchmarks.harness import CORES, interleave, isolated, print_rates, run_parts
from gpucache import CachedDataset, build_cache
from gpucache.integrations.trl import CachedSFTTrainer
from tests.support import models
from tests.support.data import WORDS

SAMPLES = 256
BATCH_SIZE = 8
MAX_LENGTH = 1024
PACKS = 2  # about as many samples to a step


def training(options: argparse.Namespace) -> None:
    rng = random.Random(0)
    rows = []
    for path in photo_set(options).first(SAMPLES).paths():
        words = min(350, int(rng.lognormvariate(4.0, 1.0)) + 1)
        question = {
            "role": "user",
            "content": [{"type": "image", "text": None}, {"type": "text", "text": "what"}],
        }
        answer = {
            "role": "assistant",
            "content": [{"type": "text", "text": " ".join(rng.choices(WORDS[:10], k=words))}],
        }
        rows.append({"messages": [question, answer], "images": [path]})
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        folder = Path(name)
        (folder / "train.json").write_text(json.dumps(rows))
        tokens = isolated(partial(_build, folder))
        trials = {
            "TRL's own pipeline": partial(_rate, folder, tokens, cached=False, packing=False),
            "gpucache": partial(_rate, folder, tokens, cached=True, packing=False),
            "gpucache, packed": partial(_rate, folder, tokens, cached=True, packing=True),
        }
        print_rates("SFTTrainer", interleave(trials, options.rounds), unit="real tokens/s")


def _build(folder: Path) -> int:
    """Every token is learned, as TRL does by default."""
    model = models.processor("qwen2")
    cache = build_cache(folder / "train.json", out=folder / "cache", model=model, train_on="all", quiet=True)
    return sum(len(item["input_ids"]) for item in CachedDataset(cache, max_length=MAX_LENGTH))


def _rate(folder: Path, tokens: int, *, cached: bool, packing: bool) -> float:
    config = trl.SFTConfig(
        str(folder / "run"),
        num_train_epochs=1,
        per_device_train_batch_size=PACKS if packing else BATCH_SIZE,
        max_length=MAX_LENGTH,
        packing=packing,
        gradient_checkpointing=False,
        dataloader_num_workers=0 if cached else CORES,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    kind = CachedSFTTrainer if cached else trl.SFTTrainer
    dataset = (
        CachedDataset(folder / "cache")
        if cached
        else _as_for_trl(json.loads((folder / "train.json").read_text()))
    )
    model = models.model(
        "qwen2", hidden_size=256, intermediate_size=1024, num_attention_heads=16, num_key_value_heads=16
    )
    trainer = kind(model, config, train_dataset=dataset, processing_class=models.processor("qwen2"))
    trainer.remove_callback(PrinterCallback)
    began = time.perf_counter()
    trainer.train()
    return tokens / (time.perf_counter() - began)


def _as_for_trl(rows: list[Mapping[str, Any]]) -> Any:
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


if __name__ == "__main__":
    run_parts(__doc__, training)
