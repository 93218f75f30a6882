"""Finds out how a processor expands an image's placeholder."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from gpucache.errors import ModelError
from gpucache.recipes.chat.margins import Margins
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.chat.prompts import shared_start
from gpucache.recipes.chat.renderer import Renderer
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.learning.placeholders import Placeholders, token_keys
from gpucache.recipes.processors import media_tokens
from gpucache.recipes.visions.learned import LearnedVision
from gpucache.sources.example import Turn

_SIZES = ((48, 64), (480, 640), (1600, 400), (3000, 4000))


def learned_parts(processor: Any, options: ChatOptions) -> tuple[TemplateEncoder, LearnedVision]:
    """Raises if the processor does not work in the usual way. Only a trial tells that they are right."""
    tokenizer = processor.tokenizer
    added_ids = set(tokenizer.get_added_vocab().values())
    renderer = Renderer(options.applied_to(processor), options.template_options)
    with_image, without = (
        tokenizer.encode(renderer.render([Turn("user", parts)], {}), add_special_tokens=False)
        for parts in ((None, "Look."), ("Look.",))
    )
    placeholder = _placeholder(processor, with_image, without)
    slot_id, separator = tokenizer.convert_tokens_to_ids(placeholder), str(tokenizer.eos_token)

    bare = Placeholders(placeholder=placeholder, separator=separator)
    batches = [bare.call_on_size(processor, size) for size in _SIZES]
    expansions = [batch["input_ids"][0, 1:-1].tolist() for batch in batches]
    before = _leading(expansions[0], lambda token: token not in added_ids)
    after = _leading(reversed(expansions[0]), lambda token: token not in added_ids)[::-1]
    own_tokens = tokenizer.convert_ids_to_tokens(sorted(added_ids.intersection(itertools.chain(*expansions))))

    encoder = TemplateEncoder(
        processor,
        options,
        image_id=slot_id,
        reserved=[*media_tokens(processor), placeholder, *(token for token in own_tokens if token.strip())],
        margins=Margins(before=tokenizer.decode(before), after=tokenizer.decode(after)),
    )
    opening_ids, closing_ids = _written_around(slot_id, with_image, without, added_ids)
    vision = LearnedVision(
        processor=processor,
        processor_class=type(processor).__name__,
        placeholder=placeholder,
        separator=separator,
        margin_tokens=(len(before), len(after)),
        opening_ids=opening_ids,
        closing_ids=closing_ids,
        token_keys=token_keys(batches[0]),
        image_token_counts=[len(ids) for ids in expansions],
    )
    return encoder, vision


def _placeholder(processor: Any, with_image: list[int], without: list[int]) -> str:
    for token in media_tokens(processor):
        token_id = processor.tokenizer.convert_tokens_to_ids(token)
        if with_image.count(token_id) == 1 and token_id not in without:
            return token
    raise ModelError("The chat template writes none of the processor's tokens for an image.")


def _written_around(
    slot_id: int, with_image: list[int], without: list[int], added_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """The added tokens next to the slot that the template writes only for an image."""
    slot = with_image.index(slot_id)
    before_slot = with_image[shared_start(with_image, without) : slot]
    opening = _leading(reversed(before_slot), added_ids.__contains__)[::-1]
    return opening, _leading(with_image[slot + 1 :], added_ids.__contains__)


def _leading(ids: Iterable[int], is_wanted: Callable[[int], bool]) -> list[int]:
    return list(itertools.takewhile(is_wanted, ids))
