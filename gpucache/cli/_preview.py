"""A sample as the model gets it, in pieces that a terminal or a page can show."""

import codecs
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpucache.decode.jobs import EncodedImage
from gpucache.loading.samples.cached import Blocks, Samples
from gpucache.recipes.geometry import Geometry, Resize
from gpucache.recipes.recipe import IGNORE, Expansion, Recipe, Segment, Tokens
from gpucache.recipes.tasks.seq2seq import Seq2Seq
from gpucache.store.cache import Cache
from gpucache.store.index import scan
from gpucache.store.records import record_text


class Piece(NamedTuple):
    kind: Literal["context", "supervised", "image"]
    text: str


@dataclass(frozen=True)
class Preview:
    title: str
    pieces: list[Piece]
    images: list[EncodedImage]


@dataclass(frozen=True, kw_only=True)
class _AsStored(Recipe):
    """For caches whose recipe is not at hand: slots stay single tokens, and pictures keep their size."""

    def image_geometry(self, height: int, width: int) -> Geometry:
        return Geometry((Resize(height, width),), ((0, 1),))

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        return super().segment(tokens._replace(slots=()), ())._replace(geometries=geometries)


def previews(cache: Cache, samples: Samples | None, start: int, count: int) -> Iterator[Preview]:
    """The first `count` samples from position `start` on that the limits keep."""
    vocabulary, expanded = cache.vocabulary(), samples is not None
    samples = samples if samples is not None else Samples(cache, _AsStored())
    kept = (
        each[samples.measure(each).kept]
        for each in (start + numbers for numbers in scan(len(samples) - start))
    )
    for position in itertools.islice(itertools.chain.from_iterable(kept), count):
        positions = np.array([position])
        outline = samples.locate(positions)
        (item,) = samples.read(positions, outline)
        ids, labels = item["input_ids"], item["labels"]
        if isinstance(samples.recipe, Seq2Seq):
            ids, labels = np.concatenate([ids, labels]), np.concatenate([np.full_like(ids, IGNORE), labels])
        starts = Expansion(samples.recipe, outline).slot_start.tolist() if expanded else []
        folds = dict(zip(starts, item["images"], strict=False))
        origin = record_text(cache.records.read(outline.samples[:1])[0])
        title = (
            f"{'block' if isinstance(samples, Blocks) else 'sample'} {position} "
            f"({origin.source}, row {origin.row}): "
            f"{len(ids):,} tokens, {samples.recipe.count_supervised(item['labels']):,} supervised"
        )
        yield Preview(title, _pieces(ids.tolist(), labels.tolist(), folds, vocabulary), item["images"])


def _pieces(
    ids: list[int], labels: list[int], folds: Mapping[int, EncodedImage], vocabulary: Mapping[int, bytes]
) -> list[Piece]:
    # Incremental, because one character's bytes may lie in several tokens.
    decoder, pieces, at = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    while at < len(ids):
        if image := folds.get(at):
            view, tokens = image.geometry.views[0], len(image.geometry.ids)
            pieces.append(Piece("image", f"[image {view.width}x{view.height}: {tokens:,} tokens]"))
            at += tokens
            continue
        text = decoder.decode(vocabulary.get(ids[at], f"<{ids[at]}>".encode()))
        pieces.append(Piece("context" if labels[at] == IGNORE else "supervised", text))
        at += 1
    return [
        Piece(kind, "".join(each.text for each in run))
        for kind, run in itertools.groupby(pieces, lambda each: each.kind)
    ]
