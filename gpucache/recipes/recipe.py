"""The recipe protocol, with the defaults of a decoder-only model."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints
from gpucache.errors import OptionError, RowError, require_integers
from gpucache.recipes.geometry import Geometry, Pixels
from gpucache.sources.example import Example
from gpucache.store.index import IndexView

IGNORE = -100
_REMEMBERED_SIZES = 1 << 14

R = TypeVar("R", bound="Recipe")


class Tokens(NamedTuple):
    """An example's tokens, with one placeholder for each image."""

    ids: Sequence[int] | NDArray[Any]
    spans: Sequence[Sequence[int]]  # supervised [start, end) ranges, in order, holding no slot
    slots: Sequence[int] = ()  # where the placeholders are, in order
    prompt: str | None = None  # kept for a processor that runs at load time


class Segment(NamedTuple):
    """A sample as the model gets it. A row is one segment, or several when packed."""

    ids: Ints
    labels: Ints
    geometries: Sequence[Geometry] = ()
    attended: bool = True


class Sizes(NamedTuple):
    """For each sample, after images are expanded and limits applied."""

    length: Ints
    target_length: Ints  # of the labels, where they are a sequence of their own
    supervised: Ints  # the tokens that the loss is a mean over
    cells: Ints  # the vision tower's work
    kept: NDArray[np.bool_]
    cut: NDArray[np.bool_]

    def table(self) -> Ints:
        """As the plan takes them."""
        return np.stack([self.length, self.target_length, self.supervised, self.cells], axis=1)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Fields that are compared are stored in the manifest as JSON, and are all that training has."""

    name: ClassVar[str]
    limits: ClassVar[tuple[str, ...]] = ("max_length",)  # the fields that the loader may change
    tokens_before_slot: ClassVar[int] = 0  # that belong to the image, and must not end a row

    processor: Any = field(default=None, compare=False, repr=False)  # or a tokenizer; at build time only
    pad_id: int = 0
    max_length: int | None = None

    def encode(self, example: Example) -> Tokens:
        """Tokenise one example, or raise RowError to reject it."""
        raise NotImplementedError

    @property
    def pixels(self) -> Pixels | None:
        return None

    def image_geometry(self, height: int, width: int) -> Geometry:
        """What becomes of an upright picture of this size. Raise RowError to reject it."""
        raise RowError("unexpected image", "this model takes no images; use a vision-language model")

    def geometry(self, height: int, width: int) -> Geometry:
        """`image_geometry`, remembered."""
        known = self._geometries
        if (geometry := known.get((height, width))) is None:
            if len(known) >= _REMEMBERED_SIZES:
                known.clear()
            geometry = known[height, width] = self.image_geometry(height, width)
        return geometry

    @functools.cached_property
    def _geometries(self) -> dict[tuple[int, int], Geometry]:
        return {}

    @property
    def smallest_picture(self) -> tuple[int, int]:
        """The height and width that cost the fewest tokens."""
        return 64, 64

    def settings(self) -> dict[str, Any]:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.compare}
        settings: dict[str, Any] = json.loads(json.dumps(fields))
        return settings

    def limited(self: R, limits: Mapping[str, int | None]) -> R:
        given: dict[str, Any] = {name: value for name, value in limits.items() if value is not None}
        require_integers(1, **given)
        for name in given.keys() - self.limits:
            others = f"It takes {' and '.join(self.limits)}." if self.limits else "It takes no limits."
            raise OptionError(f"{name} does not apply to a cache of the recipe {self.name}. {others}")
        return dataclasses.replace(self, **{name: int(value) for name, value in given.items()})

    def keeps_all(self, built: "Recipe", safe_length: int) -> bool:
        """Whether it is certain, without a scan, that these limits leave no sample out."""
        if self.max_length is None:
            return True
        return (
            self.max_length >= safe_length and dataclasses.replace(self, max_length=built.max_length) == built
        )

    def measure(self, outline: IndexView) -> Sizes:
        """How long each sample is and whether it is kept, from the index alone."""
        expanded = Expansion(self, outline)
        limit = self.max_length or np.iinfo(np.int64).max
        # The first token is never predicted, because nothing comes before it.
        predicted = np.minimum(expanded.span_end, limit) - np.maximum(expanded.span_start, 1)
        supervised = per_sample(outline.span_owner, np.maximum(predicted, 0), len(outline))
        split = (expanded.slot_start - self.tokens_before_slot < limit) & (limit < expanded.slot_end)
        return Sizes(
            length=np.minimum(expanded.length, limit),
            target_length=np.zeros_like(supervised),
            supervised=supervised,
            cells=per_sample(outline.slot_owner, expanded.cells * (expanded.slot_end <= limit), len(outline)),
            kept=(supervised > 0) & (per_sample(outline.slot_owner, split, len(outline)) == 0),
            cut=expanded.length > limit,
        )

    def safe_length(self, outline: IndexView) -> int:
        """The least `max_length` from which on all of these samples are kept."""
        expanded = Expansion(self, outline)
        first_spans = np.flatnonzero(np.diff(outline.span_owner, prepend=-1))
        return int(max(expanded.slot_end.max(initial=2), expanded.span_start[first_spans].max(initial=0) + 1))

    def notes(self, outline: IndexView) -> dict[str, int]:
        """Counts for the build's summary."""
        return {}

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        """One kept sample, with its images expanded and its limits applied."""
        ids = np.array(tokens.ids, np.int64)
        labels = np.full(len(ids), IGNORE)
        for start, end in tokens.spans:
            labels[start:end] = ids[start:end]
        id_pieces, label_pieces, taken, length = [], [], 0, 0
        for slot, geometry in zip(tokens.slots, geometries, strict=True):
            if self.max_length is not None and length + slot - taken >= self.max_length:
                break
            image = geometry.ids
            id_pieces += [ids[taken:slot], image]
            label_pieces += [labels[taken:slot], np.full(len(image), IGNORE)]
            taken, length = slot + 1, length + slot - taken + len(image)
        if taken:
            ids = np.concatenate([*id_pieces, ids[taken:]])
            labels = np.concatenate([*label_pieces, labels[taken:]])
        return Segment(ids[: self.max_length], labels[: self.max_length], geometries[: len(id_pieces) // 2])

    def count_supervised(self, labels: Ints) -> int:
        return int((labels[1:] != IGNORE).sum())

    def dummy(self) -> Segment:
        """An image that makes the vision tower run, and that no real token sees."""
        geometry = self.geometry(*self.smallest_picture)
        return Segment(geometry.ids, np.full(len(geometry.ids), IGNORE), [geometry], attended=False)

    def batch(self, rows: Sequence[Sequence[Segment]], length: int, target_length: int) -> dict[str, Any]:
        """The model's arguments, pixels apart, for rows of at most these lengths."""
        width = padded_length(length, self.max_length)
        masks = [[np.full(len(each.ids), int(each.attended)) for each in row] for row in rows]
        return {
            "input_ids": pad_rows([[each.ids for each in row] for row in rows], width, self.pad_id),
            "attention_mask": pad_rows(masks, width, 0),
            "labels": pad_rows([[each.labels for each in row] for row in rows], width, IGNORE),
        }

    def require_packable(self) -> None:
        raise OptionError(f"pack=True is not safe with the recipe {self.name}. Use group_by_length=True.")

    def packed_batch(self, rows: Sequence[Sequence[Segment]], length: int) -> dict[str, Any]:
        raise NotImplementedError

    def canvas(self, cells_per_row: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """The pixel tensor's shape, and the cell at which each row's images begin."""
        assert self.pixels is not None
        starts = [0, *itertools.accumulate(cells_per_row)]
        return (starts.pop(), 3, *self.pixels.cell), starts


class Expansion:
    """Where slots and spans lie once every slot has grown to its image's tokens."""

    def __init__(self, recipe: Recipe, outline: IndexView) -> None:
        packed_sizes = outline.images["height"].astype(np.int64) << 32 | outline.images["width"]
        sizes, which = np.unique(packed_sizes, return_inverse=True)
        geometries = [recipe.geometry(size >> 32, size & 0xFFFFFFFF) for size in sizes.tolist()]
        pixels = recipe.pixels
        tokens = np.array([sum(count for _, count in each.tokens) for each in geometries], np.int64)[which]
        self.cells: Ints = np.array(
            [pixels.cells(*each.views) if pixels else 1 for each in geometries], np.int64
        )[which]

        grown = np.concatenate([[0], np.cumsum(tokens - 1)])
        slot_keys = outline.slot_owner << 32 | outline.slots["position"]
        grown_before_sample = grown[np.searchsorted(outline.slot_owner, np.arange(len(outline) + 1))]

        def moved(owner: Ints, position: Ints) -> Ints:
            slots_before = np.searchsorted(slot_keys, owner << 32 | position)
            return np.asarray(position + grown[slots_before] - grown_before_sample[owner])

        self.length: Ints = outline.samples["length"] + np.diff(grown_before_sample)
        self.slot_start = moved(outline.slot_owner, outline.slots["position"])
        self.slot_end = self.slot_start + tokens
        self.span_start = moved(outline.span_owner, outline.spans["start"])
        self.span_end = moved(outline.span_owner, outline.spans["end"])


def per_sample(owner: Ints, values: NDArray[Any], samples: int) -> Ints:
    return np.bincount(owner, values, samples).astype(np.int64)


def padded_length(longest: int, limit: int | None) -> int:
    """A multiple of 8, which tensor cores prefer, unless that would pass the limit."""
    rounded = -(-longest // 8) * 8
    return rounded if limit is None or longest > limit else min(rounded, limit)


def pad_rows(rows: Sequence[Sequence[Ints]], width: int, fill: int) -> Ints:
    """Each row's pieces end to end, padded on the right."""
    padded = np.full((len(rows), width), fill, np.int64)
    for target, pieces in zip(padded, rows, strict=True):
        start = 0
        for piece in pieces:
            target[start : start + len(piece)] = piece
            start += len(piece)
    return padded


def spans_of(labels: Ints) -> list[list[int]]:
    """The [start, end) ranges that are supervised."""
    spans: list[list[int]] = (
        np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False)).reshape(-1, 2).tolist()
    )
    return spans


def single_exchange(example: Example, recipe: str) -> tuple[str, str]:
    """The prompt and the response of an example that has nothing else."""
    roles = [turn.role for turn in example.turns]
    if roles != ["user", "assistant"]:
        raise RowError(
            "not one prompt and one response",
            f"{recipe} cannot take the turns {roles[:6]}; use --recipe chat",
        )
    return example.turns[0].text, example.turns[1].text


def pad_id_of(tokenizer: Any) -> int:
    """Padding is masked by position, so the end token serves where there is no pad token."""
    ids = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((int(each) for each in ids if each is not None), 0)
