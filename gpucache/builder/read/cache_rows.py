"""A cache as a source. Its records hold their whole examples, so no file that it was built from is needed."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gpucache._iterators import in_lists
from gpucache.builder.read.factory_examples import from_factory
from gpucache.errors import OptionError
from gpucache.recipes.registry import describe_name
from gpucache.sources.example import Example, Turn, with_details
from gpucache.sources.reader import ReadRow
from gpucache.sources.source import ReadOptions, Source
from gpucache.store.cache import Cache
from gpucache.store.index import scan
from gpucache.store.manifest import MANIFEST, MARKER, read_manifest
from gpucache.store.parts import Hashes, read_part
from gpucache.store.records import record_columns, record_example, record_text

_RECORDS_AT_ONCE = 256
_SCHEMA_OF_RECIPE = {"text": "text", "visualglm": "visualglm", "seq2seq": "pair"}


class CachedImage(str):
    """Names an image of a cache by its number there, the hash of its original, and its stored size."""

    __slots__ = ()

    @property
    def hash(self) -> int:
        return int(self.split()[1])

    @property
    def size(self) -> int:
        return int(self.split()[2])


def is_cache(location: object) -> bool:
    if not isinstance(location, str | os.PathLike):
        return False
    folder = Path(location).expanduser()
    if (folder / MARKER).exists():
        return True
    # One that was copied without its hidden files.
    return (folder / MANIFEST).is_file() and any(folder.glob("samples-*.index"))


class CacheSource(Source):
    def __init__(self, name: str, options: ReadOptions) -> None:
        folder = Path(name).expanduser().absolute()
        self.cache = Cache(folder, read_manifest(folder))
        manifest = self.cache.manifest
        if options.naming.names_any_key:
            raise OptionError(
                f"{name} is a cache, whose rows have been read. Leave out the options on columns."
            )
        stamp = " ".join([manifest.identity, *(shard.checksum for shard in manifest.record_shards)])
        super().__init__(name, str(folder), options, size=manifest.samples, stamp=stamp)
        self._origins: dict[str, Source] = {}
        if manifest.format_version == 1:
            self.remarks.append(
                f"Warning: {name} is of format 1, whose release misread some kinds of row (see "
                "docs/labels.md), and they stay so here. If it has any, build from their files instead."
            )

    def read(self) -> Iterator[ReadRow]:
        """Each example under the name and the number of the row that it first came from."""
        for done, row in enumerate(_joined_pieces(self._records()), 1):
            self.progress = min(1.0, done / self.size)
            yield self._as_from_any_source(row)

    def _as_from_any_source(self, row: ReadRow) -> ReadRow:
        assert isinstance(row.example, Example)
        if len(row.example.images) > self.options.max_images:
            return row._replace(example=self.options.too_many_images(len(row.example.images)))
        manifest = self.cache.manifest
        if describe_name(manifest.recipe)[0] != "llamafactory":
            return row
        stage = manifest.policies["processor_options"]["stage"]
        return row._replace(example=from_factory(row.example, stage, self.notes))

    def _records(self) -> Iterator[ReadRow]:
        cache, hashes = self.cache, self._image_hashes()
        usual_schema = _SCHEMA_OF_RECIPE.get(cache.manifest.recipe, "messages")
        for sample_ids in scan(len(cache.index), _RECORDS_AT_ONCE):
            view = cache.index.view(sample_ids)
            numbers = view.slots["image"]
            facts = zip(numbers.tolist(), hashes[numbers].tolist(), view.images["size"].tolist(), strict=True)
            images = (CachedImage(" ".join(map(str, of_image))) for of_image in facts)
            records = cache.records.read(view.samples)
            images_by_record = in_lists(images, view.samples["slots"].tolist())
            for record, own_images in zip(records, images_by_record, strict=True):
                stored, origin = record_example(record), record_text(record)
                turns = tuple(Turn(role, tuple(parts)) for role, parts in stored.turns)
                schema = "text" if turns[0].role == "text" else usual_schema
                example = Example(turns, tuple(own_images), schema)
                example = with_details(example, stored.details)
                yield ReadRow(self._origin(origin.source), origin.row, example, record_columns(record))

    def _image_hashes(self) -> Hashes:
        parts = (read_part(self.cache.folder, file.name) for file in self.cache.manifest.parts)
        return np.concatenate([part.images.hashes for part in parts])

    def _origin(self, name: str) -> Source:
        if name not in self._origins:
            origin = self._origins[name] = Source(name, self.base, self.options, size=0, stamp=None)
            origin.notes = self.notes
        return self._origins[name]


def _joined_pieces(rows: Iterator[ReadRow]) -> Iterator[ReadRow]:
    """A long document is stored in several records."""
    for _, group in itertools.groupby(rows, lambda row: (row.source, row.number)):
        of_row = list(group)
        examples: Sequence[Example] = [row.example for row in of_row if isinstance(row.example, Example)]
        if len(examples) == 1 or examples[0].schema != "text":
            yield from of_row
        else:
            whole = Turn("text", ("".join(example.turns[0].text for example in examples),))
            yield of_row[0]._replace(example=Example((whole,), (), "text"))
