"""Reads a chunk's new images, checks each, and writes them to a shard."""

import collections
import contextlib

import numpy as np

from gpucache._numbers import clamp
from gpucache.builder.images import fit
from gpucache.builder.images.check import OUT_OF_MEMORY, UNSUPPORTED, StoredImage, check_image
from gpucache.builder.job import Job
from gpucache.builder.overlap import MOST_IN_FLIGHT, Overlapper
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.read.media import MISSING, UNREADABLE, ImageFile, unreadable
from gpucache.decode.host_decoder import HostDecoder
from gpucache.errors import RowError
from gpucache.sources.storage import Storage
from gpucache.store.hashes import image_hash
from gpucache.store.index import IMAGE
from gpucache.store.manifest import FITTED_BYTES_NOTE, RAW_BYTES_NOTE
from gpucache.store.parts import Failure, ImageStamp, PartImages
from gpucache.store.shard_writer import ShardWriter

_READ_AHEAD_BYTES = 64 << 20
_FEWEST_IN_FLIGHT = 4
_SIZE_COLUMNS = ("height", "width", "stored_height", "stored_width", "orientation")


class ImageWriter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()

    def write(self, chunk: Chunk) -> PartImages:
        files = chunk.new_images
        mean_size = sum(file.size for file in files) // max(1, len(files))
        in_flight = clamp(_READ_AHEAD_BYTES // max(1, mean_size), _FEWEST_IN_FLIGHT, MOST_IN_FLIGHT)
        contents = self._overlapper.map(self._read, files, in_flight)
        pixels = self._job.recipe.training.vision.pixels
        shrinker = HostDecoder(pixels.filter) if pixels and self._job.images.store == "fit" else None

        stamps, failures, sizes = [], [], []
        notes = collections.Counter[str]()
        accepted = np.zeros(len(files), bool)
        with contextlib.closing(ShardWriter(self._job.out, "images", pack=False)) as shard:
            for place, (file, content) in enumerate(zip(files, contents, strict=True)):
                stamps.append(_stamp(file, content))
                try:
                    original, stored = self._prepare(file, content, shrinker, notes)
                except RowError as error:
                    if error.kind in (UNSUPPORTED, OUT_OF_MEMORY):
                        stamps[-1] = stamps[-1]._replace(retry=True)
                    failures.append(Failure(chunk.first_image + place, error.kind, error.detail))
                    continue
                shard.add(stored.content)
                accepted[place] = True
                sizes.append((*original.upright_size, stored.height, stored.width, stored.orientation))
            sealed, written = shard.finish(IMAGE)

        for column, values in zip(_SIZE_COLUMNS, zip(*sizes, strict=True), strict=False):
            written[column] = values
        entries = np.zeros(len(files), IMAGE)  # a rejected image keeps its number, with a size of 0
        entries[accepted] = written
        return PartImages(stamps=stamps, entries=entries, failures=failures, notes=dict(notes), shard=sealed)

    def _read(self, file: ImageFile) -> bytes | RowError:
        """Errors are returned, because one would end the map that this runs in."""
        most = self._job.images.max_image_bytes
        if file.error is not None:
            return file.error
        if file.size <= most:
            try:
                content = self._storage.read(file.location, most) if file.content is None else file.content
            except OSError as failure:
                return unreadable(file.location, failure)
            if len(content) <= most:
                return content
        return RowError("image too large", f"{_name(file)} is over {most:,} bytes; raise --max-image-bytes")

    def _prepare(
        self,
        file: ImageFile,
        content: bytes | RowError,
        shrinker: HostDecoder | None,
        notes: collections.Counter[str],
    ) -> tuple[StoredImage, StoredImage]:
        """The image at its own size, and as it is to be stored."""
        if isinstance(content, RowError):
            raise content
        try:
            original = check_image(content, self._job.images)
            geometry = self._job.recipe.training.geometry(*original.upright_size)
        except RowError as error:
            has_remedy = ";" in error.detail
            remedy = "" if has_remedy else "; replace the image or remove the row"
            raise RowError(error.kind, f"{_name(file)}: {error.detail}{remedy}") from None
        stored = original if shrinker is None else fit.shrink(original, geometry, shrinker)
        notes[RAW_BYTES_NOTE] += len(original.content)
        notes[FITTED_BYTES_NOTE] += fit.estimated_bytes(original, geometry)
        for note in stored.notes:
            notes[note] += 1
        return original, stored


def _stamp(file: ImageFile, content: bytes | RowError) -> ImageStamp:
    if isinstance(content, RowError):
        retry = content.kind in (MISSING, UNREADABLE)
        return ImageStamp(file.locations, file.size, file.version, hash=None, retry=retry)
    return ImageStamp(file.locations, file.size, file.version, hash=image_hash(content), retry=False)


def _name(file: ImageFile) -> str:
    return file.location or "the embedded image"
