"""Tokenises a chunk's examples, and writes them to a shard of records."""

import contextlib
from collections.abc import Iterator

import numpy as np

from gpucache._numbers import Flags
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.errors import RowError
from gpucache.recipes.recipe import Recipe, Tokens
from gpucache.recipes.tasks.pretraining import PIECE_TOKENS, Text
from gpucache.sources.example import Example, Turn
from gpucache.store.index import SAMPLE, SLOT, SPAN, entries_of
from gpucache.store.parts import Failure, PartRecords, origin_of
from gpucache.store.records import RecordText, TokenIds, pack_record
from gpucache.store.shard_writer import ShardWriter


def write_records(job: Job, chunk: Chunk) -> PartRecords:
    failures, sample_rows = [], []
    columns = _IndexColumns()
    occurs = np.zeros(0, bool)  # by token ID
    with contextlib.closing(ShardWriter(job.out, "records", pack=True)) as shard:
        for row, example in enumerate(chunk.examples):
            tokens = encode(job.recipe, example)
            if isinstance(tokens, RowError):
                failures.append(Failure(row, tokens.kind, tokens.detail))
                continue
            assert isinstance(example, Example)
            source, number = origin_of(chunk.origins, row)
            for piece, turns in _pieces(job.recipe, tokens, example):
                ids = np.asarray(piece.ids)
                shard.add(pack_record(ids, RecordText(source, number, piece.prompt), turns))
                columns.add(piece, chunk.image_numbers[row])
                sample_rows.append(row)
                occurs = _marked(occurs, ids)
        sealed, samples = shard.finish(SAMPLE)

    samples["length"] = columns.lengths
    samples["slots"] = columns.slot_counts
    samples["spans"] = columns.span_counts
    starts, ends = np.array(columns.spans, np.int64).reshape(-1, 2).T
    return PartRecords(
        samples=samples,
        slots=entries_of(SLOT, len(columns.images), image=columns.images, position=columns.positions),
        spans=entries_of(SPAN, len(starts), start=starts, end=ends),
        sample_rows=sample_rows,
        failures=failures,
        token_ids=np.flatnonzero(occurs).tolist(),
        shard=sealed,
    )


def encode(recipe: Recipe, example: Example | RowError) -> Tokens | RowError:
    """The row's tokens, or why it is rejected."""
    if isinstance(example, RowError):
        return example
    try:
        tokens = recipe.encode(example)
        tokens = tokens._replace(ids=np.array(tokens.ids, np.uint32))
    except RowError as error:
        return error
    except Exception as error:  # a tokenizer is anyone's code, and one row must not end a long build
        return RowError("cannot be tokenised", f"{type(error).__name__}: {error}; change or remove the row")
    if len(tokens.slots) != len(example.images):
        return RowError(
            "marker mismatch", f"the recipe gave {len(tokens.slots)} slots for {len(example.images)} images"
        )
    if not isinstance(recipe, Text) and not any(end > max(start, 1) for start, end in tokens.spans):
        return RowError("nothing to learn from", "no token is supervised; add an answer or remove the row")
    return tokens


def _pieces(recipe: Recipe, tokens: Tokens, example: Example) -> Iterator[tuple[Tokens, tuple[Turn, ...]]]:
    length = len(tokens.ids)
    if not isinstance(recipe, Text) or length <= PIECE_TOKENS:
        yield tokens, example.turns
        return
    text = "".join(turn.text for turn in example.turns)
    for start in range(0, length, PIECE_TOKENS):
        ids = tokens.ids[start : start + PIECE_TOKENS]
        share = text[len(text) * start // length : len(text) * (start + len(ids)) // length]
        yield Tokens(ids, [(0, len(ids))]), (Turn("text", (share,)),)


class _IndexColumns:
    """What the index needs of the samples, gathered as lists because arrays are slow to grow."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.slot_counts: list[int] = []
        self.span_counts: list[int] = []
        self.images: list[int] = []
        self.positions: list[int] = []
        self.spans: list[object] = []

    def add(self, tokens: Tokens, image_numbers: list[int]) -> None:
        self.lengths.append(len(tokens.ids))
        self.slot_counts.append(len(tokens.slots))
        self.span_counts.append(len(tokens.spans))
        self.images += image_numbers
        self.positions.extend(tokens.slots)
        self.spans.extend(tokens.spans)


def _marked(occurs: Flags, ids: TokenIds) -> Flags:
    missing = int(ids.max()) + 1 - len(occurs)
    if missing > 0:
        occurs = np.pad(occurs, (0, missing))
    occurs[ids] = True
    return occurs
