"""How far a backend's pixels are from those that Pillow gives."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image

from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import upright_picture
from gpucache.decode.resizers import PILLOW_FILTERS
from gpucache.loading.collator import Collator
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.decoder import Decoder
from gpucache.recipes.geometry import Filter, Geometry, Pixels
from gpucache.recipes.visions.protocol import Vision


def sample_errors(dataset: CachedDataset, backend: str, numbers: Iterable[int]) -> list[float]:
    """For each image of these samples, the mean difference in levels of 255."""
    vision = dataset.source.about.recipe.vision
    pixels = vision.pixels
    assert pixels is not None
    collate = Collator(dataset)
    errors = []
    with contextlib.closing(Decoder(dataset, backend=backend)) as decode:
        for number in numbers:
            item = dataset[number]
            errors += _image_errors(decode(collate([item]))[pixels.key], item["images"], vision, pixels)
    return errors


def pillow_views(picture: Image.Image, geometry: Geometry, filter: Filter) -> list[Image.Image]:
    """As processors do it: the whole picture is resized, and cropped afterwards."""
    results = []
    for resize in geometry.resizes:
        top, left, _, _ = resize.box
        height, width = resize.size_before_crop
        picture = picture.resize((width, height), PILLOW_FILTERS[filter])
        if (height, width) != resize.size:
            x, y = round(left * width), round(top * height)
            picture = picture.crop((x, y, x + resize.width, y + resize.height))
        results.append(picture)
    return results[-geometry.outputs :]


def _image_errors(
    tensor: torch.Tensor, images: Sequence[EncodedImage], vision: Vision, pixels: Pixels
) -> list[float]:
    values = tensor.float().cpu().numpy()
    if pixels.channels_last:
        first_frames = values.reshape(-1, *pixels.cell, 3).transpose(0, 3, 1, 2)
    else:
        first_frames = values.reshape(-1, 3, pixels.frames, *pixels.cell)[:, :, 0]
    mean, std = np.reshape(pixels.mean, (3, 1, 1)), np.reshape(pixels.std, (3, 1, 1))
    errors = []
    start = 0
    for image in images:
        picture = upright_picture(image)
        chains = vision.chains(image.geometry)
        views = [view for chain in chains for view in pillow_views(picture, chain, pixels.filter)]
        expected = np.concatenate([_cells(view, pixels) for view in views])
        levels = (first_frames[start : start + len(expected)] * std + mean) * 255
        errors.append(float(np.abs(levels - expected).mean()))
        start += pixels.cells_per_image or len(expected)
    return errors


def _cells(view: Image.Image, pixels: Pixels) -> np.ndarray:
    """Cut apart from the finishing stage, so that it checks that too."""
    height, width = pixels.cell
    merge = pixels.merge
    split = np.asarray(view).reshape(-1, merge, height, view.width // (merge * width), merge, width, 3)
    band, cell_down, y, square, cell_across, x, channel = range(7)
    return split.transpose(band, square, cell_down, cell_across, channel, y, x).reshape(-1, 3, height, width)
