"""Runs the stock processor on a few rows, and stops the build if its tokens or pixels are not ours."""

import io
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpucache._versions import transformers_release
from gpucache.builder.images.check import StoredImage, check_image
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.tokens.comparison import difference_from_stock
from gpucache.builder.tokens.write import encode
from gpucache.errors import DataError, ModelError, RowError
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.sources.example import Example, Turn
from gpucache.sources.storage import Storage
from gpucache.store.parts import origin_of

_ROWS_CHECKED = 3
_MOST_IMAGES_CHECKED = 3
_ROWS_BEFORE_GIVING_UP = 200
# Mean levels of 255. The wider limit is for pictures that we did not choose, where a stop has no remedy.
_PROBE_TOLERANCE, _ROW_TOLERANCE = 1.0, 3.0
_PROBE_SIZES = ((45, 30), (210, 701), (1300, 1100))


class _Case(NamedTuple):
    where: str
    example: Example
    images: list[StoredImage]
    tolerance: float


def check_first_chunk(job: Job, chunk: Chunk) -> None:
    _require_an_encodable_row(job, chunk)
    template = job.recipe.encoder.template()
    if template is None:
        return
    for case in (*_rows(job, chunk, template), *_probes(job)):
        records = encode(job.recipe, case.example, Counter())
        if isinstance(records, RowError):
            continue
        ((tokens, _),) = records
        difference = difference_from_stock(
            job.recipe.training, template, case.example, tokens, case.images, case.tolerance
        )
        if difference:
            raise ModelError(
                f"{case.where}: gpucache and {type(template.processor).__name__} of transformers "
                f"{transformers_release()} disagree: {difference}. Nothing was built. Upgrade gpucache, "
                "or use another version of transformers."
            )


def _require_an_encodable_row(job: Job, chunk: Chunk) -> None:
    """Otherwise a wrong recipe would be found out only after every image had been read."""
    if len(chunk) < _ROWS_BEFORE_GIVING_UP or job.max_rejected >= 1:
        return
    if all(isinstance(encode(job.recipe, example, Counter()), RowError) for example in chunk.examples):
        source, row = origin_of(chunk.origins, 0)
        raise DataError(
            f"All of the first {len(chunk)} rows are rejected (--max-rejected 1 goes on regardless). "
            f"{source}, row {row}: {encode(job.recipe, chunk.examples[0], Counter())}."
        )


def _rows(job: Job, chunk: Chunk, template: TemplateEncoder) -> Iterator[_Case]:
    """The first rows that differ in their turns or in how many images they have."""
    shapes = set()
    for row, (example, image_numbers) in enumerate(zip(chunk.examples, chunk.image_numbers, strict=True)):
        if isinstance(example, RowError) or template.media_text.is_in(example):
            continue
        shape = len(example.turns), len(image_numbers)
        if shape in shapes or len(image_numbers) > _MOST_IMAGES_CHECKED:
            continue
        images = _load_images(job, chunk, image_numbers)
        if images is None:
            continue
        source, number = origin_of(chunk.origins, row)
        yield _Case(f"{source}, row {number}", example, images, _ROW_TOLERANCE)
        shapes.add(shape)
        if len(shapes) == _ROWS_CHECKED:
            return


def _load_images(job: Job, chunk: Chunk, image_numbers: list[int]) -> list[StoredImage] | None:
    """None if any is of an earlier chunk, or is going to be rejected."""
    images = []
    for number in image_numbers:
        if number < chunk.first_image:
            return None
        file = chunk.new_images[number - chunk.first_image]
        if file.error or file.size > job.images.max_image_bytes:
            return None
        try:
            content = file.content or Storage(job.storage_options).read(file.location, file.size)
            image = check_image(content, job.images)
            job.recipe.training.geometry(*image.upright_size)
        except (RowError, OSError):
            return None
        images.append(image)
    return images


def _probes(job: Job) -> Iterator[_Case]:
    """Sizes that the first rows may lack: tiny, wide and large."""
    if job.recipe.training.vision.pixels is None:
        return
    example = Example((Turn("user", (None, "What is this?")), Turn("assistant", ("A test.",))), images=(b"",))
    for height, width in _PROBE_SIZES:
        coarse = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
        content = io.BytesIO()
        Image.fromarray(coarse).resize((width, height)).save(content, "PNG", compress_level=0)
        image = StoredImage(content.getvalue(), height, width, orientation=1)
        yield _Case(f"A test picture of {width} x {height}", example, [image], _PROBE_TOLERANCE)
