"""Compares our batch of one example with the stock processor's."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gpucache.builder.images.check import StoredImage
from gpucache.builder.tokens.original import stock_texts
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.pictures import upright_picture
from gpucache.errors import ModelError
from gpucache.recipes.chat import audit
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.encoders.turns import all_but, supervised_turns
from gpucache.recipes.expansion import expand_one
from gpucache.recipes.geometry import Pixels
from gpucache.recipes.learning.placeholders import token_keys
from gpucache.recipes.processors import has_images, tokenizer_of
from gpucache.recipes.tokens import Segment, Tokens, spans_of
from gpucache.recipes.visions.protocol import Vision
from gpucache.sources.example import Example

Arrays = dict[str, NDArray[Any]]
_TOKENS_SHOWN = 8
_CHARACTERS_SHOWN = 60


class Case(NamedTuple):
    where: str
    example: Example
    images: Sequence[StoredImage]
    tolerance: float
    original: Mapping[Any, Any]  # the row, if it is at hand


def difference_in_text(
    recipe: TrainingRecipe, template: TemplateEncoder, case: Case, tokens: Tokens
) -> str | None:
    """The first in what the template writes or in what is supervised, in words."""
    example = case.example
    text = template.renderer.render(example.turns, example.variables)
    stock = stock_texts(template.renderer, case.original, example)
    if stock and text not in stock:
        start = len(os.path.commonprefix([text, stock[0]]))  # noqa: RUF071
        shown = slice(start, start + _CHARACTERS_SHOWN)
        return f"of the row as it stands it writes {stock[0][shown]!r} where we have {text[shown]!r}"
    segment, _ = _as_loaded(recipe, case, tokens)
    return _label_fault(template, example, segment)


def difference_in_batch(
    recipe: TrainingRecipe, template: TemplateEncoder, case: Case, tokens: Tokens
) -> str | None:
    """The first in the IDs, the pixels or any other key, in words."""
    vision, tolerance = recipe.vision, case.tolerance
    text = template.renderer.render(case.example.turns, case.example.variables)
    segment, images = _as_loaded(recipe, case, tokens)
    pictures = [upright_picture(image) for image in images]
    if process := vision.batch_processor("the cache"):
        # It is the stock processor, but raises if it cannot find the answer.
        with _blaming_the_processor(template, case):
            process([[segment]], [tokens.prompt], [pictures])
        return None

    with _blaming_the_processor(template, case):
        theirs = _stock_batch(template, text, pictures, has_pixels=vision.pixels is not None)
    ours = _our_batch(recipe, _without_added_stops(segment, theirs["input_ids"][0], template), images)
    if missing := sorted(theirs.keys() - ours.keys() - {"token_type_ids"}):
        return f"its batch also has {missing}"
    if fault := _id_difference(ours["input_ids"][0].tolist(), theirs["input_ids"][0].tolist()):
        return fault
    for key in sorted(theirs.keys() & ours.keys()):
        if fault := _array_difference(key, ours[key], theirs[key], vision.pixels, tolerance):
            return fault
    return None


def _as_loaded(recipe: TrainingRecipe, case: Case, tokens: Tokens) -> tuple[Segment, list[EncodedImage]]:
    images = [image.to_decode(recipe.geometry(*image.upright_size)) for image in case.images]
    expansion = expand_one(tokens, [image.geometry for image in images], recipe.vision)
    (segment,) = recipe.task.cut(expansion).apply([tokens.ids])
    return segment, images


@contextlib.contextmanager
def _blaming_the_processor(template: TemplateEncoder, case: Case) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # a processor is anyone's code
        raise ModelError(
            f"{case.where}: {type(template.processor).__name__} cannot take it ({error!r}). "
            "Change the row or the --chat-template to suit it."
        ) from error


def _label_fault(template: TemplateEncoder, example: Example, segment: Segment) -> str | None:
    """From the sample as the model gets it, decoded, and so by neither offsets nor marks."""
    if template.options.train_on == "all":
        return None
    tokenizer = tokenizer_of(template.processor)

    def decoded(ids: Sequence[int]) -> str:
        return "".join(tokenizer.decode(ids, clean_up_tokenization_spaces=False).split())

    def as_decoded(text: str | None) -> str | None:
        """Tokenising may change case or accents, or lose characters."""
        return text and decoded(tokenizer.encode(text, add_special_tokens=False))

    ids, spans = segment.ids.tolist(), [(start, end) for start, end in spans_of(segment.labels)]
    wanted = supervised_turns(example, template.options.train_on)
    if len(spans) != len(wanted):
        # A call may have been left out, and answers may adjoin.
        has_reason = any(example.turns[turn].tool_calls or turn - 1 in wanted for turn in wanted)
        return None if has_reason else f"our labels are {len(spans)} stretches, for {len(wanted)} answers"
    turns = [turn._replace(parts=tuple(map(as_decoded, turn.parts))) for turn in example.turns]
    answers = [decoded(ids[start:end]) for start, end in spans]
    contexts = [decoded(ids[start:end]) for start, end in all_but(spans, len(ids))]
    return audit.fault_in_labels(turns, audit.Labelled(wanted, answers, contexts))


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
    ours -= theirs  # in place: for a tiled picture, fresh memory would cost as much as the processor does
    levels = float(np.abs(ours, out=ours).mean() * 255 * np.mean(pixels.std))
    return None if levels <= tolerance else f"{key} is off by {levels:.1f} levels of 255"


def _stock_batch(
    template: TemplateEncoder, text: str, pictures: Sequence[Image.Image], *, has_pixels: bool
) -> Arrays:
    """Without pixels of ours to compare, it has only the keys that follow the tokens."""
    processor = template.processor
    if not has_images(processor):
        return {"input_ids": np.array([processor(text, add_special_tokens=False)["input_ids"]])}
    batch = (with_pillow_backend(processor) if has_pixels else processor)(
        text=[text],
        images=[list(pictures)] if pictures else None,
        add_special_tokens=template.adds_special_tokens(text),
        return_tensors="pt",
    )
    keys = list(batch) if has_pixels else ["input_ids", *token_keys(batch)]
    return {key: batch[key].numpy() for key in keys}


def with_pillow_backend(processor: Any) -> Any:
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
    if images and recipe.vision.pixels:
        batch.update(_our_pixels(recipe.vision, images))
    return batch


def _our_pixels(vision: Vision, images: Sequence[EncodedImage]) -> Arrays:
    import torch

    from gpucache.decode.engine import Engine
    from gpucache.decode.stream import SideStream
    from gpucache.decode.threads import Threads

    threads = Threads(SideStream(torch.device("cpu")), count=1)
    try:
        engine = Engine(vision, threads, backend="cpu")
        tensors, futures = engine.start(engine.prepare([images]), torch.float32)
        for future in futures:
            future.result()
    finally:
        threads.shutdown()
    return {key: tensor.numpy() for key, tensor in tensors.items()}
