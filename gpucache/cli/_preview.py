"""A sample as the model gets it, in pieces that a terminal or a page can show."""

import codecs
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpucache.decode.jobs import EncodedImage
from gpucache.loading.samples.cached import CachedSamples
from gpucache.recipes.chat.prompts import shared_start
from gpucache.recipes.tokens import IGNORE, spans_of
from gpucache.store.index import scan
from gpucache.store.pairs import CHOSEN_HEADING, REJECTED_HEADING


class Piece(NamedTuple):
    kind: Literal["context", "supervised", "image"]
    text: str


@dataclass(frozen=True)
class Preview:
    title: str
    pieces: list[Piece]
    images: list[EncodedImage]


def previews(samples: CachedSamples, start: int, count: int) -> list[Preview]:
    """The first `count` samples from the ID `start` on that the limits keep."""
    vocabulary = samples.cache.vocabulary()
    return [
        _preview(samples, sample_id, vocabulary)
        for sample_id in itertools.islice(_kept(samples, start), count)
    ]


def _kept(samples: CachedSamples, start: int) -> Iterator[int]:
    for numbers in scan(len(samples) - start):
        sample_ids = start + numbers
        yield from sample_ids[samples.sizes(sample_ids).kept].tolist()


def _preview(samples: CachedSamples, sample_id: int, vocabulary: Mapping[int, bytes]) -> Preview:
    recipe, sample_ids = samples.recipe, np.array([sample_id])
    (sample,) = samples.locate(sample_ids)().checked()
    ids, labels = sample.segment.ids.tolist(), sample.segment.labels.tolist()
    if recipe.task.has_separate_target or recipe.task.generates:
        ids, labels = ids + labels, [IGNORE] * len(ids) + labels
    images_by_start = {}
    if sample.images and recipe.vision.knows_lengths:
        starts = recipe.expand(samples.view(sample_ids)).slot_start.tolist()
        images_by_start = dict(zip(starts, sample.images, strict=False))  # truncation may have dropped some

    origin = samples.origin(sample_id)
    noun = "block" if recipe.task.block_length else "sample"
    supervised = recipe.task.count_supervised(sample.segment.labels)
    title = f"{noun} {sample_id} ({origin.source}, row {origin.row}): "
    title += f"{len(ids):,} tokens, {supervised:,} supervised"
    if sample.rejected is None:
        return Preview(title, _pieces(ids, labels, images_by_start, vocabulary), sample.images)

    other_ids, other_labels = sample.rejected.ids.tolist(), sample.rejected.labels.tolist()
    shared = min(shared_start(ids, other_ids), spans_of(sample.segment.labels)[0][0])
    pieces = [
        *_pieces(ids[:shared], labels[:shared], images_by_start, vocabulary),
        Piece("context", CHOSEN_HEADING),
        *_pieces(ids[shared:], labels[shared:], {}, vocabulary),
        Piece("context", REJECTED_HEADING),
        *_pieces(other_ids[shared:], other_labels[shared:], {}, vocabulary),
    ]
    return Preview(f"{title}; {len(other_ids):,} tokens with the rejected answer", pieces, sample.images)


def _pieces(
    ids: list[int],
    labels: list[int],
    images_by_start: Mapping[int, EncodedImage],
    vocabulary: Mapping[int, bytes],
) -> list[Piece]:
    # Incremental, because one character's bytes may lie in several tokens.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = []
    place = 0
    while place < len(ids):
        if image := images_by_start.get(place):
            view, tokens = image.geometry.views[0], image.geometry.length
            pieces.append(Piece("image", f"[image {view.width}x{view.height}: {tokens:,} tokens]"))
            place += tokens
        else:
            text = decoder.decode(vocabulary.get(ids[place], f"<{ids[place]}>".encode()))
            pieces.append(Piece("context" if labels[place] == IGNORE else "supervised", text))
            place += 1
    return [
        Piece(kind, "".join(piece.text for piece in alike))
        for kind, alike in itertools.groupby(pieces, lambda piece: piece.kind)
    ]
