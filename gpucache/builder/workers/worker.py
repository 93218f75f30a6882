"""Turns one chunk into a shard of images, a shard of records and a part."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from gpucache.builder.images import fit
from gpucache.builder.images.check import Stored, check_image
from gpucache.builder.job import Job
from gpucache.builder.overlap import MOST_IN_FLIGHT, Overlapper
from gpucache.builder.parts import Part, Stamp, write_part
from gpucache.builder.read.chunks import Chunk, origin_of
from gpucache.builder.read.media import MISSING, UNREADABLE, Found, unreadable
from gpucache.decode.host_decoder import HostDecoder
from gpucache.errors import RowError
from gpucache.recipes.recipe import Recipe, Tokens
from gpucache.recipes.text import PIECE_TOKENS, Text
from gpucache.sources.example import Example, Turn
from gpucache.sources.storage import Storage
from gpucache.store.files import File
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN
from gpucache.store.records import pack_record
from gpucache.store.shard_writer import ShardWriter

RAW_BYTES, FIT_BYTES = "image bytes", "image bytes if fitted"
_READ_AHEAD_BYTES = 64 << 20


class Worker:
    def __init__(self, job: Job, settings: str) -> None:
        self._job = job
        self._settings = settings
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()

    def __call__(self, chunk: Chunk) -> File:
        part = Part(
            settings=self._settings,
            first_row=chunk.first_row,
            first_image=chunk.first_image,
            origins=chunk.origins,
            row_hashes=bytes(chunk.row_hashes),
            numbering=chunk.numbering,
        )
        self._write_images(chunk, part)
        self._write_records(chunk, part)
        return write_part(self._job.out, part)

    def _write_images(self, chunk: Chunk, part: Part) -> None:
        rows, stored_at, notes = np.zeros(len(chunk.images), IMAGE), [], collections.Counter[str]()
        pixels = self._job.recipe.pixels
        backend = HostDecoder(pixels.filter) if pixels and self._job.images.store == "fit" else None
        mean_size = sum(image.size for image in chunk.images) // max(1, len(chunk.images))
        in_flight = max(4, min(MOST_IN_FLIGHT, _READ_AHEAD_BYTES // max(1, mean_size)))
        contents = self._overlapper.map(self._read, chunk.images, in_flight)
        with contextlib.closing(ShardWriter(self._job.out, "images", pack=False)) as shard:
            for place, (found, content) in enumerate(zip(chunk.images, contents, strict=True)):
                digest = None if isinstance(content, RowError) else xxhash.xxh3_64_intdigest(content)
                retry = isinstance(content, RowError) and content.kind in (MISSING, UNREADABLE)
                part.stamps.append(Stamp(found.locations, found.size, found.version, digest, retry))
                result = (
                    content
                    if isinstance(content, RowError)
                    else self._prepare(found, content, backend, notes)
                )
                if isinstance(result, RowError):
                    part.image_errors.append((chunk.first_image + place, result.kind, result.detail))
                    continue
                size, stored = result
                shard.add(stored.content)
                stored_at.append((place, (*size, stored.height, stored.width, stored.orientation)))
            part.image_shard, ranges = shard.finish()
        for (place, sizes), byte_range in zip(stored_at, ranges, strict=True):
            rows[place] = (0, *byte_range, *sizes)
        part.tables["images"], part.notes = rows.tobytes(), dict(notes)

    def _read(self, found: Found) -> bytes | RowError:
        most = self._job.images.max_image_bytes
        if found.error is not None:
            return found.error
        try:
            if found.size <= most:
                content = (
                    self._storage.read(found.locations[0], most) if found.content is None else found.content
                )
                if len(content) <= most:
                    return content
        except OSError as failure:
            return unreadable(found.locations[0], failure)
        return RowError("image too large", f"{_name(found)} is over {most:,} bytes; raise --max-image-bytes")

    def _prepare(
        self, found: Found, content: bytes, backend: HostDecoder | None, notes: collections.Counter[str]
    ) -> tuple[tuple[int, int], Stored] | RowError:
        """The picture's upright size, and what to store."""
        try:
            stored = check_image(content, self._job.images)
            size = stored.upright_size
            geometry = self._job.recipe.geometry(*size)
        except RowError as error:
            remedy = "" if ";" in error.detail else "; replace the image or remove the row"
            return RowError(error.kind, f"{_name(found)}: {error.detail}{remedy}")
        notes[RAW_BYTES] += len(stored.content)
        notes[FIT_BYTES] += fit.estimated_bytes(stored, geometry)
        stored = stored if backend is None else fit.shrink(stored, geometry, backend)
        for note in stored.notes:
            notes[note] += 1
        return size, stored

    def _write_records(self, chunk: Chunk, part: Part) -> None:
        counts: list[tuple[int, int, int]] = []
        slots: list[tuple[int, int]] = []
        spans: list[tuple[int, ...]] = []
        used = np.zeros(0, bool)
        with contextlib.closing(ShardWriter(self._job.out, "records", pack=True)) as shard:
            for row, (example, numbers) in enumerate(zip(chunk.examples, chunk.numbers, strict=True)):
                tokens = example if isinstance(example, RowError) else encode(self._job.recipe, example)
                if isinstance(tokens, RowError):
                    part.row_errors.append((row, tokens.kind, tokens.detail))
                    continue
                assert isinstance(example, Example)
                source, number = origin_of(chunk.origins, row)
                origin = {"source": source.encode("utf-8", "replace").decode(), "row": number}
                for piece, turns in _pieces(self._job.recipe, tokens, example):
                    ids = np.asarray(piece.ids)
                    shard.add(pack_record(ids, {**origin, "turns": turns, "prompt": piece.prompt}))
                    used = _mark(used, ids)
                    counts.append((len(ids), len(piece.slots), len(piece.spans)))
                    slots += zip(numbers, piece.slots, strict=True)
                    spans += map(tuple, piece.spans)
                    part.sample_rows.append(row)
            part.record_shard, ranges = shard.finish()
        samples = [(0, *byte_range, 0, 0, 0, 0, *own) for byte_range, own in zip(ranges, counts, strict=True)]
        for name, rows, dtype in (
            ("samples", samples, SAMPLE),
            ("slots", slots, SLOT),
            ("spans", spans, SPAN),
        ):
            part.tables[name] = np.array(rows, dtype).tobytes()
        part.token_ids = np.flatnonzero(used).tolist()


def encode(recipe: Recipe, example: Example) -> Tokens | RowError:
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


def _mark(used: Any, ids: Any) -> Any:
    if (needed := int(ids.max()) + 1) > len(used):
        used = np.pad(used, (0, needed - len(used)))
    used[ids] = True
    return used


def _name(found: Found) -> str:
    return found.locations[0] if found.locations else "the embedded image"
