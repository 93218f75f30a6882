"""Each family's batches against the stock processor in a DataLoader, with pixel errors and sizes."""

import argparse
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from benchmarks.data import PhotoSet, photo_set, pictures
from benchmarks.harness import CORES, interleave, isolated, print_rates, print_table, run_parts, warm
from gpucache import GpuCachedLoader, build_cache
from tests.support import models
from tests.support.data import levels

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# As in their checkpoints. The last two have no recipe, and take the general path.
_IMAGE_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen2": {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}},
    "llava": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
    "gemma3": {"size": {"height": 896, "width": 896}},
    "gemma4": {"patch_size": 16, "max_soft_tokens": 280},
    "glm4v": {"size": {"shortest_edge": 112 * 112, "longest_edge": 9633792}},
    "internvl": {"size": {"height": 448, "width": 448}, "max_patches": 12},
    "mistral3": {"size": {"longest_edge": 1540}},
    "llava_next": {
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
    },
}
# The batch size, and how many images of a shuffled epoch are timed.
_TIMED = {
    "gemma3": (8, 1024),
    "gemma4": (8, 1024),
    "glm4v": (8, 2048),
    "internvl": (2, 512),
    "mistral3": (8, 2048),
    "llava_next": (8, 1024),
}


def qwen(options: argparse.Namespace) -> None:
    files = photo_set(options)
    _compare("qwen2", files, batch_size=8, timed=files.count, rounds=options.rounds, stores=("raw", "pixels"))
    inputs = files.manifest.stat().st_size + sum(Path(path).stat().st_size for path in files.paths())
    size = sum(path.stat().st_size for path in _cache("qwen2", files).iterdir())
    print(f"\nThe cache is {size / inputs:.3f} times its photographs and text.")


def smolvlm(options: argparse.Namespace) -> None:
    _compare("smolvlm", photo_set(options), batch_size=2, timed=512, rounds=options.rounds)


def families(options: argparse.Namespace) -> None:
    for family, (batch_size, timed) in _TIMED.items():
        _compare(family, photo_set(options), batch_size, timed, options.rounds, backends=["torchvision"])


def pairs(options: argparse.Namespace) -> None:
    """Preference pairs with a photograph each, beside TRL's collator in a DataLoader."""
    files = photo_set(options)
    for family, batch_size, timed in (("qwen2", 4, 2048), ("smolvlm", 1, 128)):
        cache = isolated(partial(_cache_of_pairs, family, files))
        trials = {
            "TRL's collator": partial(_trl_rate, family, files, batch_size, timed),
            "gpucache": partial(_our_pair_rate, cache, batch_size, timed),
        }
        print_rates(f"{family}, batches of {batch_size} pairs", interleave(trials, options.rounds), "pairs/s")


def pixels(options: argparse.Namespace) -> None:
    """Every photograph once, upright, against each family's own preprocessing."""
    files, rows = photo_set(options, len(pictures(options))), []
    for family in ("qwen2", "llava", "smolvlm", "gemma3", "gemma4", "glm4v", "internvl"):
        rows.append([family, *isolated(partial(_pixel_errors, family, files))])
    print_table(
        ["Pixel error (mean, worst)", "cpu", "dali on CPU operators", "--store fit", "--store pixels"], rows
    )


def _processor(family: str, backend: str = "pil") -> Any:
    """All but SmolVLM's have a tiny tokenizer."""
    if family == "smolvlm":
        return transformers.AutoProcessor.from_pretrained(SMOLVLM, backend=backend)
    settings = _IMAGE_SETTINGS[family]
    processor = models.processor(family, **settings)
    if family in ("gemma3", "internvl"):
        processor = _with_256_tokens_a_tile(processor)
    if backend != "pil" and (name := type(processor.image_processor).__name__).endswith("Pil"):
        processor.image_processor = getattr(transformers, name.removesuffix("Pil"))(**settings)
    return processor


def _with_256_tokens_a_tile(processor: Any) -> Any:
    parts = {name: getattr(processor, name) for name in processor.get_attributes()}
    return type(processor)(**parts, chat_template=processor.chat_template, image_seq_length=256)


def _cache(family: str, files: PhotoSet, store: str = "raw") -> Path:
    return files.cache(f"{family}-{store}", model=_processor(family), store=store)


def _compare(
    family: str,
    files: PhotoSet,
    batch_size: int,
    timed: int,
    rounds: int,
    backends: Sequence[str] = ("torchvision", "pil"),
    stores: Sequence[str] = ("raw",),
) -> None:
    """Times the first `timed` images of a shuffled epoch."""
    trials = {
        f"stock processor, {backend}": partial(_stock_rate, family, backend, files, batch_size, timed)
        for backend in backends
    }
    for store in stores:
        cache = isolated(partial(_cache, family, files, store))
        trials[f"gpucache, {store}"] = partial(_our_rate, family, cache, batch_size, timed)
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
    warm(files.paths())
    return _rate(DataLoader(rows, batch_size, shuffle=True, num_workers=CORES, collate_fn=collate), timed)


def _our_rate(family: str, cache: Path, batch_size: int, timed: int) -> float:
    warm(cache.iterdir())
    processor = _processor(family, "torchvision")
    return _rate(GpuCachedLoader(cache, batch_size=batch_size, device="cpu", processor=processor), timed)


def _pairs(files: PhotoSet) -> list[dict[str, Any]]:
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "chosen": [{"role": "assistant", "content": row["label"]}],
            "rejected": [{"role": "assistant", "content": f"Not {row['label']}"}],
            "images": [str(files.folder / row["img"])],
        }
        for row in files.rows()
    ]


def _cache_of_pairs(family: str, files: PhotoSet) -> Path:
    out = files.folder / f"cache-{family}-pairs"
    return build_cache(_pairs(files), out=out, model=_processor(family), fingerprint="pairs", quiet=True)


def _trl_rate(family: str, files: PhotoSet, batch_size: int, timed: int) -> float:
    import datasets
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    rows = datasets.Dataset.from_list(_pairs(files)).cast_column("images", datasets.List(datasets.Image()))
    collate = DataCollatorForVisionPreference(_processor(family, "torchvision"))
    batches = DataLoader(rows, batch_size, shuffle=True, num_workers=CORES, collate_fn=collate)
    return _rate(batches, 2 * timed) / 2


def _our_pair_rate(cache: Path, batch_size: int, timed: int) -> float:
    return _rate(GpuCachedLoader(cache, batch_size=batch_size, device="cpu"), 2 * timed) / 2


def _pixel_errors(family: str, files: PhotoSet) -> list[str]:
    processor, errors = _processor(family), []
    loaders = [
        GpuCachedLoader(
            _cache(family, files, store), batch_size=1, shuffle=False, device="cpu", backend=backend
        )
        for backend, store in (("cpu", "raw"), ("dali", "raw"), ("cpu", "fit"), ("cpu", "pixels"))
    ]
    for row, *batches in zip(files.rows(), *loaders, strict=True):
        stock = _stock_batch(processor, files.folder, [row])["pixel_values"]
        real = stock.any(-1) if family == "gemma4" else slice(None)  # without its padding
        std = processor.image_processor.image_std
        errors.append([levels(each["pixel_values"][real], stock[real], std) for each in batches])
    return [f"{own.mean():.2f}, {own.max():.2f}" for own in np.array(errors).T]


if __name__ == "__main__":
    run_parts(__doc__, qwen, smolvlm, families, pairs, pixels)
