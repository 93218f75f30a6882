"""Reads a chunk's new images, checks each, and writes them to a shard, unless an earlier cache has them."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpucache._numbers import clamp
from gpucache.builder.images import fit, pixels
from gpucache.builder.images.catalogue import Catalogue, KnownImage, Lookup, content_key, file_key
from gpucache.builder.images.check import OUT_OF_MEMORY, UNSUPPORTED, StoredImage, check_image
from gpucache.builder.images.stores import STORES, is_original
from gpucache.builder.job import Job
from gpucache.builder.overlap import MOST_IN_FLIGHT, Overlapper
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.read.media import MISSING, UNREADABLE, ImageFile, unreadable
from gpucache.decode.host_decoder import HostDecoder
from gpucache.errors import DataError, RowError
from gpucache.recipes.geometry import Geometry
from gpucache.sources.storage import Storage
from gpucache.store.hashes import image_hash
from gpucache.store.index import IMAGE
from gpucache.store.manifest import FITTED_BYTES_NOTE, PIXEL_BYTES_NOTE, RAW_BYTES_NOTE
from gpucache.store.parts import Failure, ImageShard, PartImages, hashes_in
from gpucache.store.shard_reader import ShardReader
from gpucache.store.shard_writer import ShardWriter
from gpucache.store.stamps import ImageStamp, Stamps
from gpucache.store.table import Entries

_READ_AHEAD_BYTES = 64 << 20
_FEWEST_IN_FLIGHT = 4
_SIZE_COLUMNS = ["height", "width", "stored_height", "stored_width", "orientation"]
_MAY_PASS = (MISSING, UNREADABLE, UNSUPPORTED, OUT_OF_MEMORY)


class _Prepared(NamedTuple):
    upright_size: tuple[int, int]  # of the original
    raw_bytes: int
    stored: StoredImage  # with no content if it stays where it is
    kept: KnownImage | None


class ImageWriter:
    def __init__(self, job: Job, catalogue: Catalogue | None) -> None:
        self._job = job
        self._catalogue = catalogue
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()
        self._store = STORES[job.images.store]

    def write(self, chunk: Chunk) -> PartImages:
        files = chunk.new_images
        layout = self._job.recipe.training.vision.pixels
        decoder = HostDecoder(layout.filter) if layout and self._job.images.store != "raw" else None
        stamps, failures, written_places = [], [], []
        entries = np.zeros(len(files), IMAGE)  # a rejected image keeps its number, with a size of 0
        shards: dict[ImageShard, int] = {}
        notes = collections.Counter[str]()
        noted = collections.defaultdict(list)
        with contextlib.closing(ShardWriter(self._job.out, "images", pack=False)) as shard:
            for place, (file, found_hash, found) in enumerate(self._found(files)):
                stamps.append(ImageStamp(file.locations, file.size, file.version, found_hash, retry=False))
                try:
                    image = self._prepare(file, found, decoder)
                except RowError as error:
                    stamps[-1] = stamps[-1]._replace(retry=error.kind in _MAY_PASS)
                    failures.append(Failure(chunk.first_image + place, error.kind, error.detail))
                    continue
                stored = image.stored
                if image.kept is None:
                    shard.add(stored.content)
                    written_places.append(place)
                    entries[_SIZE_COLUMNS][place] = (
                        *image.upright_size,
                        stored.height,
                        stored.width,
                        stored.orientation,
                    )
                else:
                    entries[place] = image.kept.entry[0]
                    entries["shard"][place] = shards.setdefault(image.kept.shard, len(shards))
                notes[RAW_BYTES_NOTE] += image.raw_bytes
                geometry = self._geometry(image.upright_size)
                notes[FITTED_BYTES_NOTE] += fit.estimated_bytes(image.upright_size, image.raw_bytes, geometry)
                notes[PIXEL_BYTES_NOTE] += pixels.stored_bytes(image.upright_size, geometry)
                for note in stored.notes:
                    notes[note] += 1
                    noted[note].append(place)
            sealed, written = shard.finish(IMAGE)

        if sealed is not None:
            written["shard"] = len(shards)
            for column in ("shard", "size", "offset", "checksum"):
                entries[column][written_places] = written[column]
            shards[ImageShard(sealed, int(written["size"].sum(dtype=np.int64)))] = len(shards)
        sizes = set(entries[entries["size"] > 0][["height", "width"]].tolist())
        return PartImages(
            stamps=Stamps.of(stamps),
            hashes=hashes_in(stamps),
            entries=entries,
            failures=failures,
            notes=dict(notes),
            noted=dict(noted),
            shards=list(shards),
            expansions=self._job.recipe.training.vision.expansions_of(sizes).pack(),
        )

    def _found(
        self, files: list[ImageFile]
    ) -> Iterator[tuple[ImageFile, int | None, bytes | KnownImage | RowError]]:
        """Each file, its hash, and what is known of it or else its content."""
        mean_size = sum(file.size for file in files) // max(1, len(files))
        in_flight = clamp(_READ_AHEAD_BYTES // max(1, mean_size), _FEWEST_IN_FLIGHT, MOST_IN_FLIGHT)
        with self._catalogue.opened() if self._catalogue else contextlib.nullcontext(Lookup()) as lookup:
            untouched = [self._untouched(file, lookup) for file in files]
            unknown = (file for file, known in zip(files, untouched, strict=True) if known is None)
            contents = self._overlapper.map(self._read, unknown, in_flight)
            for file, known in zip(files, untouched, strict=True):
                found = known or next(contents)
                if isinstance(found, bytes):
                    found_hash = image_hash(found)
                    yield file, found_hash, self._usable(lookup.find(content_key(found_hash))) or found
                else:
                    yield file, None if known is None else known.hash, found

    def _untouched(self, file: ImageFile, lookup: Lookup) -> KnownImage | None:
        if file.cached_hash is None:
            if self._catalogue is None or file.error is not None or not file.version:
                return None
            return self._usable(lookup.find(file_key(file.location, file.size, file.version)))
        known = self._usable(lookup.find(content_key(file.cached_hash)))
        if known is None:
            sources = self._catalogue.shrunk_sources if self._catalogue else []
            raise DataError(
                "The source cache's images were made for another store, model or max_pixels: "
                f"{'; '.join(sources)}. For a model of the same sizes, pass those options too. Otherwise "
                "build from the original files, or from a cache with --store raw."
            )
        return known

    def _usable(self, known: KnownImage | None) -> KnownImage | None:
        """An image that was converted serves only where it would be converted in just that way."""
        if known is None:
            return None
        upright_size, stored = _sizes_in(known.entry, known.notes)
        if is_original(stored, upright_size):
            return known
        layout = self._job.recipe.training.vision.pixels
        if not (layout and self._catalogue) or self._catalogue.filter not in (None, layout.filter):
            return None
        with contextlib.suppress(RowError):
            if self._store.is_final(stored, upright_size, self._geometry(upright_size)):
                return known
        return None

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
        self, file: ImageFile, found: bytes | KnownImage | RowError, decoder: HostDecoder | None
    ) -> _Prepared:
        if isinstance(found, RowError):
            raise found
        try:
            if isinstance(found, bytes):
                stored = check_image(found, self._job.images)
                image = _Prepared(stored.upright_size, len(stored.content), stored, kept=None)
            else:
                upright_size, stored = _sizes_in(found.entry, found.notes)
                raw_bytes = int(found.entry["size"][0]) if is_original(stored, upright_size) else file.size
                image = _Prepared(upright_size, raw_bytes, stored, kept=found)
            geometry = self._geometry(image.upright_size)
        except RowError as error:
            has_remedy = ";" in error.detail
            remedy = "" if has_remedy else "; replace the image or remove the row"
            raise RowError(error.kind, f"{_name(file)}: {error.detail}{remedy}") from None
        if decoder is None or self._store.is_final(stored, image.upright_size, geometry):
            return image
        if image.kept is not None:
            stored = stored._replace(content=self._content_of(image.kept))
        converted = self._store.convert(stored, geometry, decoder)
        return image if converted is stored else image._replace(stored=converted, kept=None)

    def _content_of(self, known: KnownImage) -> bytes:
        entry = known.entry.copy()
        entry["shard"] = 0
        (content,) = ShardReader(self._job.out, [known.shard.file]).read(entry)
        return content.tobytes()

    def _geometry(self, upright_size: tuple[int, int]) -> Geometry:
        return self._job.recipe.training.geometry(*upright_size)


def _sizes_in(entry: Entries, notes: tuple[str, ...]) -> tuple[tuple[int, int], StoredImage]:
    """The original's upright size, and the stored image without its content."""
    ((*_, height, width, stored_height, stored_width, orientation),) = entry.tolist()
    return (height, width), StoredImage(b"", stored_height, stored_width, orientation, notes)


def _name(file: ImageFile) -> str:
    return file.location or ("the embedded image" if file.cached_hash is None else "the cached image")
