"""Compares our batch of one example with the stock processor's."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gpucache.builder.images.check import StoredImage
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import upright_picture
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.expansion import expand_one
from gpucache.recipes.geometry import Pixels
from gpucache.recipes.processors import tokenizer_of
from gpucache.recipes.tokens import Segment, Tokens
from gpucache.recipes.visions.protocol import Vision
from gpucache.sources.example import Example

Arrays = dict[str, NDArray[Any]]
_TOKENS_SHOWN = 8


def difference_from_stock(
    recipe: TrainingRecipe,
    template: TemplateEncoder,
    example: Example,
    tokens: Tokens,
    stored: Sequence[StoredImage],
    tolerance: float,
) -> str | None:
    """The first difference, in words."""
    vision = recipe.vision
    images = [image.to_decode(recipe.geometry(*image.upright_size)) for image in stored]
    expansion = expand_one(tokens, [image.geometry for image in images], vision)
    (segment,) = recipe.task.cut(expansion).apply([tokens])
    pictures = [upright_picture(image) for image in images]
    if process := vision.batch_processor("the cache"):
        # It is the stock processor, but raises if it cannot find the answer.
        process([[segment]], [tokens.prompt], [pictures])
        return None

    theirs = _stock_batch(template, example, pictures, has_pixels=vision.pixels is not None)
    ours = _our_batch(recipe, _without_added_stops(segment, theirs["input_ids"][0], template), images)
    if missing := sorted(theirs.keys() - ours.keys() - {"token_type_ids"}):
        return f"its batch also has {missing}"
    if fault := _id_difference(ours["input_ids"][0].tolist(), theirs["input_ids"][0].tolist()):
        return fault
    for key in sorted(theirs.keys() & ours.keys()):
        if fault := _array_difference(key, ours[key], theirs[key], vision.pixels, tolerance):
            return fault
    return None


def _without_added_stops(segment: Segment, stock_ids: NDArray[Any], template: TemplateEncoder) -> Segment:
    """The one way in which our tokens may differ from the stock ones."""
    eos_id, theirs = tokenizer_of(template.processor).eos_token_id, stock_ids.tolist()
    kept: list[int] = []
    for place, token in enumerate(segment.ids.tolist()):
        if token != eos_id or theirs[len(kept) : len(kept) + 1] == [eos_id]:
            kept.append(place)
    return segment._replace(ids=segment.ids[kept], labels=segment.labels[kept])


def _id_difference(ours: list[int], theirs: list[int]) -> str | None:
    if ours == theirs:
        return None
    start = 0
    while ours[start : start + 1] == theirs[start : start + 1]:
        start += 1
    shown = slice(start, start + _TOKENS_SHOWN)
    return f"from token {start} on, ours are {ours[shown]} and its are {theirs[shown]}"


def _array_difference(
    key: str, ours: NDArray[Any], theirs: NDArray[Any], pixels: Pixels | None, tolerance: float
) -> str | None:
    if ours.shape != theirs.shape:
        return f"our {key} has the shape {ours.shape}, and its has {theirs.shape}"
    if pixels is None or key != pixels.key:
        return None if np.array_equal(ours, theirs) else f"{key} differs"
    levels = float(np.abs(ours - theirs).mean() * 255 * np.mean(pixels.std))
    return None if levels <= tolerance else f"{key} is off by {levels:.1f} levels of 255"


def _stock_batch(
    template: TemplateEncoder, example: Example, pictures: Sequence[Image.Image], *, has_pixels: bool
) -> Arrays:
    processor, text = template.processor, template.renderer.render(example.turns, example.variables)
    if not has_pixels:
        return {"input_ids": np.array([processor(text, add_special_tokens=False)["input_ids"]])}
    batch = _with_pillow_backend(processor)(
        text=[text],
        images=[list(pictures)] if pictures else None,
        add_special_tokens=template.adds_special_tokens(text),
        return_tensors="pt",
    )
    return {key: value.numpy() for key, value in batch.items()}


def _with_pillow_backend(processor: Any) -> Any:
    """The reference. The torchvision backend differs from it, and in old versions has no Lanczos filter."""
    kind = type(processor.image_processor)
    if not kind.__module__.startswith("transformers."):
        return processor
    pillow_kind = getattr(sys.modules["transformers"], kind.__name__ + "Pil", None)
    if pillow_kind is None:
        return processor
    twin = copy.copy(processor)
    twin.image_processor = pillow_kind.__new__(pillow_kind)
    vars(twin.image_processor).update(vars(processor.image_processor))
    return twin


def _our_batch(recipe: TrainingRecipe, segment: Segment, images: Sequence[EncodedImage]) -> Arrays:
    """Unpadded, as the stock one is. The vision's keys come after the trimming, so they follow it."""
    length = len(segment.ids)
    padded = recipe.task.batch([[segment]], length, 0)
    batch = recipe.vision.complete_batch(
        {key: value[:, :length] for key, value in padded.items()}, [[segment]]
    )
    if images:
        batch.update(_our_pixels(recipe.vision, images))
    return batch


def _our_pixels(vision: Vision, images: Sequence[EncodedImage]) -> Arrays:
    import torch

    from gpucache.decode.engine import Engine
    from gpucache.decode.stream import SideStream
    from gpucache.decode.threads import Threads

    threads = Threads(SideStream(torch.device("cpu")), count=1)
    try:
        tensors, futures = Engine(vision, threads, backend="cpu").start([images], torch.float32)
        for future in futures:
            future.result()
    finally:
        threads.shutdown()
    return {key: tensor.numpy() for key, tensor in tensors.items()}
