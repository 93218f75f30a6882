"""What a worker does, and what the coordinator needs of the place where workers run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from gpucache.builder.images.catalogue import Catalogue
from gpucache.builder.images.write import ImageWriter
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.reuse.recheck import rechecked
from gpucache.builder.tokens.oddities import Oddities
from gpucache.builder.tokens.write import write_records
from gpucache.errors import CacheError
from gpucache.store.files import File
from gpucache.store.hashes import columns_hash
from gpucache.store.manifest import FORMAT_VERSION
from gpucache.store.parts import Part, write_part


class Worker:
    """Turns one chunk into a shard of images, a shard of records and a part. Returns the part's file."""

    def __init__(self, job: Job, provenance: str, catalogue: Catalogue | None) -> None:
        self._job = job
        self._provenance = provenance
        self._images = ImageWriter(job, catalogue)
        self._oddities = Oddities(job.recipe.encoder)

    def __call__(self, chunk: Chunk) -> File:
        earlier = chunk.earlier
        if earlier is not None and earlier.format_version < FORMAT_VERSION:
            return write_part(self._job.out, rechecked(self._job, chunk, earlier))
        part = Part(
            provenance=self._provenance,
            first_row=chunk.first_row,
            first_image=chunk.first_image,
            origins=chunk.origins,
            row_hashes=bytes(chunk.row_hashes),
            numbering=chunk.numbering,
            columns=columns_hash(chunk.columns),
            lookups=chunk.all_lookups(),
            images=self._images.write(chunk) if earlier is None else earlier.images,
            records=write_records(self._job, chunk, self._oddities),
        )
        return write_part(self._job.out, part)


class Executor(NamedTuple):
    submit: Callable[[Chunk], Future[File]]
    workers: int


def worker_died(detail: object) -> CacheError:
    return CacheError(
        f"A worker died ({detail}), most often because memory ran out. Finished work is kept: run the same "
        "command again to resume, with fewer --workers if it recurs."
    )
