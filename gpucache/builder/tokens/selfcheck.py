"""Runs the stock processor on a few rows, and stops the build if its tokens or pixels are not ours.

It also stops if what our batch supervises, once decoded, is not the answers.
"""

import functools
import io
import json
from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image

from gpucache._versions import transformers_release
from gpucache.builder.images.check import StoredImage, check_image
from gpucache.builder.job import Job
from gpucache.builder.read.checks import Checks, details_to_check
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.read.media import ImageFile
from gpucache.builder.tokens.comparison import Case, difference_in_batch, difference_in_text
from gpucache.builder.tokens.write import encode
from gpucache.errors import DataError, ModelError, RowError
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.sources.example import Example, Turn
from gpucache.sources.storage import Storage
from gpucache.store.parts import origin_of, rows_of

_ROWS_CHECKED = 3
_MOST_IMAGES_CHECKED = 3
_ROWS_BEFORE_GIVING_UP = 200
# Mean levels of 255. The wider limit is for pictures that we did not choose, where a stop has no remedy.
_PROBE_TOLERANCE, _ROW_TOLERANCE = 1.0, 3.0
_PROBE_SIZES = ((45, 30), (210, 701), (1300, 1100))


def self_check(job: Job, chunk: Chunk, wanted: Checks) -> Checks:
    """Returns those checks that the chunk had rows for."""
    passed = wanted & Checks.BASICS
    if passed:
        _require_an_encodable_row(job, chunk)
    recipe = job.recipe.of_each_answer or job.recipe
    template = recipe.encoder.template()
    if template is None or not wanted:
        return wanted
    for case in _chosen_rows(job, chunk, template, wanted):
        for side in case.example.sides():
            _compare(job, recipe, case._replace(example=side), template)
        passed |= details_to_check(case.example)
    if Checks.BASICS in wanted and job.compares_pictures:
        for case in _probes(job):
            _compare(job, recipe, case, template)
    return passed


def _compare(job: Job, recipe: BuildRecipe, case: Case, template: TemplateEncoder) -> None:
    records = encode(recipe, case.example, Counter())
    if isinstance(records, RowError):
        return
    ((tokens, _, _),) = records
    difference = difference_in_text(recipe.training, template, case, tokens)
    if difference is None and (job.compares_pictures or not case.images):
        difference = difference_in_batch(recipe.training, template, case, tokens)
    if difference:
        raise ModelError(
            f"{case.where}: gpucache and {type(template.processor).__name__} of transformers "
            f"{transformers_release()} disagree: {difference}. Nothing was built. Upgrade gpucache, "
            "or use another version of transformers."
        )


def _chosen_rows(job: Job, chunk: Chunk, template: TemplateEncoder, wanted: Checks) -> Iterator[Case]:
    """For the basics a few of different shapes, and the first with each detail that is wanted."""
    shapes: set[tuple[int, int]] = set()
    for row, (source, number) in zip(chunk.rows, rows_of(chunk.origins), strict=True):
        example = row.example
        if isinstance(example, RowError) or example.unanswered or len(row.files) > _MOST_IMAGES_CHECKED:
            continue
        shape, details = (len(example.turns), len(row.files)), details_to_check(example)
        is_new_shape = Checks.BASICS in wanted and len(shapes) < _ROWS_CHECKED and shape not in shapes
        if not (is_new_shape or details & wanted) or template.media_text.is_in(example):
            continue
        images = _load_images(job, row.files)
        if images is None:
            continue
        shapes.add(shape)
        wanted = wanted.without(details)
        original = json.loads(row.original) if row.original and not example.rejected else {}
        yield Case(f"{source}, row {number}", example, images, _ROW_TOLERANCE, original)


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


def _load_images(job: Job, files: list[ImageFile]) -> list[StoredImage] | None:
    """None if any is another cache's, or is going to be rejected."""
    images = []
    for file in files:
        if file.error or file.cached_hash is not None or file.size > job.images.max_image_bytes:
            return None
        try:
            content = file.content or Storage(job.storage_options).read(file.location, file.size)
            image = check_image(content, job.images)
            job.recipe.training.geometry(*image.upright_size)
        except (RowError, OSError):
            return None
        images.append(image)
    return images


def _probes(job: Job) -> Iterator[Case]:
    """Sizes that the first rows may lack: tiny, wide and large."""
    if job.recipe.training.vision.pixels is None:
        return
    example = Example((Turn("user", (None, "What is this?")), Turn("assistant", ("A test.",))), images=(b"",))
    for height, width in _PROBE_SIZES:
        image = StoredImage(_blurred_noise(height, width), height, width, orientation=1)
        yield Case(f"A test picture of {width} x {height}", example, [image], _PROBE_TOLERANCE, original={})


@functools.cache
def _blurred_noise(height: int, width: int) -> bytes:
    coarse = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    content = io.BytesIO()
    Image.fromarray(coarse).resize((width, height)).save(content, "PNG", compress_level=0)
    return content.getvalue()
