"""Tokenises a chunk's examples, and writes them to a shard of records."""

import contextlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.tokens.oddities import Oddities
from gpucache.errors import RowError
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.encoders.turns import require_bearable_length, require_pair_or_not, require_plain
from gpucache.recipes.tasks.protocol import Turns
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.index import SAMPLE, SLOT, SPAN, entries_of
from gpucache.store.manifest import UNANSWERED_NOTE
from gpucache.store.parts import Counts, Failure, PartRecords, rows_of
from gpucache.store.prompts import PROMPT, Prompt
from gpucache.store.records import RecordText, TokenIds, pack_record
from gpucache.store.shard_writer import ShardWriter


class Record(NamedTuple):
    tokens: Tokens
    turns: Turns
    prompt: Prompt | None


def write_records(job: Job, chunk: Chunk, oddities: Oddities) -> PartRecords:
    failures, sample_rows = [], []
    columns = _IndexColumns()
    notes = Counter[str]()
    all_ids: list[TokenIds] = []
    with contextlib.closing(ShardWriter(job.out, "records", pack=True)) as shard:
        for row, (source, number) in enumerate(rows_of(chunk.origins)):
            example, kept_columns = chunk.rows[row].example, chunk.rows[row].columns
            records = encode(job.recipe, example, notes)
            if isinstance(records, RowError):
                failures.append(Failure(row, records.kind, records.detail))
                continue
            assert isinstance(example, Example)
            oddities.count_in_text(example, notes)
            for tokens, turns, prompt in records:
                ids = np.asarray(tokens.ids)
                text = RecordText(source, number, tokens.prompt)
                details = example.details(with_any_field=True)
                shard.add(pack_record(ids, text, turns, details, kept_columns, prompt))
                oddities.count_in_labels(tokens, ids, notes)
                columns.add(tokens, prompt, chunk.image_numbers[row])
                sample_rows.append(row)
                all_ids.append(ids)
        sealed, samples = shard.finish(SAMPLE)

    samples["length"] = columns.lengths
    samples["slots"] = columns.slot_counts
    samples["spans"] = columns.span_counts
    starts, ends = np.array(columns.spans, np.int64).reshape(-1, 2).T
    return PartRecords(
        samples=samples,
        slots=entries_of(SLOT, len(columns.images), image=columns.images, position=columns.positions),
        spans=entries_of(SPAN, len(starts), start=starts, end=ends),
        prompts=np.array(columns.prompts, PROMPT),
        sample_rows=np.array(sample_rows, np.uint32),
        failures=failures,
        token_ids=_distinct(all_ids),
        notes=dict(notes),
        shard=sealed,
    )


def encode(recipe: BuildRecipe, example: Example | RowError, notes: Counter[str]) -> list[Record] | RowError:
    """What to store of a row, or why it is rejected."""
    if isinstance(example, RowError):
        return example
    try:
        require_pair_or_not(example, wants_pair=recipe.encoder.takes_pairs)
        if not recipe.encoder.takes_details:
            require_plain(example, notes)
        if not recipe.encoder.takes_any_length:
            require_bearable_length(example)
        if example.unanswered:
            tokens, prompt = recipe.encoder.encode_question(example, notes)
        else:
            tokens, prompt = recipe.encoder.encode_with_prompt(example, notes)
        tokens = Tokens(np.array(tokens.ids, np.uint32), tokens.spans, tokens.slots, tokens.prompt)
        if len(tokens.slots) != len(example.images):
            detail = f"the recipe gave {len(tokens.slots)} slots for {len(example.images)} images"
            raise RowError("marker mismatch", detail)
        if example.unanswered:
            notes[UNANSWERED_NOTE] += 1
            return [Record(tokens, example.turns, prompt)]
        pieces = recipe.training.task.records(tokens, example.turns)
        return [Record(piece, turns, prompt) for piece, turns in pieces]
    except RowError as error:
        return error
    except Exception as error:  # a tokenizer is anyone's code, and one row must not end a long build
        return RowError("cannot be tokenised", f"{type(error).__name__}: {error}; change or remove the row")


class _IndexColumns:
    """What the index needs of the samples, gathered as lists because arrays are slow to grow."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.slot_counts: list[int] = []
        self.span_counts: list[int] = []
        self.images: list[int] = []
        self.positions: list[int] = []
        self.spans: list[object] = []
        self.prompts: list[tuple[int, int]] = []

    def add(self, tokens: Tokens, prompt: Prompt | None, image_numbers: list[int]) -> None:
        self.lengths.append(len(tokens.ids))
        self.slot_counts.append(len(tokens.slots))
        self.span_counts.append(len(tokens.spans))
        self.images += image_numbers
        self.positions.extend(tokens.slots)
        self.spans.extend(tokens.spans)
        if prompt is not None:
            self.prompts.append((prompt.length, len(prompt.slots)))


def _distinct(all_ids: list[TokenIds]) -> Counts:
    if not all_ids:
        return np.zeros(0, np.uint32)
    ids = np.concatenate(all_ids)
    occurs = np.zeros(int(ids.max()) + 1, bool)
    occurs[ids] = True
    return np.flatnonzero(occurs).astype(np.uint32)
