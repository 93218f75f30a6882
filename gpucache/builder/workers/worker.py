"""What a worker does, and what the coordinator needs of the place where workers run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from gpucache.builder.images.catalogue import Catalogue
from gpucache.builder.images.write import ImageWriter
from gpucache.builder.job import Job
from gpucache.builder.read.checks import Checks
from gpucache.builder.read.chunks import Chunk, PackedChunk
from gpucache.builder.read.media import MediaFinder
from gpucache.builder.read.pieces import ReadPiece, read_piece
from gpucache.builder.reuse.candidates import Candidate
from gpucache.builder.reuse.earlier_work import EarlierWork
from gpucache.builder.reuse.recheck import rechecked
from gpucache.builder.tokens.oddities import Oddities
from gpucache.builder.tokens.selfcheck import self_check
from gpucache.builder.tokens.write import write_records
from gpucache.errors import CacheError
from gpucache.sources.source import Source
from gpucache.store.files import File, seal
from gpucache.store.hashes import columns_hash
from gpucache.store.manifest import FORMAT_VERSION
from gpucache.store.parts import Part, PartImages, write_part


class Assignment(NamedTuple):
    chunk: PackedChunk
    candidates: list[Candidate]
    checks: Checks  # that no other chunk has passed, or is about to


class Outcome(NamedTuple):
    part: File
    checked: Checks = Checks.NONE
    image_bytes: int | None = None  # None if the chunk was found done


class Worker:
    """Made by the coordinator, and copied to each process."""

    def __init__(self, job: Job, provenance: str, catalogue: Catalogue | None) -> None:
        self._job = job
        self._provenance = provenance
        self._finder = MediaFinder(job)
        self._earlier = EarlierWork(job)
        self._images = ImageWriter(job, catalogue)
        self._oddities = Oddities(job.recipe)

    def read(self, piece: Source) -> ReadPiece:
        return read_piece(piece, self._finder, self._job.out)

    def take_on(self, assignment: Assignment) -> Outcome:
        """Does as much of a chunk as no earlier build has done."""
        out = self._job.out
        chunk = Chunk(assignment.chunk, self._finder.working_folder)
        match = self._earlier.matching_part(chunk, assignment.candidates)
        if match is None:
            checked = self_check(self._job, chunk, assignment.checks)
            return self.build(chunk)._replace(checked=checked)
        if match.part.format_version < FORMAT_VERSION:
            return Outcome(write_part(out, rechecked(self._job, chunk, match.part)))
        if match.part.columns not in (None, columns_hash(chunk.columns)):
            return self.build(chunk, match.part.images)
        return Outcome(write_part(out, match.part) if match.name is None else seal(out / match.name))

    def build(self, chunk: Chunk, images: PartImages | None = None) -> Outcome:
        """Writes a shard of images unless they are given, a shard of records, and the part."""
        part = Part(
            provenance=self._provenance,
            first_row=chunk.first_row,
            first_image=chunk.first_image,
            origins=chunk.origins,
            row_hashes=chunk.row_hashes,
            numbering=chunk.numbering,
            columns=columns_hash(chunk.columns),
            lookups=chunk.lookups,
            images=images or self._images.write(chunk),
            records=write_records(self._job, chunk, self._oddities),
        )
        return Outcome(write_part(self._job.out, part), image_bytes=sum(part.images.entries["size"].tolist()))


Task = Callable[[Worker], Any]  # it must pickle


class Executor(NamedTuple):
    submit: Callable[[Task], Future[Any]]
    workers: int


def worker_died(detail: object) -> CacheError:
    return CacheError(
        f"A worker died ({detail}), most often because memory ran out. Finished work is kept: run the same "
        "command again to resume, with fewer --workers if it recurs."
    )
