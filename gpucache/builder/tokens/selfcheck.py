"""Runs the stock processor on a few rows, and stops the build if its tokens or pixels are not ours."""

import copy
import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from gpucache.builder.images.check import StoredImage, check_image
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.tokens.write import encode
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import upright_picture
from gpucache.errors import DataError, ModelError, RowError
from gpucache.recipes.chat import Chat
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.recipe import Segment, Tokens
from gpucache.recipes.visions.stock import Stock
from gpucache.sources.example import Example, Turn
from gpucache.sources.storage import Storage
from gpucache.store.parts import origin_of

_ROWS_CHECKED = 3
_ROWS_BEFORE_GIVING_UP = 200
# Mean levels of 255. The wider limit is for pictures that we did not choose, where a stop has no remedy.
_PROBE_TOLERANCE, _ROW_TOLERANCE = 1.0, 3.0
_PROBE_SIZES = ((45, 30), (210, 701), (1300, 1100))


def check_first_chunk(job: Job, chunk: Chunk) -> None:
    _require_an_encodable_row(job, chunk)
    recipe = job.recipe
    if not isinstance(recipe, Chat) or not isinstance(recipe.encoder, TemplateEncoder):
        return  # the other recipes call the tokenizer as the stock code does
    for where, example, images, tolerance in (*_rows(job, chunk, recipe.encoder), *_probes(job)):
        tokens = encode(recipe, example)
        if isinstance(tokens, Tokens) and (
            difference := _difference(recipe, example, tokens, images, tolerance)
        ):
            import transformers

            raise ModelError(
                f"{where}: gpucache and {type(recipe.processor).__name__} of transformers "
                f"{transformers.__version__} disagree: {difference}. Nothing was built. Upgrade gpucache, "
                "or use another version of transformers."
            )


def _require_an_encodable_row(job: Job, chunk: Chunk) -> None:
    """Otherwise a wrong recipe would be found out only after every image had been read."""
    results = (each if isinstance(each, RowError) else encode(job.recipe, each) for each in chunk.examples)
    if (
        len(chunk) >= _ROWS_BEFORE_GIVING_UP
        and job.max_rejected < 1
        and not any(isinstance(each, Tokens) for each in results)
    ):
        first = chunk.examples[0]
        source, row = origin_of(chunk.origins, 0)
        reason = first if isinstance(first, RowError) else encode(job.recipe, first)
        raise DataError(
            f"All of the first {len(chunk)} rows are rejected (--max-rejected 1 goes on regardless). "
            f"{source}, row {row}: {reason}."
        )


def _rows(
    job: Job, chunk: Chunk, encoder: TemplateEncoder
) -> Iterator[tuple[str, Example, list[StoredImage], float]]:
    """The first rows that differ in their turns or in how many images they have."""
    storage, shapes = Storage(job.storage_options), set()
    for row, (example, numbers) in enumerate(zip(chunk.examples, chunk.image_numbers, strict=True)):
        if isinstance(example, RowError) or encoder.has_reserved(example) or len(numbers) > _ROWS_CHECKED:
            continue
        shape = len(example.turns), len(numbers)
        found = [
            chunk.new_images[number - chunk.first_image] for number in numbers if number >= chunk.first_image
        ]
        usable = [each for each in found if not each.error and each.size <= job.images.max_image_bytes]
        if shape in shapes or len(usable) < len(numbers):
            continue
        try:
            contents = [each.content or storage.read(each.locations[0], each.size) for each in found]
            images = [check_image(content, job.images) for content in contents]
            for image in images:
                job.recipe.geometry(*image.upright_size)
        except (RowError, OSError):
            continue
        yield "{}, row {}".format(*origin_of(chunk.origins, row)), example, images, _ROW_TOLERANCE
        shapes.add(shape)
        if len(shapes) == _ROWS_CHECKED:
            return


def _probes(job: Job) -> Iterator[tuple[str, Example, list[StoredImage], float]]:
    """Sizes that the first rows may lack: tiny, wide and large."""
    example = Example((Turn("user", (None, "What is this?")), Turn("assistant", ("A test.",))), (b"",))
    for height, width in _PROBE_SIZES if job.recipe.pixels else ():
        coarse = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
        content = io.BytesIO()
        Image.fromarray(coarse).resize((width, height)).save(content, "PNG", compress_level=0)
        where = f"A test picture of {width} x {height}"
        yield where, example, [StoredImage(content.getvalue(), height, width, 1)], _PROBE_TOLERANCE


