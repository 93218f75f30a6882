"""The datasets that people write themselves, with Pillow and torchvision."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import functional

from gpucache.decode.pictures import open_stored
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.pixel_error import pillow_views
from gpucache.recipes.geometry import Geometry, Pixels
from gpucache.store.planes import is_planes


class ExportedImage(NamedTuple):
    path: Path
    needs_turning: bool
    geometry: Geometry


Sample = list[ExportedImage]


def export(dataset: CachedDataset, folder: Path) -> list[Sample]:
    """The dataset's images as ordinary files, so that every contender decodes the same bytes."""
    folder.mkdir()
    samples = []
    for number in range(len(dataset)):
        sample = []
        for place, image in enumerate(dataset[number]["images"]):
            path = folder / f"{number}-{place}.img"
            if is_planes(image.data):
                open_stored(image.data).save(path, "PPM")  # the ordinary file with nothing to decode
            else:
                path.write_bytes(image.data.data)
            sample.append(ExportedImage(path, image.orientation != 1, image.geometry))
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
        pixels = self._pixels
        tensors = []
        for image in self._samples[index]:
            picture: Image.Image = Image.open(image.path)
            if image.needs_turning:
                picture = ImageOps.exif_transpose(picture)
            for view in pillow_views(picture.convert("RGB"), image.geometry, pixels.filter):
                tensors.append(functional.normalize(functional.to_tensor(view), pixels.mean, pixels.std))
        return tensors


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
