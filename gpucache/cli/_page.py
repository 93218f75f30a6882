"""The page of `gpucache show --html`: one file, with no script and nothing to fetch."""

import base64
import collections
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from gpucache._numbers import Ints
from gpucache._text import visible
from gpucache.builder.summary import describe
from gpucache.cli._preview import Preview
from gpucache.cli._survey import survey
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import turn_upright
from gpucache.loading.samples.cached import CachedSamples
from gpucache.store.cache import Cache
from gpucache.store.index import scan
from gpucache.store.rejected import Rejection, read_rejections

_BARS = 12
_THUMBNAIL = 384, 384
_ROWS_PER_REASON = 10


def page(samples: CachedSamples, previews: Sequence[Preview]) -> str:
    cache, pixels = samples.cache, samples.recipe.vision.pixels
    found = survey(samples, batch_size=8)
    decoder = HostDecoder(pixels.filter if pixels else "bicubic")
    histograms = {"Tokens in a sample": _bars(found.lengths, found.counts)} if found else {}
    if cache.manifest.images:
        histograms["Longer edge of an image, in pixels"] = _bars(*_edges(cache))
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: visible(value) if isinstance(value, str) else value
    )
    return environment.from_string(Path(__file__).with_name("_page.html").read_text(encoding="utf-8")).render(
        name=cache.folder.name,
        facts=[*describe(cache.folder, cache.manifest), *(found.lines() if found else [])],
        histograms=histograms,
        samples=[
            (preview, [view for image in preview.images for view in _views(image, decoder)])
            for preview in previews
        ],
        rejections=cache.manifest.rejections,
        rejected_rows=_rejected_rows(cache),
    )


def _views(image: EncodedImage, decoder: HostDecoder) -> list[dict[str, str]]:
    """What the CPU backend delivers, before normalising."""
    arrays = [np.empty((*size, 4), np.uint8) for size in image.view_sizes()]
    decoder.decode(image, arrays)
    views = []
    for array in arrays:
        picture = turn_upright(Image.fromarray(array[..., :3]), image.orientation)
        content = io.BytesIO()
        size = f"{picture.width} x {picture.height}"
        picture.thumbnail(_THUMBNAIL)
        picture.save(content, "JPEG", quality=88)
        views.append({"size": size, "jpeg": base64.b64encode(content.getvalue()).decode()})
    return views


def _edges(cache: Cache) -> tuple[Ints, Ints]:
    counts = collections.Counter[int]()
    for numbers in scan(len(cache.index.images)):
        images = cache.index.images.take(numbers)
        images = images[images["size"] > 0]
        counts.update(np.maximum(images["height"], images["width"]).tolist())
    return np.array(list(counts)), np.array(list(counts.values()))


def _bars(values: Ints, counts: Ints) -> list[dict[str, Any]]:
    least = int(values.min())
    width = (int(values.max()) - least) // _BARS + 1
    totals = np.bincount((values - least) // width, counts).astype(np.int64).tolist()
    starts = range(least, least + width * len(totals), width)
    labels = [f"{start:,}" + (f" to {start + width - 1:,}" if width > 1 else "") for start in starts]
    return [
        {"label": label, "count": total, "share": total / max(totals)}
        for label, total in zip(labels, totals, strict=True)
    ]


def _rejected_rows(cache: Cache) -> dict[str, list[Rejection]]:
    """The first rows for each reason."""
    by_kind: dict[str, list[Rejection]] = collections.defaultdict(list)
    for rejection in read_rejections(cache.folder):
        if len(by_kind[rejection.kind]) < _ROWS_PER_REASON:
            by_kind[rejection.kind].append(rejection)
    return by_kind
