"""The datasets that people write themselves, with Pillow and torchvision. Also the pixel reference."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import functional

from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import upright_picture
from gpucache.decode.resizers import PILLOW_FILTERS
from gpucache.loading.collator import Collator
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.decoder import Decoder
from gpucache.recipes.geometry import Geometry, Pixels

Sample = list[tuple[Path, bool, Geometry]]  # each image's file, whether it needs turning, and its geometry


def pillow_views(picture: Image.Image, geometry: Geometry, pixels: Pixels) -> list[torch.Tensor]:
    """Resize, crop and normalise, to (3, height, width) tensors."""
    steps = []
    for height, width, (top, left, bottom, right) in geometry.resizes:
        tall, wide = round(height / (bottom - top)), round(width / (right - left))
        picture = picture.resize((wide, tall), PILLOW_FILTERS[pixels.filter])
        if (tall, wide) != (height, width):
            x, y = round(left * wide), round(top * tall)
            picture = picture.crop((x, y, x + width, y + height))
        steps.append(picture)
    return [
        functional.normalize(functional.to_tensor(each), pixels.mean, pixels.std)
        for each in steps[-geometry.outputs :]
    ]


def pixel_errors(batch: dict[str, Any], images: Sequence[EncodedImage], pixels: Pixels) -> list[float]:
    """For each image of a batch of one sample, the mean difference from Pillow in levels of 255."""
    (height, width), merge = pixels.cell, pixels.merge
    cells = batch[pixels.key].float().cpu().reshape(-1, 3, pixels.frames, height, width)[:, :, 0]
    errors = []
    for image in images:
        expected = torch.cat(
            [
                view.reshape(3, -1, merge, height, view.shape[2] // (merge * width), merge, width)
                .permute(1, 4, 2, 5, 0, 3, 6)
                .reshape(-1, 3, height, width)
                for view in pillow_views(upright_picture(image), image.geometry, pixels)
            ]
        )
        own, cells = cells[: len(expected)], cells[len(expected) :]
        errors.append(float(((own - expected).abs() * torch.tensor(pixels.std).view(3, 1, 1)).mean() * 255))
    return errors


def sample_errors(dataset: CachedDataset, backend: str, numbers: Iterable[int]) -> list[float]:
    """`pixel_errors` of a backend, over the images of some samples."""
    pixels, collate = dataset.source.about.recipe.vision.pixels, Collator(dataset)
    assert pixels is not None
    with contextlib.closing(Decoder(dataset, backend=backend)) as decode:
        items = map(dataset.__getitem__, numbers)
        return [
            error for item in items for error in pixel_errors(decode(collate([item])), item["images"], pixels)
        ]


def export(dataset: CachedDataset, folder: Path) -> list[Sample]:
    """The dataset's images as ordinary files, so that every contender decodes the same bytes."""
    folder.mkdir()
    samples = []
    for number in range(len(dataset)):
        sample = []
        for place, image in enumerate(dataset[number]["images"]):
            path = folder / f"{number}-{place}.img"
            path.write_bytes(image.data.data)
            sample.append((path, image.orientation != 1, image.geometry))
        samples.append(sample)
    return samples


class LazyDataset(Dataset[list[torch.Tensor]]):
    """Tokenising is left out, which favours it."""

    def __init__(self, samples: Sequence[Sample], pixels: Pixels) -> None:
        self._samples = samples
        self._pixels = pixels

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        views = []
        for path, turned, geometry in self._samples[index]:
            picture = Image.open(path)
            upright = ImageOps.exif_transpose(picture) if turned else picture
            views += pillow_views(upright.convert("RGB"), geometry, self._pixels)
        return views


def data_loader(dataset: Any, batch_size: int, workers: int) -> DataLoader[Any]:
    pinned = torch.cuda.is_available()
    return DataLoader(
        dataset, batch_size, shuffle=True, num_workers=workers, collate_fn=_collate, pin_memory=pinned
    )


def _collate(samples: list[list[torch.Tensor]]) -> dict[str, torch.Tensor]:
    views = [view for sample in samples for view in sample]
    if len({view.shape for view in views}) > 1:
        return {"pixels": torch.cat([view.flatten() for view in views])}
    return {"pixels": default_collate(views)} if views else {}