def _difference(
    recipe: Chat, example: Example, tokens: Tokens, stored: Sequence[StoredImage], tolerance: float
) -> str | None:
    images = [
        EncodedImage(
            np.frombuffer(each.content, np.uint8), *each[1:4], recipe.geometry(*each.upright_size), -1
        )
        for each in stored
    ]
    segment = recipe.segment(tokens, [image.geometry for image in images])
    pictures = [upright_picture(image) for image in images]
    if isinstance(recipe, Stock):
        recipe.process([tokens.prompt or ""], [pictures], [segment])  # raises if the answer cannot be found
        return None
    theirs = _stock_batch(recipe, example, pictures)
    ours = _our_batch(recipe, segment, images)
    if missing := sorted(theirs.keys() - ours.keys() - {"token_type_ids"}):
        return f"its batch also has {missing}"
    for key in sorted(theirs.keys() & ours.keys(), key=lambda key: key != "input_ids"):
        if fault := _array_difference(recipe, key, ours[key], theirs[key], tolerance):
            return fault
    return None


def _array_difference(recipe: Chat, key: str, ours: Any, theirs: Any, tolerance: float) -> str | None:
    if key == "input_ids" and ours.tolist() != theirs.tolist():
        at = next(
            (n for n, (a, b) in enumerate(zip(ours[0], theirs[0], strict=False)) if a != b),
            min(ours.size, theirs.size),
        )
        own, its = (each[0, at : at + 8].tolist() for each in (ours, theirs))
        return f"from token {at} on, ours are {own} and its are {its}"
    if ours.shape != theirs.shape:
        return f"our {key} has the shape {ours.shape}, and its has {theirs.shape}"
    if recipe.pixels is None or key != recipe.pixels.key:
        return None if np.array_equal(ours, theirs) else f"{key} differs"
    error = float(np.abs(ours - theirs).mean() * 255 * np.mean(recipe.pixels.std))
    return None if error <= tolerance else f"{key} is off by {error:.1f} levels of 255"


def _stock_batch(recipe: Chat, example: Example, pictures: Sequence[Image.Image]) -> dict[str, Any]:
    assert isinstance(recipe.encoder, TemplateEncoder)
    processor, messages = recipe.processor, recipe.encoder.messages(example.turns)
    if recipe.pixels is None:
        return {
            "input_ids": np.array([processor.apply_chat_template(messages, return_dict=True)["input_ids"]])
        }
    text = processor.apply_chat_template(messages, tokenize=False)
    batch = _with_pillow_backend(processor)(
        text=[text],
        images=[list(pictures)] if pictures else None,
        add_special_tokens=recipe.encoder.adds_special_tokens(text),
        return_tensors="pt",
    )
    return {key: value.numpy() for key, value in batch.items()}


def _with_pillow_backend(processor: Any) -> Any:
    """The reference. The torchvision backend differs from it, and in old versions has no Lanczos filter."""
    images = processor.image_processor
    stock = type(images).__module__.startswith("transformers.")
    twin = getattr(sys.modules["transformers"], type(images).__name__ + "Pil", None) if stock else None
    if twin is None:
        return processor
    processor = copy.copy(processor)
    processor.image_processor = twin.__new__(twin)
    vars(processor.image_processor).update(vars(images))
    return processor


def _our_batch(recipe: Chat, segment: Segment, images: Sequence[EncodedImage]) -> dict[str, Any]:
    length = len(segment.ids)
    batch = recipe.batch([[segment]], length, 0)
    batch = {key: value if key == "image_grid_thw" else value[:, :length] for key, value in batch.items()}
    if images and recipe.pixels:
        import torch

        from gpucache.decode.engine import Engine
        from gpucache.decode.stream import SideStream
        from gpucache.decode.threads import Threads

        threads = Threads(SideStream(torch.device("cpu")), count=1)
        try:
            engine = Engine(recipe, recipe.pixels, threads, backend="cpu")
            tensors, futures = engine.start([images], torch.float32)
            for future in futures:
                future.result()
        finally:
            threads.shutdown()
        batch.update({key: tensor.numpy() for key, tensor in tensors.items()})
    return batch
