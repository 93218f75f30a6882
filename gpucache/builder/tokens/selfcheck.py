"""Runs the stock processor on a few rows, and stops the build if its tokens or pixels are not ours.

It also stops if what our batch supervises, once decoded, is not the answers.
"""

import io
from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image

from gpucache._versions import transformers_release
from gpucache.builder.images.check import StoredImage, check_image
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.tokens.comparison import Case, difference_from_stock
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


class SelfCheck:
    """Takes the first chunk's rows of a few shapes, and from any chunk those that bring a new detail."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._template = job.recipe.encoder.template()
        self._is_first_chunk = True
        self._shapes: set[tuple[int, int]] = set()
        self._details: set[str] = set()

    def run(self, chunk: Chunk) -> None:
        if self._is_first_chunk:
            _require_an_encodable_row(self._job, chunk)
        if self._template is not None:
            cases = self._rows(chunk, self._template)
            for case in (*cases, *(_probes(self._job) if self._is_first_chunk else ())):
                self._compare(case, self._template)
        self._is_first_chunk = False

    def _compare(self, case: Case, template: TemplateEncoder) -> None:
        records = encode(self._job.recipe, case.example, Counter())
        if isinstance(records, RowError):
            return
        ((tokens, _),) = records
        if difference := difference_from_stock(self._job.recipe.training, template, case, tokens):
            raise ModelError(
                f"{case.where}: gpucache and {type(template.processor).__name__} of transformers "
                f"{transformers_release()} disagree: {difference}. Nothing was built. Upgrade gpucache, "
                "or use another version of transformers."
            )

    def _rows(self, chunk: Chunk, template: TemplateEncoder) -> Iterator[Case]:
        for row in range(len(chunk)) if self._is_first_chunk else chunk.originals:
            example, image_numbers = chunk.examples[row], chunk.image_numbers[row]
            if isinstance(example, RowError) or len(image_numbers) > _MOST_IMAGES_CHECKED:
                continue
            shape, details = (len(example.turns), len(image_numbers)), _details_of(example)
            wants_shape = self._is_first_chunk and len(self._shapes) < _ROWS_CHECKED
            is_new = (wants_shape and shape not in self._shapes) or not details <= self._details
            if not is_new or template.media_text.is_in(example):
                continue
            images = _load_images(self._job, chunk, image_numbers)
            if images is None:
                continue
            self._shapes.add(shape)
            self._details |= details
            source, number = origin_of(chunk.origins, row)
            yield Case(
                f"{source}, row {number}", example, images, _ROW_TOLERANCE, chunk.originals.get(row, {})
            )


def _details_of(example: Example) -> set[str]:
    present = {
        "variables": bool(example.variables),
        "calls": any(turn.tool_calls for turn in example.turns),
        "reasoning": any(turn.reasoning for turn in example.turns),
        "exempt": any(turn.exempt for turn in example.turns),
    }
    return {name for name, is_present in present.items() if is_present}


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


def _load_images(job: Job, chunk: Chunk, image_numbers: list[int]) -> list[StoredImage] | None:
    """None if any is of an earlier chunk, or is going to be rejected."""
    images = []
    for number in image_numbers:
        if number < chunk.first_image:
            return None
        file = chunk.new_images[number - chunk.first_image]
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
        coarse = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
        content = io.BytesIO()
        Image.fromarray(coarse).resize((width, height)).save(content, "PNG", compress_level=0)
        image = StoredImage(content.getvalue(), height, width, orientation=1)
        yield Case(f"A test picture of {width} x {height}", example, [image], _PROBE_TOLERANCE, original={})
