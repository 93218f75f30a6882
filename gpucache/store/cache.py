"""An open cache: its manifest, its index and its shards."""

import itertools
import os
from pathlib import Path
from typing import Any

from gpucache.store.expansions import ExpansionTable, read_expansions
from gpucache.store.files import open_checked
from gpucache.store.index import Index
from gpucache.store.manifest import Manifest, read_manifest
from gpucache.store.retired import hold
from gpucache.store.shard_reader import ShardReader
from gpucache.store.vocabulary import read_vocabulary

# A bad copy should fail before the first step, but not at the price of a million calls from every rank.
_FILES_CHECKED_AT_OPEN = 2048


class Cache:
    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = manifest or read_manifest(self.folder)
        hold(self.folder, self.manifest, reader=self)
        shards = itertools.chain(self.manifest.image_shards, self.manifest.record_shards)
        for shard in itertools.islice(shards, _FILES_CHECKED_AT_OPEN):
            open_checked(self.folder, shard).close()
        self.index = Index(self.folder, self.manifest.tables)
        self.records = ShardReader(self.folder, self.manifest.record_shards)
        self.images = ShardReader(self.folder, self.manifest.image_shards)

    def vocabulary(self) -> dict[int, bytes]:
        """The text of each token ID that occurs in the cache."""
        return read_vocabulary(self.folder, self.manifest.vocabulary)

    def expansions(self) -> ExpansionTable:
        return read_expansions(self.folder, self.manifest.tables)

    def __reduce__(self) -> tuple[Any, ...]:
        # The manifest travels too, so that a worker cannot open a later build in the same folder.
        return Cache, (self.folder, self.manifest)
